"""Rules that follow a cut backwards, from a static tensor to the parameters and buffers that it is computed from.

An example is `scale.view(1, -1, 1, 1)`: cutting axis 1 of the result cuts axis 0 of `scale`. A rule takes the operation
that produces the tensor, the axis, and the new ids along it. It returns whether that axis can be narrowed.
"""

import math
from collections.abc import Callable

import numpy as np

from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.graph.operators import (
    ELEMENTWISE,
    FACTORIES,
    PERMUTATIONS,
    RESAMPLING,
    RESHAPES,
    SIZED_RESHAPES,
    STATISTICS,
    axis_order,
)
from amc_env.graph.shape_rules import axes_of
from amc_env.graph.trace import Operation, Ref
from amc_env.graph.tracker import Channels, Tracker

StaticRule = Callable[[Operation, Tracker, int, np.ndarray], bool]


def cut_static(tracker: Tracker, value: Ref, axis: int) -> Channels | None:
    """New channels along `axis` of a static tensor, or None if that axis cannot be narrowed."""
    trace = tracker.trace
    if value.name in trace.state:
        return Channels(axis, tracker.new_ids(tracker.shape(value)[axis]))
    producer = trace.producers.get(value.name)
    rules = FIRST_RULES if trace.version == FIRST_ANALYSIS else STATIC_RULES
    if producer is None or producer.kind not in rules:
        return None
    ids = tracker.new_ids(tracker.shape(value)[axis])
    return Channels(axis, ids) if rules[producer.kind](producer, tracker, axis, ids) else None


def _broadcast(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    tracker.tie_broadcast(operation, ids, axis)
    if operation.kind == "expand":
        tracker.record_size(operation, 1, axis, ids)
    return True


def _reshape(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """The axis may be flattened with later ones, or be split from them, as a weight's inputs are from its kernel."""
    source, leading = tracker.shape(operation.args[0]), math.prod(tracker.shape(operation)[:axis])
    found = [
        a for a, size in enumerate(source) if math.prod(source[:a]) == leading and size in (max(size, 2), len(ids))
    ]
    if not found or max(source[found[0]], len(ids)) % min(source[found[0]], len(ids)):
        return False
    if source[found[0]] != len(ids) and tracker.trace.version == FIRST_ANALYSIS:
        return False
    theirs = tracker.ids_along(operation, operation.args[0], found[0])
    count = max(len(ids), len(theirs))
    tracker.tie(ids.repeat(count // len(ids)), theirs.repeat(count // len(theirs)))
    if operation.kind in SIZED_RESHAPES:
        tracker.record_size(operation, 1, axis, ids)
    elif operation.kind in ("view_as", "reshape_as"):
        tracker.tie_operands(operation, ids, operation.args[1:], axis)
    return True


def _permutation(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    tracker.tie_operands(operation, ids, operation.args[:1], axis_order(operation, len(tracker.shape(operation)))[axis])
    return True


def _along_other_axes(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """Slices, repeats and statistics, if they leave the axis as it is."""
    source, shape = tracker.shape(operation.args[0]), tracker.shape(operation)
    if len(source) > len(shape):
        axis = [each for each in range(len(source)) if each not in axes_of(operation, tracker)][axis]
    else:
        axis -= len(shape) - len(source)
    if axis < 0 or source[axis] != len(ids):
        return False
    tracker.tie_operands(operation, ids, operation.args[:1], axis)
    return True


def _concatenation(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    if axis == operation.argument("dim") % len(tracker.shape(operation)):
        return False
    tracker.tie_operands(operation, ids, operation.args[0], axis)
    return True


def _indexing(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """Rows of a table, such as each head's bias for every relative position."""
    source = axis + len(tracker.shape(operation.args[0])) - len(tracker.shape(operation))
    if source < len(operation.args[1]):
        return False
    tracker.tie_operands(operation, ids, operation.args[:1], source)
    return True


def _chunk(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """One of the equal pieces of a tensor, such as the queries' part of a fused weight. All keep the same indices."""
    split = tracker.trace.producers[operation.inputs[0]]
    if split.kind != "chunk" or tracker.shape(split.args[0])[axis] % len(ids):
        return False
    whole = tracker.ids_along(split, split.args[0], axis)
    tracker.tie(whole, np.tile(ids, len(whole) // len(ids)))
    return True


def _factory(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """`torch.zeros(size)` and the like. If an earlier value has the same shape, the size is probably read from it."""
    tracker.record_size(operation, operation.argument_index("size"), axis, ids)
    trace = tracker.trace
    is_for_heads = operation.output in tracker.head_axes
    if (
        axis
        and not is_for_heads
        and not any(use.kind in ("cell", "recurrence") for use in trace.consumers[operation.output])
    ):
        earlier = reversed(trace.operations[: trace.operations.index(operation)])
        alike = (tracker.values.get(op.output) for op in earlier if tracker.shape(op) == tracker.shape(operation))
        if channels := next((each for each in alike if each and each.axis == axis), None):
            tracker.balance(operation, np.concatenate([channels.ids, ids]), 2)
    return True


def _standardisation(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    """Weight standardisation (Qiao et al., 2019), written as a BatchNorm over 1 x outputs x fan-in."""
    if operation.argument("running_mean") is not None:
        return False
    tracker.tie_operands(operation, ids, operation.args[:1], axis)
    if axis == 1:
        tracker.tie_operands(operation, ids, map(operation.argument, ("weight", "bias")), 0)
    else:
        tracker.mixed.append(ids)
    return True


def _weight_norm(operation: Operation, tracker: Tracker, axis: int, ids: np.ndarray) -> bool:
    if axis != operation.argument("dim"):
        tracker.mixed.append(ids)
    return _broadcast(operation, tracker, axis, ids)


FIRST_RULES: dict[str, StaticRule] = {
    **dict.fromkeys((*ELEMENTWISE, "expand"), _broadcast),
    **dict.fromkeys(set(RESHAPES) - {"unflatten"}, _reshape),
}
STATIC_RULES = FIRST_RULES | {
    **dict.fromkeys(("view_as", "reshape_as"), _reshape),
    **dict.fromkeys((*PERMUTATIONS, "mT"), _permutation),
    **dict.fromkeys((*STATISTICS, *RESAMPLING, "select", "slice", "repeat"), _along_other_axes),
    **dict.fromkeys(FACTORIES, _factory),
    "cat": _concatenation,
    "index": _indexing,
    "getitem": _chunk,
    "batch_norm": _standardisation,
    "_weight_norm": _weight_norm,
}
