"""A layer as a matrix product: its input as rows of patches, at a sample of its output's places."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.graph.layers import Layer

# Neighbouring places say much the same, so a few dozen an image are enough ...
POSITIONS_PER_SAMPLE = 48
# ... unless the samples are so few that the fit would lack rows.
ROWS_PER_WEIGHT = 16


def sample_positions(layer: Layer, fan_in: int, samples: int, generator: torch.Generator) -> Tensor:
    """For each sample, some of the layer's output places: a shared shuffle, entered at a random point."""
    count = min(layer.positions, max(POSITIONS_PER_SAMPLE, math.ceil(ROWS_PER_WEIGHT * fan_in / samples)))
    shuffled = torch.randperm(layer.positions, generator=generator)
    entries = torch.randint(layer.positions, (samples, 1), generator=generator)
    return shuffled[(entries + torch.arange(count)) % layer.positions]


def all_rows(layer: Layer, activation: Tensor) -> Tensor:
    """One row for each sample and place, one column for each channel."""
    channels_last = activation.movedim(1, -1) if layer.window else activation
    return channels_last.reshape(-1, channels_last.shape[-1])


def rows_at(layer: Layer, activation: Tensor, positions: Tensor) -> Tensor:
    """The rows of a tensor shaped like the layer's output, at `positions`."""
    rows = all_rows(layer, activation)
    if positions.shape[1] == layer.positions:
        return rows.clone()
    return rows.index_select(
        0, to_device_of((positions + layer.positions * torch.arange(len(positions))[:, None]).flatten(), rows)
    )


def patches_at(layer: Layer, x: Tensor, positions: Tensor) -> Tensor:
    """What the layer reads to compute `rows_at`, as rows x kernel taps x channels."""
    window = layer.window
    if window is None:
        return rows_at(layer, x, positions)[:, None]
    strides = window.stride
    if window.transposed:
        spread = x.new_zeros(*x.shape[:2], *((size - 1) * s + 1 for size, s in zip(x.shape[2:], strides, strict=True)))
        spread[tuple(slice(None, None, stride) for stride in (1, 1, *strides))] = x
        x, strides = spread, (1,) * len(strides)
    if any(window.pad_argument()):
        x = F.pad(x, window.pad_argument())
    corners = taps = torch.zeros(1, dtype=torch.long)
    for size, kernel, stride, dilation in zip(x.shape[2:], window.kernel, strides, window.dilation, strict=True):
        corners = (corners[:, None] * size + torch.arange(0, size - dilation * (kernel - 1), stride)).flatten()
        taps = (taps[:, None] * size + dilation * torch.arange(kernel)).flatten()
    corners = corners + math.prod(x.shape[2:]) * torch.arange(len(x))[:, None]
    if positions.shape[1] < layer.positions:
        corners = corners.view(len(positions), -1).gather(1, positions)
    index = (to_device_of(corners, x)[..., None] + to_device_of(taps, x)).flatten()
    return all_rows(layer, x).index_select(0, index).view(-1, len(taps), x.shape[1])


def by_group(patches: Tensor, groups: int) -> Tensor:
    """Patches as groups x rows x unknowns, the unknowns in the order of `as_matrix`."""
    return patches.unflatten(2, (groups, -1)).permute(2, 0, 1, 3).flatten(2)


def as_matrix(weight: Tensor, groups: int = 1) -> Tensor:
    """A weight as groups x unknowns x outputs, the unknowns by tap and then by channel."""
    return weight.movedim(1, -1).reshape(groups, len(weight) // groups, -1).mT


def as_weight(matrix: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `as_matrix`."""
    return matrix.mT.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1).float()


def columns_of(positions: Tensor, channels: int, fan_in: int) -> Tensor:
    """The unknowns that read the input `positions`, with the taps on a new first axis."""
    return torch.arange(0, fan_in, channels).view(-1, *[1] * positions.ndim) + positions
