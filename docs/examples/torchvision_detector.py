"""Prune a torchvision Faster R-CNN as it is, from a detection DataLoader.

The detector here is small and untrained, and the scenes are noise, so that the example runs anywhere. A trained one,
such as `fasterrcnn_resnet50_fpn`, is used in the same way.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from agents import Result, search


def build() -> FasterRCNN:
    backbone = nn.Sequential(
        *(Conv2dNormActivation(a, b, stride=s) for a, b, s in ((3, 16, 2), (16, 24, 2), (24, 8, 1)))
    )
    backbone.out_channels = 8
    return FasterRCNN(
        backbone,
        min_size=32,
        max_size=48,
        rpn_anchor_generator=AnchorGenerator(((8,),), ((1.0,),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=TwoMLPHead(32, 64),
        box_predictor=FastRCNNPredictor(64, 3),
    )


def loader() -> DataLoader:
    target = {"boxes": torch.tensor([[4.0, 4.0, 20.0, 20.0]]), "labels": torch.tensor([1])}
    scenes = [(torch.rand(3, 32, 32 + 8 * (index % 3)), target) for index in range(48)]
    return DataLoader(scenes, batch_size=4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


def main(out: str) -> Result:
    torch.manual_seed(0)
    result = search(build().eval(), loader(), budget=0.6, agent="sensitivity", out=out)
    print("MACs", result.before["macs"], "to", result.after["macs"])
    return result


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "runs/detector")
