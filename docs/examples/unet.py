"""A small U-Net that finds discs in noise, pruned to half its MACs with its own metric.

python docs/examples/unet.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from agents import search


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top = block(1, 16)
        self.bottom = nn.Sequential(nn.MaxPool2d(2), block(16, 32), block(32, 32))
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.merge = block(32, 16)
        self.out = nn.Conv2d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.top(x)
        return self.out(self.merge(torch.cat([self.up(self.bottom(skip)), skip], 1)))


def discs(count: int) -> tuple[Tensor, Tensor]:
    """Noisy 24 x 24 images, and the mask of the disc in each."""
    row, column, radius = torch.rand(3, count, 1, 1, 1)
    grid = torch.linspace(0, 1, 24)
    masks = (grid[:, None] - row) ** 2 + (grid - column) ** 2 < (0.15 + 0.2 * radius) ** 2
    return masks + 0.7 * torch.randn(masks.shape), masks


def train(model: nn.Module) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        images, masks = discs(16)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(images), masks.float()).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def overlap(model: nn.Module, images: Tensor, masks: Tensor) -> float:
    """Intersection over union."""
    found = model(images) > 0
    return float((found & masks).sum() / (found | masks).sum())


def main() -> None:
    torch.manual_seed(0)
    model = train(UNet())
    (images, _), validation, test = discs(400), discs(100), discs(400)

    result = search(model, images, budget=0.5, evaluate=lambda pruned: overlap(pruned, *validation), episodes=20)

    print(f"MACs: {result.before['macs']} to {result.after['macs']}")
    print(f"test IoU: {overlap(model, *test):.3f} to {overlap(result.model, *test):.3f}")


if __name__ == "__main__":
    main()
