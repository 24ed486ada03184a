"""Plans: which channels of each group are kept, and which blocks are dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.graph.blocks import Block
from amc_env.graph.groups import ChannelMap, Group
from amc_env.sparsity.pattern import Pattern


@dataclass(frozen=True)
class Plan:
    """For each group by name, the rising indices of its kept channels in the original. Others stay whole.

    The groups in the `dropped` blocks keep none. With a `pattern` no channel goes, and `nonzero` has, for each layer
    that becomes sparse, the most weights that stay.
    """

    kept: Mapping[str, tuple[int, ...]]
    dropped: tuple[Block, ...] = ()
    pattern: Pattern | None = None
    nonzero: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_orders(cls, orders: Mapping[str, Tensor], widths: Sequence[int], dropped: tuple[Block, ...]) -> "Plan":
        """Keep the first of each group's channels, which `orders` ranks from best to worst."""
        pairs = zip(orders.items(), widths, strict=True)
        return cls({name: tuple(sorted(order[:width].tolist())) for (name, order), width in pairs}, dropped)

    def describe(self, groups: tuple[Group, ...], widths: Sequence[int]) -> list[dict[str, Any]]:
        """As stored in `best.json` and `pruned.safetensors`."""
        return [
            {
                "name": group.name,
                "producers": list(group.producers),
                "original_width": group.width,
                "width": width,
                **({} if self.pattern else {"kept": list(self.kept[group.name])}),
            }
            for group, width in zip(groups, widths, strict=True)
        ]


def interleave(order: Tensor, parts: Tensor, units: int) -> Tensor:
    """`order` rearranged into `units` equal runs, each of which takes the same share of every part, in its order."""
    labels, by_part = parts[order].sort(stable=True)
    first = torch.searchsorted(labels, labels)
    sizes = torch.searchsorted(labels, labels, right=True) - first
    turn = torch.empty_like(order)
    turn[by_part] = (torch.arange(len(order)) - first) * units // sizes
    return order[turn.argsort(stable=True)]


class Selection:
    """Which channels stay, applied to the tensors of a network. A `dropped` block goes uncut."""

    def __init__(self, keeps: np.ndarray, channels: ChannelMap, dropped: tuple[Block, ...] = ()) -> None:
        self._keeps, self._channels, self.dropped = keeps, channels, dropped

    @classmethod
    def of(cls, plan: Plan, groups: tuple[Group, ...], channels: ChannelMap) -> "Selection":
        keeps = np.ones(channels.count, dtype=bool)
        for group in groups:
            if plan.kept.get(group.name):
                keeps[channels.span(group)] = np.isin(np.arange(group.width), plan.kept[group.name])
        return cls(keeps, channels, plan.dropped)

    def size(self, ids: np.ndarray) -> int:
        return int(self._keeps[ids].sum())

    def positions(self, ids: np.ndarray) -> Tensor | None:
        """Which of `ids` stay; None where all of them do."""
        keeps = self._keeps[ids]
        return None if keeps.all() else torch.from_numpy(np.flatnonzero(keeps))

    def take(self, ids: np.ndarray, values: Tensor, axis: int = 0) -> Tensor:
        """`values`, which have `ids` along `axis`, without what goes."""
        positions = self.positions(ids)
        return values if positions is None else values.index_select(axis, to_device_of(positions, values))

    def narrow(self, tensor: str, values: Tensor) -> Tensor:
        """A parameter or buffer without what goes."""
        cuts = self._channels.cuts.get(tensor, {})
        for cut in cuts.values():
            if cut.blocks > 1:
                blocks = zip(
                    cuts[0].ids.reshape(cut.blocks, -1),
                    cut.ids.reshape(cut.blocks, -1),
                    values.chunk(cut.blocks),
                    strict=True,
                )
                return torch.cat(
                    [
                        self.take(columns, self.take(rows, block), 1)
                        for rows, columns, block in blocks
                        if self.size(rows)
                    ]
                )
        for axis, cut in cuts.items():
            values = self.take(cut.ids, values, axis)
        return values

    def convolution_groups(self) -> dict[str, int]:
        """For the weight of each grouped convolution, how many of its groups stay."""
        return {
            name: int(self._keeps[cut.ids].reshape(cut.blocks, -1).any(1).sum())
            for name, cuts in self._channels.cuts.items()
            for cut in cuts.values()
            if cut.blocks > 1
        }
