"""Plans: which channels of each group are kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amc_env.graph.groups import ChannelMap, Group


@dataclass(frozen=True)
class Plan:
    """For each group by name, the rising indices of its kept channels in the original. Others stay whole."""

    kept: Mapping[str, tuple[int, ...]]

    @classmethod
    def from_orders(cls, orders: Mapping[str, Tensor], widths: Mapping[str, int]) -> "Plan":
        """Keep the first of each group's channels, which `orders` ranks from best to worst."""
        return cls({name: tuple(sorted(orders[name][:width].tolist())) for name, width in widths.items()})

    def describe(self, groups: tuple[Group, ...]) -> list[dict[str, Any]]:
        """As stored in `best.json` and `pruned.safetensors`."""
        return [
            {
                "name": group.name,
                "producers": list(group.producers),
                "original_width": group.width,
                "width": len(self.kept[group.name]),
                "kept": list(self.kept[group.name]),
            }
            for group in groups
        ]


class Selection:
    """A plan applied to the tensors of a network."""

    def __init__(self, plan: Plan, groups: tuple[Group, ...], channels: ChannelMap) -> None:
        self._channels = channels
        self._keeps = np.ones(channels.count, dtype=bool)
        for group in groups:
            if group.name in plan.kept:
                start = channels.starts[group.name]
                self._keeps[start : start + group.width] = False
                self._keeps[start + np.array(plan.kept[group.name])] = True

    def positions(self, tensor: str, axis: int) -> Tensor | None:
        """What stays along one axis of a parameter or buffer; None where all of it does."""
        for cut in self._channels.cuts.get(tensor, ()):
            if cut.axis == axis and not (keeps := self._keeps[cut.ids]).all():
                return torch.from_numpy(np.flatnonzero(keeps))
        return None

    def narrow(self, tensor: str, values: Tensor, axes: tuple[int, ...] = (0, 1)) -> Tensor:
        """`values`, which are laid out as `tensor` is along `axes`, without what goes."""
        for axis in axes:
            if axis < values.ndim and (positions := self.positions(tensor, axis)) is not None:
                values = values.index_select(axis, positions.to(values.device))
        return values

    def size(self, value: str) -> int:
        """The length that is left of an activation's channel axis."""
        return int(self._keeps[self._channels.values[value].ids].sum())
