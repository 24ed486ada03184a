"""Detectors as their libraries build them: does each lose 30% of its MACs, and then still detect, train and reload?"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader

from agents import search
from amc_env import load_pruned
from amc_env.base.outputs import output_tensors, plain_output
from amc_env.errors import first_line
from experiments.benchmarks.processes import in_new_processes
from experiments.benchmarks.reported_cases import count_and_run

HEADER = ["detector", "MACs, %", "programs", "reloads", "trains", "seconds"]
BUDGET = 0.7
IMAGES = 32
SIDE = 64
# The R-CNNs get fewer regions than their 1,000 and 100, which would outweigh a backbone on so small an image.
REGIONS = {"rpn_post_nms_top_n_test": 32, "rpn_score_thresh": 0.0, "box_detections_per_img": 4, "box_score_thresh": 0.0}
DETR, YOLO = "facebook/detr-resnet-50", "yolov8n.yaml"
OTHERS = {"yolo": YOLO, "detr": DETR}


def rows(benchmark: str) -> Iterator[list[str]]:
    names = [OTHERS[benchmark]] if benchmark in OTHERS else torchvision.models.list_models(torchvision.models.detection)
    return in_new_processes(_row, names, __name__)


def _row(name: str) -> list[str]:
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    build, images = _builder(name), torch.rand(IMAGES, 3, SIDE, SIDE)
    model, is_torchvision = build().eval(), name not in (DETR, YOLO)
    if name != DETR:
        _estimate_norms_(model, images)
    scenes: Any = [(image, _target()) for image in images]
    data = DataLoader(scenes, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True))) if is_torchvision else images
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        try:
            pruned = search(model, data, BUDGET, agent="sensitivity", recovery="refit", out=out, quiet=True).model
        except Exception as error:  # a failure is what this benchmark counts
            return [name, f"fails: {first_line(error)[:200]}", *[""] * (len(HEADER) - 2)]
        seconds, programs = time.perf_counter() - start, len(list(Path(out).glob("*.pt2")))
        reloaded = load_pruned(build(), out).eval()
    (before, _), (after, ours), (_, theirs) = (count_and_run(each, images[:4]) for each in (model, pruned, reloaded))
    is_same = len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    checks = ("yes" if passes else "no" for passes in (is_same, _trains(pruned, images[:2], is_torchvision)))
    return [name, f"{100 * after / before:.1f}", str(programs), *checks, f"{seconds:.0f}"]


def _builder(name: str) -> Callable[[], Any]:
    if name == YOLO:
        from ultralytics.nn.tasks import DetectionModel

        return partial(DetectionModel, YOLO, verbose=False)
    if name == DETR:
        from transformers import DetrForObjectDetection

        return partial(DetrForObjectDetection.from_pretrained, DETR)
    options: dict[str, Any] = {} if name.startswith("ssd") else {"min_size": SIDE, "max_size": SIDE}
    options |= REGIONS if "rcnn" in name else {}
    return partial(torchvision.models.get_model, name, weights=None, weights_backbone=None, num_classes=3, **options)


@torch.no_grad()
def _estimate_norms_(model: nn.Module, images: Tensor) -> None:
    """Otherwise a deep random network's activations explode or vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(images[:8])
    model.eval()


def _target() -> dict[str, Tensor]:
    return {
        "boxes": torch.tensor([[8.0, 8.0, 40.0, 40.0]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, SIDE, SIDE, dtype=torch.uint8),
        "keypoints": torch.tensor([16.0, 16.0, 1.0]).repeat(1, 17, 1),
    }


def _trains(model: nn.Module, images: Tensor, takes_targets: bool) -> bool:
    """Whether a backward pass in training mode gives finite gradients. torchvision's models use their own losses."""
    arguments = (list(images), [_target() for _ in images]) if takes_targets else (images,)
    outputs = output_tensors(plain_output(model.train()(*arguments)))
    torch.stack([output.mean() for output in outputs if output.requires_grad]).sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return bool(gradients) and all(gradient.isfinite().all() for gradient in gradients)
