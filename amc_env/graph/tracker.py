"""The bookkeeping of the analysis: which channels exist, and which are tied, balanced or locked."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from amc_env.graph.operators import ELEMENTWISE, RESHAPES, SIZED_RESHAPES
from amc_env.graph.trace import Operation, Ref, Trace


@dataclass(frozen=True, eq=False)
class Channels:
    """Position i along `axis` of a tensor belongs to channel `ids[i]`. A channel may fill several positions.

    In a grouped convolution's weight, each of the `blocks` along axis 0 has its own run of `ids`.
    """

    axis: int
    ids: np.ndarray
    blocks: int = 1


@dataclass(frozen=True, eq=False)
class Size:
    """An operation's argument, or one `item` of it, is the number of `ids` that are kept."""

    argument: int
    item: int | None
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class LayerChannels:
    """What a convolution or Linear reads and writes, in `groups` separate runs."""

    inputs: np.ndarray
    outputs: np.ndarray
    groups: int


@dataclass(frozen=True, eq=False)
class Producer:
    """A layer whose `weight` has one filter along `axis` for each of `ids`."""

    weight: str
    axis: int
    ids: np.ndarray


class Unsupported(Exception):
    """Raised by a rule that cannot follow channels through its operation. The message completes 'OPERATOR ...'."""


class Tracker:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: dict[str, Channels] = {}
        self.pieces: dict[str, list[Channels]] = {}
        # The axes that narrow in the stored tensors, and in what is computed from those alone.
        self.cuts: dict[str, dict[int, Channels]] = defaultdict(dict)
        self.sizes: dict[str, list[Size]] = defaultdict(list)
        self.layer_channels: dict[str, LayerChannels] = {}
        self.producers: dict[str, Producer] = {}
        self.locks: list[tuple[np.ndarray, str]] = []
        # By operation: matrices whose rows must keep equal numbers of channels.
        self.balances: dict[str, list[np.ndarray]] = defaultdict(list)
        # Channels that enter a statistic together, so that removing even a silent one changes the others.
        self.mixed: list[np.ndarray] = []
        # Why a value has no channels that could be cut.
        self.origins = dict.fromkeys(trace.inputs, "the network's input")
        # By operation: the (tensor, axis) pairs of `cuts` that it can do with less of.
        self.prunable_axes: dict[str, set[tuple[str, int]]] = defaultdict(set)
        self._count = 0
        # Each entry is a 2 x n array whose columns are pairs of tied channels.
        self._ties = [np.zeros((2, 0), dtype=np.int64)]

    def of(self, argument: object) -> Channels | None:
        return self.values.get(argument.name) if isinstance(argument, Ref) else None

    def shape(self, value: Ref | Operation) -> tuple[int, ...]:
        return self.trace.shapes.get(value.name if isinstance(value, Ref) else value.output, ())

    def along(self, consumer: Operation, value: Ref, axis: int) -> np.ndarray:
        """The channels along one axis of an operand: its own, a stored tensor's, or else locked ones."""
        count = self.shape(value)[axis]
        if channels := self.of(value):
            if channels.axis == axis:
                return channels.ids
            self.lock([value.name], f"{consumer} works along another axis")
        elif value.name in self.trace.static:
            cut = self.cuts[value.name].get(axis) or self._narrow_stored(value, axis)
            if cut and cut.blocks == 1:
                self.cuts[value.name][axis] = cut
                self.prunable_axes[consumer.output].add((value.name, axis))
                return cut.ids
        origin = self.origins.get(value.name, f"the tensor {value.name.lstrip('%')}")
        ids = self.create(count)
        self.locks.append((ids, f"{consumer} combines it with {origin}, whose width is fixed"))
        return ids

    def join(self, consumer: Operation, ids: np.ndarray, operands: Iterable[Ref | None], axis: int) -> None:
        """Tie `ids` to one axis of each operand that is given."""
        for operand in filter(None, operands):
            self.tie(ids, self.along(consumer, operand, axis))

    def join_broadcast(self, operation: Operation, ids: np.ndarray, axis: int) -> None:
        """Tie `ids`, along `axis` of the result, to every operand that is not broadcast along it."""
        for operand in map(Ref, operation.inputs):
            own_axis = axis + len(self.shape(operand)) - len(self.shape(operation))
            if own_axis >= 0 and self.shape(operand)[own_axis] > 1:
                self.join(operation, ids, [operand], own_axis)

    def create(self, count: int) -> np.ndarray:
        self._count += count
        return np.arange(self._count - count, self._count)

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        self._ties.append(np.stack([first, second]))

    def tie_runs(self, ids: np.ndarray, length: int) -> np.ndarray:
        """Make each run of `length` positions one channel, and return those channels."""
        self.tie(ids, ids[::length].repeat(length))
        return ids[::length]

    def balance(self, operation: Operation, ids: np.ndarray, runs: int) -> None:
        if runs > 1:
            self.balances[operation.output].append(ids.reshape(runs, -1))

    def resize(self, operation: Operation, argument: int, item: int | None, ids: np.ndarray) -> None:
        self.sizes[operation.output].append(Size(argument, item, ids))

    def lock(self, values: Sequence[str], reason: str) -> None:
        self.locks += [(self.values[name].ids, reason) for name in values if name in self.values]

    def roots(self) -> np.ndarray:
        """For every channel, the lowest-numbered channel that it is tied to, directly or through others."""
        first, second = np.concatenate(self._ties, axis=1)
        ties = coo_array((np.ones(len(first)), (first, second)), shape=(self._count, self._count))
        components = connected_components(ties, directed=False)[1]
        return np.unique(components, return_index=True)[1][components]

    def _narrow_stored(self, value: Ref, axis: int) -> Channels | None:
        """New channels for a stored tensor, or for one like `scale.view(1, -1, 1, 1)` and so for its sources."""
        shape = self.shape(value)
        if value.name in self.trace.state:
            return Channels(axis, self.create(shape[axis]))
        producer = self.trace.producers.get(value.name)
        if producer is None or producer.kind not in (*ELEMENTWISE, *RESHAPES, "expand") or producer.kind == "unflatten":
            return None
        ids = self.create(shape[axis])
        if producer.kind in RESHAPES:
            source = self.shape(producer.args[0])
            same = (a for a, size in enumerate(source) if size == shape[axis])
            source_axis = next((a for a in same if math.prod(source[:a]) == math.prod(shape[:axis])), None)
            if source_axis is None:
                return None
            self.join(producer, ids, producer.args[:1], source_axis)
        else:
            self.join_broadcast(producer, ids, axis)
        if producer.kind in (*SIZED_RESHAPES, "expand"):
            self.resize(producer, 1, axis, ids)
        return Channels(axis, ids)
