"""A layer as a matrix product (im2col): each row is the input patch of one output position.

A *position* is a pixel or a token of the layer's output, and a *tap* is one element of its kernel.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.data.batch import Batch
from amc_env.data.padding import valid_on
from amc_env.graph.layers import Layer
from amc_env.surgery.program import Program

# Neighbouring positions are strongly correlated, so a few dozen for each sample are enough.
POSITIONS_PER_SAMPLE = 48
# With few samples, more positions are taken, so that rows / fan-in reaches this.
ROWS_PER_WEIGHT = 16
# A grouped layer has a small fit for each group, and gathering its patches is slow. So rows / fan-in stops at this.
GROUPED_ROWS_PER_WEIGHT = 256
NO_POSITION = -1


def valid_positions(layer: Layer, program: Program, samples: Batch) -> Tensor | None:
    """Which of the layer's positions are not padding, as samples x positions. None if all are."""
    masks = [mask.cpu() for mask in samples.valid()]
    if not masks or layer.positions == 1:
        return None
    valid = None if layer.window else valid_on(masks, (layer.positions,), may_resample=False)
    # A Linear may work on the flattened output of a convolution.
    for other in [layer] if layer.window else program.layers:
        if valid is None and other.window and other.positions == layer.positions:
            valid = valid_on(masks, program.trace.shapes[other.output][2:], may_resample=True)
    return None if valid is None or valid.shape[1] != layer.positions or valid.all() or not valid.any() else valid


def sample_positions(
    layer: Layer,
    fan_in: int,
    samples: int,
    generator: torch.Generator,
    valid: Tensor | None = None,
    salient: Tensor | None = None,
) -> Tensor:
    """Random output positions, as samples x count. Each sample reads one shared permutation from a random start.

    With `valid`, padding is never chosen. The row of a sample with too few other positions ends in `NO_POSITION`.
    The positions at which `salient` is not 0 are chosen first.
    """
    count = min(layer.positions, max(POSITIONS_PER_SAMPLE, math.ceil(ROWS_PER_WEIGHT * fan_in / samples)))
    if layer.groups > 1:
        count = min(count, math.ceil(GROUPED_ROWS_PER_WEIGHT * fan_in / samples))
    if salient is not None and valid is None:
        valid = torch.ones(samples, layer.positions, dtype=torch.bool)
    if valid is not None:
        priority = valid if salient is None else valid * (1 + (salient > 0))
        chosen = (torch.rand(valid.shape, generator=generator) + priority).topk(count).indices
        return chosen.masked_fill(~valid.gather(1, chosen), NO_POSITION)
    shuffled = torch.randperm(layer.positions, generator=generator)
    starts = torch.randint(layer.positions, (samples, 1), generator=generator)
    return shuffled[(starts + torch.arange(count)) % layer.positions]


def row_count(positions: Tensor) -> int:
    return int((positions != NO_POSITION).sum())


def all_rows(layer: Layer, activation: Tensor) -> Tensor:
    """One row for each sample and position, sample by sample, and one column for each channel."""
    channels_last = activation.movedim(1, -1) if layer.window else activation
    rows = channels_last.reshape(-1, channels_last.shape[-1])
    if layer.before_batch == 1:
        return rows
    return rows.unflatten(0, (layer.before_batch, len(rows) // layer.positions, -1)).transpose(0, 1).flatten(0, 2)


def rows_at(layer: Layer, activation: Tensor, positions: Tensor) -> Tensor:
    """The rows of a tensor shaped like the layer's output, at `positions`."""
    rows = all_rows(layer, activation)
    if _are_all(layer, positions):
        return rows.clone()
    index = positions + layer.positions * torch.arange(len(positions))[:, None]
    return rows.index_select(0, to_device_of(index[positions != NO_POSITION], rows))


def row_positions(layer: Layer, positions: Tensor) -> Tensor:
    """The position of each row that `rows_at` gives."""
    if _are_all(layer, positions):
        return torch.arange(layer.positions).repeat(len(positions))
    return positions[positions != NO_POSITION]


def _are_all(layer: Layer, positions: Tensor) -> bool:
    return positions.shape[1] == layer.positions and row_count(positions) == positions.numel()


def patches_at(layer: Layer, x: Tensor, positions: Tensor) -> Tensor:
    """The input patches from which the layer computes its output at `positions`, as rows x kernel taps x channels."""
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
    if not _are_all(layer, positions):
        corners = corners.view(len(positions), -1).gather(1, positions.clamp_min(0))[positions != NO_POSITION]
    index = (to_device_of(corners, x)[..., None] + to_device_of(taps, x)).flatten()
    return all_rows(layer, x).index_select(0, index).view(-1, len(taps), x.shape[1])


def by_group(patches: Tensor, groups: int) -> Tensor:
    """Patches as groups x rows x fan-in, with the fan-in axis ordered as in `as_matrix`."""
    return patches.unflatten(2, (groups, -1)).permute(2, 0, 1, 3).flatten(2).contiguous()


def as_matrix(weight: Tensor, groups: int = 1) -> Tensor:
    """A weight as groups x fan-in x outputs. The fan-in axis is ordered by tap, and within a tap by channel."""
    return weight.movedim(1, -1).reshape(groups, len(weight) // groups, -1).mT


def as_weight(matrix: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `as_matrix`."""
    return matrix.mT.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1).float()


def columns_of(indices: Tensor, channels: int, fan_in: int) -> Tensor:
    """The fan-in indices of the input channels at `indices`, with the taps on a new first axis."""
    return torch.arange(0, fan_in, channels).view(-1, *[1] * indices.ndim) + indices
