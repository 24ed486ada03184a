"""Rules for the operators that move channels about, or work beside them on other axes."""

import math
from collections.abc import Iterable

import numpy as np

from amc_env.graph.operators import SIZED_RESHAPES, STATISTICS
from amc_env.graph.trace import Operation
from amc_env.graph.tracker import Channels, Tracker, Unsupported


def pooling(operation: Operation, tracker: Tracker) -> Channels | None:
    spatial = next(count for count in (1, 2, 3) if f"{count}d" in operation.kind)
    return _beside(operation, tracker, range(-spatial, 0))


def padding(operation: Operation, tracker: Tracker) -> Channels | None:
    amounts = operation.argument("pad")
    return _beside(operation, tracker, [-1 - index // 2 for index, amount in enumerate(amounts) if amount != 0])


def slicing(operation: Operation, tracker: Tracker) -> Channels | None:
    axis, start, end, step = map(operation.argument, ("dim", "start", "end", "step"))
    reaches_end = end is None or (isinstance(end, int) and end >= tracker.shape(operation.args[0])[axis])
    return _beside(operation, tracker, [] if not start and reaches_end and step == 1 else [axis])


def along_axes(operation: Operation, tracker: Tracker) -> Channels | None:
    """Operators that keep the rank and name the axes that they work on."""
    return _beside(operation, tracker, _axes(operation, tracker))


def reduction(operation: Operation, tracker: Tracker) -> Channels | None:
    channels, axes = tracker.of(operation.args[0]), _axes(operation, tracker)
    if channels is None:
        return None
    if channels.axis in axes and operation.kind in STATISTICS:
        tracker.mixed.append(channels.ids)
        return None
    _beside(operation, tracker, axes)
    dropped = 0 if operation.argument("keepdim") else sum(axis < channels.axis for axis in axes)
    return Channels(channels.axis - dropped, channels.ids)


def permutation(operation: Operation, tracker: Tracker) -> Channels | None:
    channels = tracker.of(operation.args[0])
    if channels is None:
        return None
    # An array whose axis i has length i + 1 shows where each axis goes.
    probe = np.broadcast_to(0, range(1, len(tracker.shape(operation)) + 1))
    move = {"permute": np.transpose, "movedim": np.moveaxis}.get(operation.kind, np.swapaxes)
    moved = move(probe, *(operation.args[1:] or (0, -1)))  # type: ignore[operator]
    return Channels(moved.shape.index(channels.axis + 1), channels.ids)


def reshaping(operation: Operation, tracker: Tracker) -> Channels | None:
    channels = tracker.of(operation.args[0])
    if channels is None:
        tracker.lock(operation.inputs, f"{operation} gives its shape to a tensor whose width is fixed")
        return None
    result = _merged(operation, tracker, channels) or _divided(operation, tracker, channels)
    if operation.kind in SIZED_RESHAPES:
        tracker.resize(operation, 1, result.axis, result.ids)
    elif operation.kind in ("view_as", "reshape_as"):
        tracker.join(operation, result.ids, operation.args[1:], result.axis)
    elif operation.kind == "unflatten":
        item = result.axis - operation.argument("dim") % len(tracker.shape(operation.args[0]))
        if 0 <= item < len(operation.argument("sizes")):
            tracker.resize(operation, 2, item, result.ids)
    return result


def expansion(operation: Operation, tracker: Tracker) -> Channels | None:
    """`expand` and `repeat`."""
    channels = tracker.of(operation.args[0])
    if channels is None:
        return None
    axis = channels.axis + len(tracker.shape(operation)) - len(tracker.shape(operation.args[0]))
    if operation.kind == "expand":
        tracker.resize(operation, 1, axis, channels.ids)
    return Channels(axis, np.tile(channels.ids, tracker.shape(operation)[axis] // len(channels.ids)))


def concatenation(operation: Operation, tracker: Tracker) -> Channels | None:
    """`cat` and `stack`."""
    operands = [operand for operand in operation.args[0] if math.prod(tracker.shape(operand))]
    first = next(filter(None, map(tracker.of, operands)), None)
    if first is None:
        return None
    axis, stacks = operation.argument("dim") % len(tracker.shape(operation)), operation.kind == "stack"
    if axis == first.axis and not stacks:
        return Channels(axis, np.concatenate([tracker.along(operation, operand, axis) for operand in operands]))
    tracker.join(operation, first.ids, operands, first.axis)
    return Channels(first.axis + (stacks and axis <= first.axis), first.ids)


def splitting(operation: Operation, tracker: Tracker) -> Channels | None:
    """Equal pieces stay equal. The trial finds out whether `forward` holds their sizes as numbers."""
    channels = tracker.of(operation.args[0])
    if channels is None or channels.axis not in _axes(operation, tracker):
        return channels
    count, asked = len(channels.ids), operation.args[1]
    if operation.kind == "split_with_sizes":
        sizes = list(asked)
    elif count % asked:
        raise Unsupported("divides the channels unequally")
    else:
        sizes = [count // asked] * asked if operation.kind == "chunk" else [asked] * (count // asked)
    pieces = np.split(channels.ids, np.cumsum(sizes)[:-1])
    tracker.pieces[operation.output] = [Channels(channels.axis, ids) for ids in pieces]
    if len(set(sizes)) == 1:
        tracker.balance(operation, channels.ids, len(sizes))
    if operation.kind == "split":
        tracker.resize(operation, 1, None, pieces[0])
    elif operation.kind == "split_with_sizes":
        for item, ids in enumerate(pieces):
            tracker.resize(operation, 1, item, ids)
    return channels


def item(operation: Operation, tracker: Tracker) -> Channels | None:
    """One of several results. Unless they are pieces of the channels, they are laid out alike."""
    several, index = operation.args
    return tracker.pieces[several.name][index] if several.name in tracker.pieces else tracker.of(several)


def gating(operation: Operation, tracker: Tracker) -> Channels | None:
    """GLU multiplies one half by the other."""
    channels = tracker.of(operation.args[0])
    if channels is None or channels.axis not in _axes(operation, tracker):
        return channels
    first, second = np.split(channels.ids, 2)
    tracker.tie(first, second)
    return Channels(channels.axis, first)


def pixel_shuffling(operation: Operation, tracker: Tracker) -> Channels | None:
    channels = _beside(operation, tracker, (-2, -1))
    if channels is None or channels.axis != len(tracker.shape(operation)) - 3:
        return channels
    area = operation.args[1] ** 2
    shuffles = operation.kind == "pixel_shuffle"
    return Channels(channels.axis, tracker.tie_runs(channels.ids, area) if shuffles else channels.ids.repeat(area))


def _merged(operation: Operation, tracker: Tracker, channels: Channels) -> Channels | None:
    """The axis that holds all the channels, perhaps with their neighbours, but never with the batch."""
    before, after = tracker.shape(operation.args[0]), tracker.shape(operation)
    for axis in range(len(after)):
        tiles, rest = divmod(math.prod(before[: channels.axis]), math.prod(after[:axis]))
        repeats, other_rest = divmod(math.prod(before[channels.axis + 1 :]), math.prod(after[axis + 1 :]))
        if not rest and not other_rest and (axis > 0 or tiles == 1):
            return Channels(axis, np.tile(channels.ids.repeat(repeats), tiles))
    return None


def _divided(operation: Operation, tracker: Tracker, channels: Channels) -> Channels:
    """The first of the axes that the channels are divided into, if that undoes a flatten or has the size -1."""
    leading, after = math.prod(tracker.shape(operation.args[0])[: channels.axis]), tracker.shape(operation)
    for axis, size in enumerate(after):
        if math.prod(after[:axis]) == leading and size > 1 and len(channels.ids) % size == 0:
            runs = channels.ids.reshape(size, -1)
            if (runs == runs[:, :1]).all() or (operation.kind in SIZED_RESHAPES and operation.args[1][axis] == -1):
                return Channels(axis, tracker.tie_runs(channels.ids, runs.shape[1]))
    raise Unsupported("divides the channels among several axes, or merges them into the batch")


def _axes(operation: Operation, tracker: Tracker) -> list[int]:
    """The axes that the operation names; all of them where it names none."""
    rank, named = len(tracker.shape(operation.args[0])), operation.argument("dim", operation.argument("dims"))
    return [axis % max(rank, 1) for axis in ([named] if isinstance(named, int) else named or range(rank))]


def _beside(operation: Operation, tracker: Tracker, axes: Iterable[int]) -> Channels | None:
    """The input's channels, unchanged, provided that the operation works on other axes."""
    channels, rank = tracker.of(operation.args[0]), len(tracker.shape(operation.args[0]))
    if channels and channels.axis in [axis % rank for axis in axes]:
        raise Unsupported("works across the channels")
    return channels
