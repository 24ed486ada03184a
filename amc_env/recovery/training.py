"""Training by gradient steps: SGD on a one-cycle schedule, with flipped and shifted images."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from amc_env.errors import InputError

WEIGHT_DECAY = 5e-4
# The largest shift is this share of the image's side: 1 pixel at 28, 2 at 32.
SHIFT = 1 / 16


def augment(images: Tensor, generator: torch.Generator) -> Tensor:
    """Mirror half of the images, and shift each by its own offset."""
    count, _, height, width = images.shape
    reach = int(min(height, width) * SHIFT)
    mirrored = torch.rand(count, 1, 1, 1, generator=generator) < 0.5
    padded = F.pad(torch.where(mirrored, images.flip(3), images), (reach,) * 4, mode="replicate")
    top, left = torch.randint(2 * reach + 1, (2, count), generator=generator)
    return padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]


def train_epochs(
    model: nn.Module,
    fetch: Callable[[Tensor], tuple[Tensor, Tensor]],
    size: int,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> Iterator[float]:
    """Train `model` in place on `fetch(indices)`, for indices below `size`. Yields each epoch's mean loss."""
    generator = torch.Generator().manual_seed(seed)
    batches = math.ceil(size / batch_size)
    optimizer = torch.optim.SGD(
        model.parameters(), learning_rate, momentum=0.9, nesterov=True, weight_decay=WEIGHT_DECAY
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=epochs * batches, pct_start=0.2, cycle_momentum=False
    )
    for epoch in range(epochs):
        model.train()
        total = 0.0
        order = torch.randperm(size, generator=generator).tensor_split(batches)
        for indices in tqdm(order, f"epoch {epoch + 1}/{epochs}", leave=False, disable=None):
            images, labels = fetch(indices)
            images = augment(images, generator).to(memory_format=torch.channels_last)
            loss = F.cross_entropy(model(images), labels)
            if not loss.isfinite():
                raise InputError(f"the loss became {loss.item()} in epoch {epoch + 1}: lower --learning-rate")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        model.eval()
        yield total / batches
