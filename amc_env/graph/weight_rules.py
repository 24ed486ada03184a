"""Rules for the operators that hold weights: convolutions, Linear, embeddings, norms and PReLU."""

import numpy as np

from amc_env.graph.operators import INPUT_MAJOR, NORM_STATE
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import Channels, LayerChannels, Producer, Tracker, Unsupported


def layer_name(operation: Operation, trace: Trace) -> str:
    """The name of the weight without ".weight", or the calling module's name if the weight is computed."""
    weight = operation.argument("weight").name
    return str(weight.removesuffix(".weight") if weight in trace.state else operation.module or weight.lstrip("%"))


def dense(operation: Operation, tracker: Tracker) -> Channels | None:
    """A convolution or Linear consumes its input channels, and produces new ones.

    A depthwise convolution passes its input channels on instead. Any other grouped one is balanced on both sides.
    """
    weight, groups = operation.argument("weight"), operation.argument("groups", 1)
    if len(tracker.shape(weight)) < 2:
        raise Unsupported("has a weight that is not a matrix")
    axis = len(tracker.shape(operation)) - len(tracker.shape(weight)) + 1
    in_axis, out_axis = (0, 1) if operation.kind in INPUT_MAJOR else (1, 0)
    inputs, count = tracker.ids_along(operation, operation.args[0], axis), tracker.shape(operation)[axis]

    if groups > 1 and groups == len(inputs):  # depthwise: each output is kept or removed with its input
        outputs = inputs.repeat(count // groups)
        tracker.tie_operands(operation, inputs if in_axis == 0 else outputs, [weight], 0)
        tracker.record_size(operation, operation.argument_index("groups"), None, inputs)
    else:
        outputs = tracker.new_ids(count)
        for ids, weight_axis in ((inputs, in_axis), (outputs, out_axis)):
            if groups > 1 and weight_axis == 1:
                _cut_grouped_weight(operation, tracker, weight, Channels(1, ids, groups))
            else:
                tracker.tie_operands(operation, ids, [weight], weight_axis)
            tracker.balance(operation, ids, groups)
        tracker.producers.setdefault(layer_name(operation, tracker.trace), Producer(weight.name, out_axis, outputs))
    tracker.tie_operands(operation, outputs, [operation.argument("bias")], 0)
    tracker.layer_channels[operation.output] = LayerChannels(inputs, outputs, groups)
    return Channels(axis, outputs)


def deformable(operation: Operation, tracker: Tracker) -> Channels | None:
    if operation.argument("groups") > 1:
        raise Unsupported("is a grouped deformable convolution")
    tracker.lock([operation.argument(name).name for name in ("offset", "mask")], f"{operation} uses it as offsets")
    channels = dense(operation, tracker)
    tracker.balance(operation, tracker.layer_channels[operation.output].inputs, operation.argument("offset_groups"))
    return channels


def recurrent(operation: Operation, tracker: Tracker) -> Channels | None:
    """`cell` and `recurrence` of recurrent.py. A hidden unit has one row in each gate of both weights."""
    from_input, from_state, *states = operation.args[:4]
    rank, width = len(tracker.shape(from_input)), tracker.shape(states[0])[-1]
    gates = tracker.ids_along(operation, from_input, rank - 1)
    ids = gates[:width]
    tracker.tie(gates, np.tile(ids, len(gates) // width))
    tracker.tie_operands(operation, gates, [from_state], 1)
    tracker.tie_operands(operation, ids, states, 1)
    tracker.mixed.append(ids)  # a unit's state changes over time even if its weights are zero
    if operation.kind == "recurrence":
        tracker.tie_operands(operation, gates, map(operation.argument, ("weight", "bias")), 0)
        tracker.tie_operands(operation, ids, [operation.argument("weight")], 1)
        if other := operation.argument("as_wide_as"):
            tracker.balance(operation, np.concatenate([tracker.ids_along(operation, other, 2), ids]), 2)
        tracker.pieces[operation.output] = [Channels(axis, ids) for axis in (2, 2, 1, 1)]
    return Channels(rank - 1, ids)


def embedding(operation: Operation, tracker: Tracker) -> Channels | None:
    weight = operation.argument("weight")
    tracker.lock([operation.argument("indices").name], f"{operation} uses it as indices")
    ids = tracker.ids_along(operation, weight, 1)
    tracker.producers.setdefault(layer_name(operation, tracker.trace), Producer(weight.name, 1, ids))
    return Channels(len(tracker.shape(operation)) - 1, ids)


def channel_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    """BatchNorm and InstanceNorm, which normalise each channel along axis 1 independently."""
    return _per_channel(operation, tracker, *NORM_STATE)


def prelu(operation: Operation, tracker: Tracker) -> Channels | None:
    if np.prod(tracker.shape(operation.argument("weight"))) == 1:
        return tracker.channels_of(operation.args[0])
    return _per_channel(operation, tracker, "weight")


def group_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    if channels := _per_channel(operation, tracker, "weight", "bias"):
        tracker.balance(operation, channels.ids, operation.argument("num_groups"))
        tracker.mixed.append(channels.ids)
    return channels


def layer_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    """LayerNorm and RMSNorm. They mix the channels only if those lie along one of the normalised axes."""
    channels = tracker.channels_of(operation.args[0])
    if channels:
        norm_axis = channels.axis - len(tracker.shape(operation)) + len(operation.argument("normalized_shape"))
        if norm_axis >= 0:
            tracker.tie_operands(operation, channels.ids, map(operation.argument, ("weight", "bias")), norm_axis)
            tracker.record_size(operation, 1, norm_axis, channels.ids)
            tracker.mixed.append(channels.ids)
    return channels


def _per_channel(operation: Operation, tracker: Tracker, *arguments: str) -> Channels | None:
    """Tie the input's channels, which must lie along axis 1, to the vectors in the named `arguments`."""
    channels = tracker.channels_of(operation.args[0])
    if channels:
        if channels.axis != 1:
            raise Unsupported("expects its channels on another axis")
        tracker.tie_operands(operation, channels.ids, map(operation.argument, arguments), 0)
    return channels


def _cut_grouped_weight(operation: Operation, tracker: Tracker, weight: Ref, cut: Channels) -> None:
    """Record `cut` on axis 1 of a grouped convolution's weight, where each group has different channels."""
    if weight.name not in tracker.trace.state:
        raise Unsupported("is a grouped convolution with a computed weight")
    earlier = tracker.cuts[weight.name].setdefault(cut.axis, cut)
    if earlier.blocks != cut.blocks:
        raise Unsupported("shares its weight with a layer that has a different number of groups")
    tracker.tie(earlier.ids, cut.ids)
    tracker.prunable_axes[operation.output].add((weight.name, cut.axis))
