"""The table of rules, and the pass that applies them. An operator that has no rule locks its inputs."""

from collections.abc import Callable

from amc_env.graph import operators, shape_rules, weight_rules
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import Channels, Tracker, Unsupported

# A rule returns the channels of the operation's result, or None where it has none that could be cut.
Rule = Callable[[Operation, Tracker], Channels | None]


def elementwise(operation: Operation, tracker: Tracker) -> Channels | None:
    """Activations, sums and products. Operands that meet on the channel axis are tied."""
    rank = len(tracker.shape(operation))
    tracked = [
        Channels(channels.axis + rank - len(tracker.shape(operand)), channels.ids)
        for operand in map(Ref, operation.inputs)
        if (channels := tracker.of(operand))
    ]
    if not tracked:
        return None
    if len({channels.axis for channels in tracked}) > 1:
        raise Unsupported("combines channels that lie along different axes")
    if len(operation.inputs) > 1:
        tracker.join_broadcast(operation, tracked[0].ids, tracked[0].axis)
    return tracked[0]


def unchanged(operation: Operation, tracker: Tracker) -> Channels | None:
    """Only the type of any other operand is read."""
    return tracker.of(operation.args[0])


def no_channels(operation: Operation, tracker: Tracker) -> Channels | None:
    """Only a type or the batch size is read: every other size was traced as a number."""
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys((*operators.CONVOLUTIONS, "linear"), weight_rules.dense),
    "embedding": weight_rules.embedding,
    **dict.fromkeys(operators.CHANNEL_NORMS, weight_rules.channel_norm),
    "group_norm": weight_rules.group_norm,
    **dict.fromkeys(("layer_norm", "rms_norm"), weight_rules.layer_norm),
    "prelu": weight_rules.prelu,
    **dict.fromkeys(operators.ELEMENTWISE, elementwise),
    **dict.fromkeys((*operators.POOLING, *operators.RESAMPLING), shape_rules.pooling),
    "pad": shape_rules.padding,
    "slice": shape_rules.slicing,
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "flip", "roll", "narrow"), shape_rules.along_axes),
    **dict.fromkeys(
        (*operators.STATISTICS, "sum", "logsumexp", "max", "min", "select", "unbind"), shape_rules.reduction
    ),
    **dict.fromkeys(("permute", "transpose", "swapaxes", "movedim", "t"), shape_rules.permutation),
    **dict.fromkeys((*operators.RESHAPES, "view_as", "reshape_as"), shape_rules.reshaping),
    **dict.fromkeys(("expand", "repeat"), shape_rules.expansion),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), shape_rules.concatenation),
    **dict.fromkeys(operators.SPLITS, shape_rules.splitting),
    "getitem": shape_rules.item,
    "glu": shape_rules.gating,
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), shape_rules.pixel_shuffling),
    "type_as": unchanged,
    **dict.fromkeys(("sym_size", "new_zeros", "new_ones", "new_full"), no_channels),
}


def follow_channels(trace: Trace) -> Tracker:
    """Apply every operation's rule, in the order of execution."""
    tracker = Tracker(trace)
    for operation in trace.operations:
        origin = f"the result of {operation}"
        try:
            channels = _apply_rule(operation, tracker)
            origin = next((tracker.origins[name] for name in operation.inputs if name in tracker.origins), origin)
        except Unsupported as reason:
            tracker.lock(operation.inputs, f"{operation} {reason}")
            tracker.prunable_axes.pop(operation.output, None)
            channels = None
        if channels and len(channels.ids) < 2:  # it broadcasts, so no rule could tell its axis
            tracker.locks.append((channels.ids, "it has one channel"))
        elif channels:
            tracker.values[operation.output] = channels
        else:
            tracker.origins[operation.output] = origin
    tracker.lock(trace.outputs, "it is an output of the network")
    _lock_shared_tensors_(tracker)
    return tracker


def _apply_rule(operation: Operation, tracker: Tracker) -> Channels | None:
    # With a second tensor, these two are not reductions.
    is_pairwise = operation.kind in ("max", "min") and len(operation.inputs) > 1
    rule = elementwise if is_pairwise else RULES.get(operation.kind)
    if rule is None:
        raise Unsupported("has no pruning rule")
    if any(0 in tracker.trace.shapes.get(name, ()) for name in (operation.output, *operation.inputs[:1])):
        raise Unsupported("has a size that depends on the data")
    return rule(operation, tracker)


def _lock_shared_tensors_(tracker: Tracker) -> None:
    """A stored tensor can narrow only if every operation that reads it expects that."""
    for name, cuts in tracker.cuts.items():
        for axis, cut in cuts.items():
            if name in tracker.trace.outputs:
                tracker.locks.append((cut.ids, f"{name} is an output of the network"))
            for consumer in tracker.trace.consumers[name]:
                if (name, axis) not in tracker.prunable_axes[consumer.output]:
                    tracker.locks.append((cut.ids, f"{consumer} needs all of {name.lstrip('%')}"))
