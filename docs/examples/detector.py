"""A small grid detector with depthwise blocks, trained on Fashion-MNIST items on a canvas, and pruned without labels.

python docs/examples/detector.py
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert, box_iou

from agents import search
from models.loading.zoo import EMBEDDED_DATA

SIDE, STRIDE, CLASSES, MAX_ITEMS = 64, 8, 10, 3
STEPS = 1200
# A class for each of MAX_ITEMS items (-1 for none), and their boxes as centre x, centre y, width and height in pixels.
Truth = tuple[Tensor, Tensor]


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def separable(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(unit(inputs, inputs, kernel, stride, groups=inputs), unit(inputs, outputs))


class Detector(nn.Module):
    """For each grid cell it returns a box in pixels, the probability of an object, and the classes' probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(1, 12, 3, 2), separable(12, 32, 3, 2), separable(32, 48, 3, 2), separable(48, 48)
        )
        self.coarse = nn.Sequential(separable(48, 64, 3, 2), separable(64, 64), nn.Upsample(scale_factor=2))
        self.neck = unit(48 + 64, 48)
        self.locate = nn.Sequential(separable(48, 32), nn.Conv2d(32, 5, 1))
        self.classify = nn.Sequential(separable(48, 48), nn.Conv2d(48, CLASSES, 1))
        centres = STRIDE * (torch.arange(SIDE // STRIDE) + 0.5)
        self.register_buffer("centres", torch.stack(torch.meshgrid(centres, centres, indexing="xy")))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        features = self.neck(torch.cat([fine, self.coarse(fine)], 1))
        offset, size, objectness = self.locate(features).split([2, 2, 1], 1)
        boxes = self.centres + STRIDE * offset.tanh(), SIDE * size.sigmoid()
        return torch.cat([*boxes, objectness.sigmoid(), self.classify(features).softmax(1)], 1)


@cache
def items(split: str) -> tuple[Tensor, Tensor]:
    with np.load(EMBEDDED_DATA / f"{split}.npz") as arrays:
        return torch.from_numpy(arrays["x"]).view(-1, 1, 28, 28) / 255, torch.from_numpy(arrays["y"]).long()


def scenes(count: int, split: str = "train") -> tuple[Tensor, Truth]:
    """Noisy canvases, each with one to three items at random places and sizes."""
    pictures, labels = items(split)
    chosen, sizes = torch.randint(len(labels), (count, MAX_ITEMS)), 16 + 14 * torch.rand(count, MAX_ITEMS, 1)
    centres = sizes / 2 + (SIDE - sizes) * torch.rand(count, MAX_ITEMS, 2)
    boxes = torch.cat([centres, sizes, sizes], 2)
    overlaps = ((centres[:, :, None] - centres[:, None]).abs().amax(3) < 0.4 * (sizes + sizes.mT)).tril(-1).any(2)
    scale = SIDE / sizes[..., None]
    transforms = torch.cat([scale * torch.eye(2), scale * (1 - 2 * centres[..., None] / SIDE)], 3).flatten(0, 1)
    grid = F.affine_grid(transforms, [len(transforms), 1, SIDE, SIDE], align_corners=False)
    placed = F.grid_sample(pictures[chosen.flatten()], grid, align_corners=False).view(count, MAX_ITEMS, SIDE, SIDE)
    images = (placed * ~overlaps[..., None, None]).amax(1, keepdim=True)
    return images + 0.05 * torch.randn(images.shape), (labels[chosen].masked_fill(overlaps, -1), boxes)


def loss(output: Tensor, truth: Truth) -> Tensor:
    """The cell that holds an item's centre must predict it."""
    image, item = (truth[0] >= 0).nonzero().T
    classes, boxes = truth[0][image, item], truth[1][image, item]
    column, row = (boxes[:, :2] // STRIDE).long().T
    cells, is_object = output[image, :, row, column], torch.zeros_like(output[:, 4])
    is_object[image, row, column] = 1
    class_loss = F.nll_loss(cells[:, 5:].clamp_min(1e-9).log(), classes)
    return class_loss + F.l1_loss(cells[:, :4], boxes) / 3 + 20 * F.binary_cross_entropy(output[:, 4], is_object)


def train(model: nn.Module, steps: int = STEPS) -> nn.Module:
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        images, truth = scenes(32)
        optimizer.zero_grad()
        loss(model(images), truth).backward()
        optimizer.step()
        schedule.step()
    return model.to(memory_format=torch.contiguous_format).eval()


def ap50(output: Tensor, truth: Truth) -> float:
    """The mean over the classes of the average precision. A detection is right if its IoU with an item is over 0.5."""
    detections = []
    for cells, classes, boxes in zip(output.flatten(2).mT, *truth, strict=True):
        probabilities, predicted = cells[:, 5:].max(1)
        scores, corners = cells[:, 4] * probabilities, box_convert(cells[:, :4], "cxcywh", "xyxy")
        kept = batched_nms(corners, scores, predicted, 0.45)[:10]
        matches = box_iou(corners[kept], box_convert(boxes, "cxcywh", "xyxy")) > 0.5
        matches &= predicted[kept, None] == classes
        is_right = (matches & (matches.cumsum(0) == 1)).any(1)  # only an item's first detection counts
        detections.append(torch.stack([scores[kept], predicted[kept], is_right], 1))
    ranked = torch.cat(detections)
    _, predicted, is_right = ranked[ranked[:, 0].argsort(descending=True)].T
    precisions = []
    for label in range(CLASSES):
        hits = is_right[predicted == label]
        precision = (hits.cumsum(0) / torch.arange(1, len(hits) + 1)).flip(0).cummax(0).values.flip(0)
        precisions.append((precision * hits).sum() / (truth[0] == label).sum().clamp_min(1))
    return float(torch.stack(precisions).mean())


def main() -> None:
    torch.manual_seed(0)
    model = train(Detector())
    (images, _), (test_images, truth) = scenes(1000), scenes(1000, "test")

    result = search(model, images, budget=0.7, reward="divergence")

    print(f"MACs: {result.before['macs']} to {result.after['macs']}")
    with torch.no_grad():
        print(f"test AP50: {ap50(model(test_images), truth):.3f} to {ap50(result.model(test_images), truth):.3f}")


if __name__ == "__main__":
    main()
