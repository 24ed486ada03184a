"""The bookkeeping of the analysis: which channels exist, which are tied, which are locked."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from amc_env.graph.trace import Operation, Ref, Trace


@dataclass(frozen=True, eq=False)
class Channels:
    """Position i along `axis` of a tensor belongs to channel `ids[i]`. A channel may fill several positions."""

    axis: int
    ids: np.ndarray


class Unsupported(Exception):
    """Raised by a rule that cannot follow channels through its operation. The message completes 'OPERATOR ...'."""


class Tracker:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: dict[str, Channels] = {}
        self.cuts: dict[str, list[Channels]] = {}
        self.producers: dict[str, np.ndarray] = {}
        self.locks: list[tuple[np.ndarray, str]] = []
        # Why a value has no channels that could be cut.
        self.origins = dict.fromkeys(trace.inputs, "the network's input")
        self._parents: list[int] = []

    def of(self, argument: Any) -> Channels | None:
        return self.values.get(argument.name) if isinstance(argument, Ref) else None

    def shape(self, value: Ref | Operation) -> tuple[int, ...]:
        return self.trace.shapes.get(value.name if isinstance(value, Ref) else value.output, ())

    def create(self, layer: str, count: int) -> np.ndarray:
        ids = np.arange(len(self._parents), len(self._parents) + count)
        self._parents += ids.tolist()
        self.producers[layer] = ids
        return ids

    def cut(self, tensor: Ref | None, axis: int, ids: np.ndarray) -> None:
        """Record that a parameter or buffer loses the positions of the channels that go."""
        if tensor is not None:
            self.cuts.setdefault(tensor.name, []).append(Channels(axis, ids))

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def lock(self, values: Iterable[str], reason: str) -> None:
        self.locks += [(self.values[name].ids, reason) for name in values if name in self.values]

    def roots(self) -> np.ndarray:
        """For every channel, the earliest of those tied to it."""
        return np.array([self._root(channel) for channel in range(len(self._parents))], dtype=np.int64)

    def _root(self, channel: int) -> int:
        while (parent := self._parents[channel]) != channel:
            self._parents[channel] = self._parents[parent]
            channel = parent
        return channel
