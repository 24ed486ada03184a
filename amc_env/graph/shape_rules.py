"""Rules for operators without weights, which rearrange the channels or work along other axes."""

import math
from collections.abc import Iterable

import numpy as np

from amc_env.graph.operators import SIZED_RESHAPES, STATISTICS, axis_order
from amc_env.graph.trace import Operation
from amc_env.graph.tracker import Channels, Tracker, Unsupported

REDUCING = ("softmax", "sum", "mean", "max", "amax")


def pooling(operation: Operation, tracker: Tracker) -> Channels | None:
    spatial = next(count for count in (1, 2, 3) if f"{count}d" in operation.kind)
    return _pass_through(operation, tracker, range(-spatial, 0))


def padding(operation: Operation, tracker: Tracker) -> Channels | None:
    amounts = operation.argument("pad")
    return _pass_through(operation, tracker, [-1 - index // 2 for index, amount in enumerate(amounts) if amount != 0])


def slicing(operation: Operation, tracker: Tracker) -> Channels | None:
    axis, start, end, step = map(operation.argument, ("dim", "start", "end", "step"))
    reaches_end = end is None or (isinstance(end, int) and end >= tracker.shape(operation.args[0])[axis])
    return _pass_through(operation, tracker, [] if not start and reaches_end and step == 1 else [axis])


def channel_slicing(operation: Operation, tracker: Tracker) -> Channels | None:
    """A slice of the channels is a piece, as of `split`. The dry run checks that `forward` computes its bounds."""
    channels, bounds = tracker.channels_of(operation.args[0]), list(map(operation.argument, ("start", "end", "step")))
    is_literal = all(isinstance(bound, int | None) for bound in bounds) and bounds[2] == 1 and not operation.kwargs
    if channels is None or channels.axis not in axes_of(operation, tracker) or not is_literal:
        return slicing(operation, tracker)
    ids, (start, end, _) = channels.ids, slice(*bounds).indices(len(channels.ids))
    tracker.boundaries += [ids[:start], ids[:end]]
    for argument, bound in ((2, start), (3, end)):
        if argument < len(operation.args):
            tracker.record_size(operation, argument, None, ids[:bound])
    if 2 * (end - start) == len(ids) and start in (0, len(ids) // 2):
        tracker.balance(operation, ids, 2)
    return Channels(channels.axis, ids[start:end])


def indexing(operation: Operation, tracker: Tracker) -> Channels | None:
    """`x[i, j]` with tensors of indices, as in picking each sequence's last real step."""
    channels, indices = tracker.channels_of(operation.args[0]), operation.args[1]
    tracker.lock(operation.inputs[1:], f"{operation} uses it as indices")
    used = [axis for axis, index in enumerate(indices) if index is not None]
    if channels is None:
        return None
    if channels.axis > used[-1]:
        return Channels(
            channels.axis + len(tracker.shape(operation)) - len(tracker.shape(operation.args[0])), channels.ids
        )
    if channels.axis < used[0] and len(used) == used[-1] - used[0] + 1:
        return channels
    raise Unsupported("picks among the channels")


def gathering(operation: Operation, tracker: Tracker) -> Channels | None:
    """`gather` along another axis, with one index that is expanded to all channels."""
    channels, index = along_axes(operation, tracker), operation.argument("index")
    source = tracker.trace.producers.get(index.name)
    if channels is None:
        tracker.lock([index.name], f"{operation} uses it as indices")
        return None
    if source is None or source.kind != "expand" or tracker.trace.sole_consumer(index.name) is not operation:
        raise Unsupported("has an index for each channel")
    expanded = tracker.shape(source.args[0])
    if (
        len(expanded) != len(tracker.shape(index))
        or expanded[channels.axis] != 1
        or tracker.shape(index)[channels.axis] != len(channels.ids)
    ):
        raise Unsupported("has an index for each channel")
    tracker.record_size(source, 1, channels.axis, channels.ids)
    return channels


def along_axes(operation: Operation, tracker: Tracker) -> Channels | None:
    """Operators such as `softmax` and `flip`, which keep the rank and work along their `dim` or `dims`."""
    return _pass_through(operation, tracker, axes_of(operation, tracker))


def reduction(operation: Operation, tracker: Tracker) -> Channels | None:
    """Operators that collapse axes. Only the `STATISTICS` may collapse the channel axis."""
    channels, axes = tracker.channels_of(operation.args[0]), axes_of(operation, tracker)
    if channels is None:
        return None
    if channels.axis in axes and operation.kind in STATISTICS:
        tracker.mixed.append(channels.ids)
        return None
    _pass_through(operation, tracker, axes)
    removed_before = 0 if operation.argument("keepdim") else sum(axis < channels.axis for axis in axes)
    return Channels(channels.axis - removed_before, channels.ids)


def permutation(operation: Operation, tracker: Tracker) -> Channels | None:
    channels = tracker.channels_of(operation.args[0])
    return channels and Channels(
        axis_order(operation, len(tracker.shape(operation))).index(channels.axis), channels.ids
    )


def reshaping(operation: Operation, tracker: Tracker) -> Channels | None:
    channels = tracker.channels_of(operation.args[0])
    if channels is None:
        tracker.lock(operation.inputs, f"{operation} uses its shape for a tensor whose width is fixed")
        return None
    result = _reshaped_into_one_axis(operation, tracker, channels) or _reshaped_into_several_axes(
        operation, tracker, channels
    )
    return with_sizes(operation, tracker, result)


def with_sizes(operation: Operation, tracker: Tracker, result: Channels) -> Channels:
    """Record the argument of a reshape that holds the number of its `result`'s channels."""
    if operation.kind in SIZED_RESHAPES:
        tracker.record_size(operation, 1, result.axis, result.ids)
    elif operation.kind in ("view_as", "reshape_as"):
        tracker.tie_operands(operation, result.ids, operation.args[1:], result.axis)
    elif operation.kind == "unflatten":
        item = result.axis - operation.argument("dim") % len(tracker.shape(operation.args[0]))
        if 0 <= item < len(operation.argument("sizes")):
            tracker.record_size(operation, 2, item, result.ids)
    return result


def expansion(operation: Operation, tracker: Tracker) -> Channels | None:
    """`expand` and `repeat`."""
    channels = tracker.channels_of(operation.args[0])
    if channels is None:
        return None
    axis = channels.axis + len(tracker.shape(operation)) - len(tracker.shape(operation.args[0]))
    if operation.kind == "expand":
        tracker.record_size(operation, 1, axis, channels.ids)
    return Channels(axis, np.tile(channels.ids, tracker.shape(operation)[axis] // len(channels.ids)))


def concatenation(operation: Operation, tracker: Tracker) -> Channels | None:
    """`cat` and `stack`. Along the channel axis the ids are concatenated, and along any other they are tied."""
    operands = [operand for operand in operation.args[0] if math.prod(tracker.shape(operand))]
    first = next(filter(None, map(tracker.channels_of, operands)), None)
    if first is None:
        return None
    axis, stacks = operation.argument("dim") % len(tracker.shape(operation)), operation.kind == "stack"
    if axis == first.axis and not stacks:
        return Channels(axis, np.concatenate([tracker.ids_along(operation, operand, axis) for operand in operands]))
    tracker.tie_operands(operation, first.ids, operands, first.axis)
    return Channels(first.axis + (stacks and axis <= first.axis), first.ids)


def splitting(operation: Operation, tracker: Tracker) -> Channels | None:
    """`chunk` and `split`. Equal pieces are balanced, so that they stay equal.

    The trace cannot show whether `forward` hard-codes the sizes of the pieces. The dry run checks that.
    """
    channels = tracker.channels_of(operation.args[0])
    if channels is None or channels.axis not in axes_of(operation, tracker):
        return channels
    count, requested = len(channels.ids), operation.args[1]
    if operation.kind == "split_with_sizes":
        sizes = list(requested)
    elif count % requested:
        raise Unsupported("splits the channels into unequal pieces")
    else:
        sizes = [count // requested] * requested if operation.kind == "chunk" else [requested] * (count // requested)
    pieces = np.split(channels.ids, np.cumsum(sizes)[:-1])
    tracker.pieces[operation.output] = [Channels(channels.axis, ids) for ids in pieces]
    if len(set(sizes)) == 1:
        tracker.balance(operation, channels.ids, len(sizes))
    if operation.kind == "split":
        tracker.record_size(operation, 1, None, pieces[0])
    elif operation.kind == "split_with_sizes":
        for item, ids in enumerate(pieces):
            tracker.record_size(operation, 1, item, ids)
    return channels


def item(operation: Operation, tracker: Tracker) -> Channels | None:
    """`getitem`, which picks one result of an operation that has several.

    If that operation split the channel axis, the result has its own piece of the channels. Otherwise it has them all.
    """
    results, index = operation.args
    return tracker.pieces[results.name][index] if results.name in tracker.pieces else tracker.channels_of(results)


def gating(operation: Operation, tracker: Tracker) -> Channels | None:
    """GLU multiplies the first half of the channels by the sigmoid of the second, so the halves are tied."""
    channels = tracker.channels_of(operation.args[0])
    if channels is None or channels.axis not in axes_of(operation, tracker):
        return channels
    first, second = np.split(channels.ids, 2)
    tracker.tie(first, second)
    return Channels(channels.axis, first)


def pixel_shuffling(operation: Operation, tracker: Tracker) -> Channels | None:
    """With factor r, `pixel_shuffle` merges each r^2 channels into one, and `pixel_unshuffle` does the reverse."""
    channels = _pass_through(operation, tracker, (-2, -1))
    if channels is None or channels.axis != len(tracker.shape(operation)) - 3:
        return channels
    area = operation.args[1] ** 2
    shuffles = operation.kind == "pixel_shuffle"
    return Channels(channels.axis, tracker.tie_runs(channels.ids, area) if shuffles else channels.ids.repeat(area))


def channel_shuffling(operation: Operation, tracker: Tracker) -> Channels | None:
    """A shuffle interleaves its groups. It moves the kept channels as before if all groups keep the same indices."""
    channels, groups = tracker.channels_of(operation.args[0]), operation.argument("groups")
    if channels is None or channels.axis != 1:
        return channels
    return Channels(1, _tie_rows(tracker, channels.ids, groups).repeat(groups))


def unpooling(operation: Operation, tracker: Tracker) -> Channels | None:
    """`max_unpool` has the pooling's indices for each channel."""
    if channels := pooling(operation, tracker):
        tracker.tie_operands(operation, channels.ids, operation.args[1:2], channels.axis)
    else:
        tracker.lock(operation.inputs, f"{operation} combines it with a tensor whose width is fixed")
    return channels


def _tie_rows(tracker: Tracker, ids: np.ndarray, rows: int) -> np.ndarray:
    """Divide `ids` into equal, consecutive rows, tie them index by index, and return the first."""
    first = ids[: len(ids) // rows]
    tracker.tie(ids, np.tile(first, rows))
    return first


def _reshaped_into_one_axis(operation: Operation, tracker: Tracker, channels: Channels) -> Channels | None:
    """The result's channels if the reshape keeps them on one axis, or else None.

    That axis may absorb neighbouring ones, as in a flatten, but not the batch axis.
    """
    before, after = tracker.shape(operation.args[0]), tracker.shape(operation)
    for axis in range(len(after)):
        tiles, rest = divmod(math.prod(before[: channels.axis]), math.prod(after[:axis]))
        repeats, other_rest = divmod(math.prod(before[channels.axis + 1 :]), math.prod(after[axis + 1 :]))
        if not rest and not other_rest and (axis > 0 or tiles == 1):
            return Channels(axis, np.tile(channels.ids.repeat(repeats), tiles))
    return None


def _reshaped_into_several_axes(operation: Operation, tracker: Tracker, channels: Channels) -> Channels:
    """The result's channels if the reshape splits the channel axis. The other new axes keep their sizes.

    The channels lie along the first new axis if the reshape undoes a flatten. Otherwise they lie along the one that is
    given as -1, or along the one of two that the next operation does not reduce, as in a choice between branches.
    """
    leading, after = math.prod(tracker.shape(operation.args[0])[: channels.axis]), tracker.shape(operation)
    for axis, size in enumerate(after):
        if math.prod(after[:axis]) == leading and size > 1 and len(channels.ids) % size == 0:
            runs = channels.ids.reshape(size, -1)
            if (runs == runs[:, :1]).all() or (operation.kind in SIZED_RESHAPES and operation.args[1][axis] == -1):
                return Channels(axis, tracker.tie_runs(channels.ids, runs.shape[1]))
            if size * math.prod(after[axis + 1 : axis + 2]) == len(channels.ids) and tracker.trace.version > 1:
                consumers = tracker.trace.consumers[operation.output]
                reduced = {each for use in consumers if use.kind in REDUCING for each in axes_of(use, tracker)}
                is_free = operation.kind in SIZED_RESHAPES and operation.args[1][axis + 1] == -1
                if is_free or reduced == {axis}:
                    return Channels(axis + 1, _tie_rows(tracker, channels.ids, size))
                if reduced == {axis + 1}:
                    return Channels(axis, tracker.tie_runs(channels.ids, runs.shape[1]))
    raise Unsupported("divides the channels among several axes, or merges them into the batch")


def axes_of(operation: Operation, tracker: Tracker) -> list[int]:
    """The operation's `dim` or `dims` as non-negative axes, or all axes if it has neither."""
    rank, named = len(tracker.shape(operation.args[0])), operation.argument("dim", operation.argument("dims"))
    return [axis % max(rank, 1) for axis in ([named] if isinstance(named, int) else named or range(rank))]


def _pass_through(operation: Operation, tracker: Tracker, axes: Iterable[int]) -> Channels | None:
    """The input's channels, unchanged. Raises `Unsupported` if they lie along one of the `axes` being worked on."""
    channels, rank = tracker.channels_of(operation.args[0]), len(tracker.shape(operation.args[0]))
    if channels and channels.axis in [axis % rank for axis in axes]:
        raise Unsupported("works across the channels")
    return channels
