"""Plans: which channels of each group are kept, and which blocks are dropped."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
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
    """What a pruned network keeps of the original. Everything is given by name, and anything not named is kept.

    `kept` maps a group to the sorted indices of its kept channels, and is empty for a group in a `dropped` block.
    `nonzero` maps a layer to the number of non-zero weights that it may keep, arranged in `pattern`.
    """

    kept: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dropped: tuple[Block, ...] = ()
    pattern: Pattern | None = None
    nonzero: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def combine(cls, parts: Sequence["Plan"]) -> "Plan":
        """Merge field by field. Mappings and tuples are joined, and any other field takes its first non-default."""
        empty = cls()

        def merged(name: str) -> Any:
            default, values = getattr(empty, name), [getattr(part, name) for part in parts]
            if isinstance(default, Mapping):
                return {key: item for value in values for key, item in value.items()}
            if isinstance(default, tuple):
                return tuple(item for value in values for item in value)
            return next((value for value in values if value != default), default)

        return cls(**{each.name: merged(each.name) for each in fields(cls)})

    def sparsity(self, layer: str) -> tuple[Pattern, int] | None:
        """The pattern and the number of non-zero weights of a sparse layer, or None for a dense one."""
        return (self.pattern, self.nonzero[layer]) if self.pattern and layer in self.nonzero else None

    def digest(self) -> bytes:
        """A short cache key, hashed from `repr`. So each field's `repr` must show its whole value."""
        return hashlib.sha256(repr(self).encode()).digest()


def interleave(order: Tensor, parts: Tensor, units: int) -> Tensor:
    """Rearrange the channels in `order` into `units` equal runs, each with the same share of every part.

    `parts[c]` is the part of channel c. Each part's channels keep their relative order. So keeping any whole number of
    runs keeps the parts balanced.
    """
    labels, by_part = parts[order].sort(stable=True)
    first = torch.searchsorted(labels, labels)
    sizes = torch.searchsorted(labels, labels, right=True) - first
    run = torch.empty_like(order)
    run[by_part] = (torch.arange(len(order)) - first) * units // sizes
    return order[run.argsort(stable=True)]


class Selection:
    """A mask over all channel ids, true for those that are kept, with methods that slice tensors by it.

    The channels inside a `dropped` block count as kept, because the block is replaced as a whole.
    """

    def __init__(self, keeps: np.ndarray, channels: ChannelMap, dropped: tuple[Block, ...] = ()) -> None:
        self._keeps, self.channels, self.dropped = keeps, channels, dropped

    @classmethod
    def of(cls, plan: Plan, groups: tuple[Group, ...], channels: ChannelMap) -> "Selection":
        keeps = np.ones(channels.count, dtype=bool)
        for group in groups:
            if plan.kept.get(group.name):
                span = keeps[channels.span(group)]
                span[:] = False
                span[list(plan.kept[group.name])] = True
        return cls(keeps, channels, plan.dropped)

    @property
    def identities(self) -> list[str]:
        """The modules that an identity replaces."""
        return [block.name for block in self.dropped if not block.stand_ins]

    @property
    def stand_ins(self) -> dict[str, dict[str, Any]]:
        return {name: options for block in self.dropped for name, options in block.stand_ins.items()}

    def size(self, ids: np.ndarray) -> int:
        """How many of `ids` are kept."""
        return int(self._keeps[ids].sum())

    def kept_indices(self, ids: np.ndarray) -> Tensor | None:
        """The indices into `ids` of the kept channels, or None if all are kept."""
        keeps = self._keeps[ids]
        return None if keeps.all() else torch.from_numpy(np.flatnonzero(keeps))

    def take(self, ids: np.ndarray, values: Tensor, axis: int = 0) -> Tensor:
        """`values`, which has the channels `ids` along `axis`, without the removed channels."""
        kept_indices = self.kept_indices(ids)
        return values if kept_indices is None else values.index_select(axis, to_device_of(kept_indices, values))

    def narrow(self, tensor: str, values: Tensor) -> Tensor:
        """`values`, shaped like the parameter or buffer named `tensor`, without the removed channels on any axis."""
        cuts = self.channels.cuts.get(tensor, {})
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
        """For each grouped convolution, by its weight's name, the number of groups that keep any channel."""
        return {
            name: int(self._keeps[cut.ids].reshape(cut.blocks, -1).any(1).sum())
            for name, cuts in self.channels.cuts.items()
            for cut in cuts.values()
            if cut.blocks > 1
        }
