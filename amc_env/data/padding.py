"""Finds the inputs that say which positions of a sample are padding, such as a tokenizer's `attention_mask`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

LENGTH_NAMES = ("length", "lengths", "len", "lens")


@dataclass(frozen=True)
class PaddingMask:
    """The input tensor number `index` is 1 at real positions ("valid"), or at padding ("padding").

    Or it has each sample's number of real positions ("lengths"), along axis `axis` of the first input.
    """

    index: int
    kind: Literal["valid", "padding", "lengths"]
    axis: int = 1

    def valid(self, tensors: Sequence[Tensor]) -> Tensor:
        """True at the real positions, as samples x length or samples x height x width."""
        values = tensors[self.index]
        if self.kind == "lengths":
            return torch.arange(tensors[0].shape[self.axis], device=values.device) < values[:, None]
        return values != 0 if self.kind == "valid" else values == 0


def find_masks(tensors: Sequence[Tensor], names: Sequence[str]) -> tuple[PaddingMask, ...]:
    """`names` has each tensor's key or parameter name, or "" if it has none."""
    found = (_as_mask(index, name.lower(), tensors) for index, name in enumerate(names))
    return tuple(mask for mask in found if mask) if len(tensors) > 1 else ()


def valid_on(masks: Sequence[Tensor], grid: Sequence[int], may_resample: bool) -> Tensor | None:
    """Which positions of a `grid` are not padding, as samples x positions. None if no mask applies to it.

    If several of `masks` have the grid's shape, a position must be padding in all. With `may_resample`, a mask with as
    many axes is scaled to the grid, as for the output of a strided convolution.
    """
    if same := [mask for mask in masks if mask.shape[1:] == tuple(grid)]:
        return torch.stack(same).any(0).flatten(1)
    if may_resample and (similar := [mask for mask in masks if mask.ndim - 1 == len(grid)]):
        return F.interpolate(similar[0][:, None].float(), tuple(grid)).flatten(1) > 0
    return None


def real_rows(values: Tensor, channel_axis: int, masks: Sequence[Tensor]) -> Tensor:
    """A batch-first feature map as rows x channels, with one row for each position that is not padding."""
    moved = values.movedim(channel_axis, -1)
    valid, rows = valid_on(masks, moved.shape[1:-1], may_resample=channel_axis == 1), moved.flatten(0, -2)
    return rows if valid is None or valid.numel() != len(rows) else rows[valid.flatten().to(rows.device)]


def is_additive_mask(values: Tensor) -> bool:
    """Whether it is an attention mask that is added to the scores: 0 and -infinity, with a 0 in every sample."""
    is_open = values == 0
    return bool((is_open | values.isneginf()).all() and is_open.reshape(len(values), -1).any(1).all())


def is_length_name(name: str) -> bool:
    return name.lower().rpartition("_")[2] in LENGTH_NAMES


def _as_mask(index: int, name: str, tensors: Sequence[Tensor]) -> PaddingMask | None:
    values = tensors[index]
    if is_length_name(name) and values.ndim == 1 and not values.is_floating_point():
        axes = [axis for axis in range(1, tensors[0].ndim) if tensors[0].shape[axis] >= values.max()]
        axes.sort(key=lambda axis: bool(tensors[0].shape[axis] != values.max()))
        return PaddingMask(index, "lengths", axes[0]) if axes else None
    if (name and "mask" not in name) or values.ndim != (3 if name == "pixel_mask" else 2):
        return None
    if not ((values == 0) | (values == 1)).all():
        return None
    if name.endswith(("attention_mask", "pixel_mask")):
        return PaddingMask(index, "valid")
    if name.endswith(("padding_mask", "pad_mask")):
        return PaddingMask(index, "padding")
    # The name does not tell, so each row must be ones and then zeros. Leading zeros may or may not be padding.
    is_one_run = values[:, 0].all() and (values.int().diff() != 0).sum(1).max() <= 1
    has_sequence = any(values.shape[1] in other.shape[1:] for other in tensors if other is not values)
    return PaddingMask(index, "valid") if is_one_run and has_sequence else None
