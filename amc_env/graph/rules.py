"""The table of operator rules, and the pass that applies them to a trace.

A rule takes an operation and the `Tracker`. It reads its operands' channels, records any constraints on them, and
returns the channels of the result, or None if the result has none that could be cut. If it cannot follow the channels,
it raises `Unsupported`. That locks the operation's inputs, as does an operator without a rule.

For example, this rule would suit an operator that scales each channel along axis 1 by a learnt weight:

    def channel_scale(operation: Operation, tracker: Tracker) -> Channels | None:
        channels = tracker.channels_of(operation.args[0])
        if channels is None:
            return None
        if channels.axis != 1:
            raise Unsupported("expects its channels on another axis")
        tracker.tie_operands(operation, channels.ids, [operation.argument("weight")], axis=0)
        return channels

`RULES` is keyed by `Operation.kind`, the ATen operator's name without its overload.
"""

from collections.abc import Callable

from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.graph import attention_rules, operators, shape_rules, weight_rules
from amc_env.graph.static_rules import cut_static
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import Channels, Tracker, Unsupported

Rule = Callable[[Operation, Tracker], Channels | None]


def elementwise(operation: Operation, tracker: Tracker) -> Channels | None:
    """Activations, sums and products. The operands' channels are tied index by index, except where broadcast."""
    rank = len(tracker.shape(operation))
    tracked = [
        Channels(channels.axis + rank - len(tracker.shape(operand)), channels.ids)
        for operand in map(Ref, operation.inputs)
        if (channels := tracker.channels_of(operand))
    ]
    if not tracked:
        return None
    if len({channels.axis for channels in tracked}) > 1:
        raise Unsupported("combines channels that lie along different axes")
    if len(operation.inputs) > 1:
        tracker.tie_broadcast(operation, tracked[0].ids, tracked[0].axis)
    return tracked[0]


def unchanged(operation: Operation, tracker: Tracker) -> Channels | None:
    """The result has the first operand's channels. Other operands only supply a dtype."""
    return tracker.channels_of(operation.args[0])


def no_channels(operation: Operation, tracker: Tracker) -> Channels | None:
    """Operators that read only a dtype or the batch size. Every other size was traced as a constant."""
    return None


FIRST_RULES: dict[str, Rule] = {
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
    **dict.fromkeys(operators.PERMUTATIONS, shape_rules.permutation),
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
# A new rule goes here, and needs a new version of the analysis once this one is released: see base/versions.py.
RULES = FIRST_RULES | {
    **dict.fromkeys((*operators.PRODUCTS, operators.ATTENTION), attention_rules.product),
    **dict.fromkeys(operators.RESHAPES, attention_rules.reshaping),
    "linear_in_out": weight_rules.dense,
    "deform_conv2d": weight_rules.deformable,
    **dict.fromkeys(("cell", "recurrence"), weight_rules.recurrent),
    **{f"max_pool{rank}d_with_indices": shape_rules.pooling for rank in (1, 2, 3)},
    **{f"max_unpool{rank}d": shape_rules.unpooling for rank in (2, 3)},
    "slice": shape_rules.channel_slicing,
    "index": shape_rules.indexing,
    "gather": shape_rules.gathering,
    "mT": shape_rules.permutation,
    "channel_shuffle": shape_rules.channel_shuffling,
}


def follow_channels(trace: Trace, output_lock: str = "it is an output of the network") -> Tracker:
    """Apply every operation's rule, in the order of execution."""
    tracker = Tracker(trace, cut_static)
    sources = tracker.untracked_sources
    for operation in trace.operations:
        source = f"the result of {operation}"
        try:
            channels = _apply_rule(operation, tracker)
            source = next((sources[name] for name in operation.inputs if name in sources), source)
        except Unsupported as reason:
            tracker.lock(operation.inputs, f"{operation} {reason}")
            tracker.prunable_axes.pop(operation.output, None)
            channels = None
        if channels and tracker.head_axes.get(operation.output, channels.axis) != channels.axis:
            tracker.locks.append((channels.ids, f"{operation} uses it within a head, or shares it between all heads"))
        elif channels and len(channels.ids) < 2:  # a single channel broadcasts, so later rules could not follow it
            tracker.locks.append((channels.ids, "it has one channel"))
        elif channels:
            tracker.values[operation.output] = channels
        else:
            sources[operation.output] = source
    tracker.lock(trace.outputs, output_lock)
    _lock_shared_tensors(tracker)
    return tracker


def _apply_rule(operation: Operation, tracker: Tracker) -> Channels | None:
    # `max(a, b)` and `min(a, b)` are elementwise, although the one-tensor overloads are reductions.
    is_pairwise = operation.kind in ("max", "min") and len(operation.inputs) > 1
    rules = FIRST_RULES if tracker.trace.version == FIRST_ANALYSIS else RULES
    rule = elementwise if is_pairwise else rules.get(operation.kind)
    if rule is None:
        raise Unsupported("has no pruning rule")
    # `cat` skips an empty operand, such as a new key-value cache.
    operands = () if operation.kind == "cat" and tracker.trace.version > FIRST_ANALYSIS else operation.inputs[:1]
    # A slice with fixed bounds may be empty too, such as the part of a head that is not rotated.
    is_fixed = operation.kind == "slice" and len(operation.inputs) == 1 and tracker.trace.version > FIRST_ANALYSIS
    if any(0 in tracker.trace.shapes.get(name, ()) for name in (*[operation.output] * (not is_fixed), *operands)):
        raise Unsupported("has a size that depends on the data")
    return rule(operation, tracker)


def _lock_shared_tensors(tracker: Tracker) -> None:
    """Lock each cut of a static tensor, unless every operation that reads the tensor accounts for the cut."""
    for name, cuts in tracker.cuts.items():
        for axis, cut in cuts.items():
            if name in tracker.trace.outputs:
                tracker.locks.append((cut.ids, f"{name} is an output of the network"))
            for consumer in tracker.trace.consumers[name]:
                if _is_statistic_over(axis, consumer, tracker):
                    tracker.mixed.append(cut.ids)
                elif (name, axis) not in tracker.prunable_axes[consumer.output] and not _reads_size(consumer, tracker):
                    tracker.locks.append((cut.ids, f"{consumer} needs {name.lstrip('%')} at its full size"))


def _reads_size(operation: Operation, tracker: Tracker) -> bool:
    return operation.kind == "sym_size" and tracker.trace.version > FIRST_ANALYSIS


def _is_statistic_over(axis: int, operation: Operation, tracker: Tracker) -> bool:
    """Whether the operation is a mean or a variance over `axis`, as in weight standardisation."""
    is_statistic = operation.kind in operators.STATISTICS and operation.argument("keepdim")
    return is_statistic and tracker.trace.version > FIRST_ANALYSIS and axis in shape_rules.axes_of(operation, tracker)
