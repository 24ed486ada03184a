"""`Tracker`: the state in which the operator rules record how channels flow through a trace."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from amc_env.graph.heads import find_head_axes
from amc_env.graph.trace import Operation, Ref, Trace


@dataclass(frozen=True, eq=False)
class Channels:
    """The channels of one tensor: index i along `axis` belongs to channel `ids[i]`.

    An id may repeat. After a flatten, for example, each channel fills height x width indices.

    `blocks` is above 1 only for axis 1 of a grouped convolution's weight. That weight has one block along axis 0 for
    each convolution group, and block b has the channels `ids.reshape(blocks, -1)[b]` along axis 1.
    """

    axis: int
    ids: np.ndarray
    blocks: int = 1


@dataclass(frozen=True, eq=False)
class SizeArgument:
    """An operation's argument that holds a width, and must become the number of `ids` that are kept.

    It is `args[argument]`, or `args[argument][item]` in a list such as the shape given to `view`.
    """

    argument: int
    item: int | None
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class LayerChannels:
    """The input and output channel ids of a convolution or Linear, and the convolution's `groups`."""

    inputs: np.ndarray
    outputs: np.ndarray
    groups: int


@dataclass(frozen=True, eq=False)
class Producer:
    """A layer that creates the channels `ids`. Its `weight` has one filter for each of them along `axis`."""

    weight: str
    axis: int
    ids: np.ndarray


@dataclass(frozen=True, eq=False)
class Product:
    """A product of activations that is computed for each of the heads `ids`, and its `macs` for one sample."""

    ids: np.ndarray
    macs: int


class Unsupported(Exception):
    """Raised by a rule that cannot follow the channels through its operation, which locks the operation's inputs.

    The lock reason is the operation followed by the message, as in "cumsum at net.py:12 works across the channels".
    """


class Tracker:
    """Follows channels through a trace, and records the constraints on removing them.

    Every channel has an integer *id*. A convolution or Linear creates new ids for its outputs, and the rules in
    `rules.py` pass them on from each operation's operands to its result. A value of the trace is one of:

    - *tracked*: it has channels along one axis, given by `channels_of`.
    - *static*: a parameter, a buffer, a constant, or computed from those alone. A rule can tie any of its axes to
      channels. Each such axis is called a *cut*, and narrows with those channels.
    - *untracked*: its shape cannot change. Examples are the network's input and an unsupported operation's result.

    A rule can record three kinds of constraint, which `find_groups` then turns into groups:

    - *tie*: two ids are the same channel, kept or removed together, as in a residual sum.
    - *balance*: several sets of channels must keep equal counts, as the groups of a convolution must.
    - *lock*: channels cannot be removed. The reason is shown to the user.

    A rule must also call `record_size` for any argument that holds a width. If the operation computes a statistic
    across the channels, the rule appends their ids to `mixed`.
    """

    def __init__(self, trace: Trace, cut_static: Callable[["Tracker", Ref, int], Channels | None]) -> None:
        self.trace, self._cut_static = trace, cut_static
        # The channels of each tracked value, by its name.
        self.values: dict[str, Channels] = {}
        # The channels of each piece, for an operation that splits the channel axis. Like the other dicts "by
        # operation", this is keyed by `Operation.output`.
        self.pieces: dict[str, list[Channels]] = {}
        # The channels before a bound of a slice. They are not interchangeable with those after it.
        self.boundaries: list[np.ndarray] = []
        # cuts[name][axis] has the channels along one axis of a static tensor.
        self.cuts: dict[str, dict[int, Channels]] = defaultdict(dict)
        # By operation: the arguments that hold a width.
        self.sizes: dict[str, list[SizeArgument]] = defaultdict(list)
        # By operation, for each convolution and Linear.
        self.layer_channels: dict[str, LayerChannels] = {}
        # By layer name, in the order of execution.
        self.producers: dict[str, Producer] = {}
        # By operation, for each product within attention.
        self.products: dict[str, Product] = {}
        self.head_axes = find_head_axes(trace)
        # Pairs of (ids, reason).
        self.locks: list[tuple[np.ndarray, str]] = []
        # By operation: matrices of ids, whose rows must keep equal numbers of channels.
        self.balances: dict[str, list[np.ndarray]] = defaultdict(list)
        # Channels that share a statistic, as in a LayerNorm. Removing even a dead one changes the output.
        self.mixed: list[np.ndarray] = []
        # For each value without channels, where it comes from, as a phrase for lock reasons.
        self.untracked_sources = dict.fromkeys(trace.inputs, "the network's input")
        # By operation: the (tensor, axis) cuts that its rule accounts for. A cut is locked if any consumer lacks it.
        self.prunable_axes: dict[str, set[tuple[str, int]]] = defaultdict(set)
        self._count = 0
        # Each entry is a 2 x n array whose columns are pairs of tied channels.
        self._ties = [np.zeros((2, 0), dtype=np.int64)]

    def channels_of(self, argument: object) -> Channels | None:
        """The channels of an operation's argument, or None if it is not a tracked value."""
        return self.values.get(argument.name) if isinstance(argument, Ref) else None

    def shape(self, value: Ref | Operation) -> tuple[int, ...]:
        """The traced shape of a value or of an operation's result. It is () for anything but a tensor."""
        return self.trace.shapes.get(value.name if isinstance(value, Ref) else value.output, ())

    def ids_along(self, consumer: Operation, value: Ref, axis: int) -> np.ndarray:
        """The channel id at each index along `axis` of `value`, which is an operand of `consumer`.

        A tracked value returns its ids, and a static one gets a cut on that axis. If neither is possible, the axis
        cannot be narrowed. The result is then new, locked ids, so that whatever is tied to them is locked too.
        """
        count = self.shape(value)[axis]
        if channels := self.channels_of(value):
            if channels.axis == axis:
                return channels.ids
            self.lock([value.name], f"{consumer} expects its channels on another axis")
        elif value.name in self.trace.static or self.head_axes.get(value.name) == axis:  # a mask for each head
            cut = self.cuts[value.name].get(axis) or self._cut_static(self, value, axis)
            if cut and cut.blocks == 1:
                self.cuts[value.name][axis] = cut
                self.prunable_axes[consumer.output].add((value.name, axis))
                return cut.ids
        source = self.untracked_sources.get(value.name, f"the tensor {value.name.lstrip('%')}")
        ids = self.new_ids(count)
        self.locks.append((ids, f"{consumer} combines it with {source}, whose width is fixed"))
        return ids

    def tie_operands(self, consumer: Operation, ids: np.ndarray, operands: Iterable[Ref | None], axis: int) -> None:
        """Tie `ids` to `axis` of each of `operands`. None, such as a missing bias, is skipped."""
        for operand in filter(None, operands):
            self.tie(ids, self.ids_along(consumer, operand, axis))

    def tie_broadcast(self, operation: Operation, ids: np.ndarray, axis: int) -> None:
        """Tie `ids`, which lie along `axis` of the result, to every operand that is not broadcast along that axis."""
        for operand in map(Ref, operation.inputs):
            operand_axis = axis + len(self.shape(operand)) - len(self.shape(operation))
            if operand_axis >= 0 and self.shape(operand)[operand_axis] > 1:
                self.tie_operands(operation, ids, [operand], operand_axis)

    def new_ids(self, count: int) -> np.ndarray:
        self._count += count
        return np.arange(self._count - count, self._count)

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Make `first[i]` and `second[i]` the same channel, for every i."""
        self._ties.append(np.stack([first, second]))

    def tie_runs(self, ids: np.ndarray, length: int) -> np.ndarray:
        """Tie each run of `length` consecutive `ids` into one channel, and return one id for each run."""
        self.tie(ids, ids[::length].repeat(length))
        return ids[::length]

    def balance(self, operation: Operation, ids: np.ndarray, runs: int) -> None:
        """Divide `ids` into `runs` equal, consecutive runs, which must all keep the same number of channels."""
        if runs > 1:
            self.balances[operation.output].append(ids.reshape(runs, -1))

    def record_size(self, operation: Operation, argument: int, item: int | None, ids: np.ndarray) -> None:
        """Record that `operation.args[argument]`, or its `item` if it is a list, must be the number of `ids` kept."""
        self.sizes[operation.output].append(SizeArgument(argument, item, ids))

    def lock(self, values: Sequence[str], reason: str) -> None:
        """Lock the channels of the named `values`. Values that are not tracked are skipped."""
        self.locks += [(self.values[name].ids, reason) for name in values if name in self.values]

    def roots(self) -> np.ndarray:
        """For each id, the lowest id that it is tied to, directly or through others."""
        first, second = np.concatenate(self._ties, axis=1)
        ties = coo_array((np.ones(len(first)), (first, second)), shape=(self._count, self._count))
        components = connected_components(ties, directed=False)[1]
        return np.unique(components, return_index=True)[1][components]
