"""Rules for the operators that hold weights: convolutions, Linear, embeddings, norms and PReLU."""

import numpy as np

from amc_env.graph.operators import NORM_STATE, TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import Channels, LayerChannels, Producer, Tracker, Unsupported


def layer_name(operation: Operation, trace: Trace) -> str:
    weight = operation.argument("weight").name
    return str(weight.removesuffix(".weight") if weight in trace.state else operation.module or weight.lstrip("%"))


def dense(operation: Operation, tracker: Tracker) -> Channels | None:
    """A convolution or Linear ends one group and starts another, unless it is depthwise."""
    weight, groups = operation.argument("weight"), operation.argument("groups", 1)
    if len(tracker.shape(weight)) < 2:
        raise Unsupported("has a weight that is not a matrix")
    axis = len(tracker.shape(operation)) - len(tracker.shape(weight)) + 1
    in_axis, out_axis = (0, 1) if operation.kind in TRANSPOSED_CONVOLUTIONS else (1, 0)
    inputs, count = tracker.along(operation, operation.args[0], axis), tracker.shape(operation)[axis]

    if groups > 1 and groups == len(inputs):  # depthwise: each output lives and dies with its input
        outputs = inputs.repeat(count // groups)
        tracker.join(operation, inputs if in_axis == 0 else outputs, [weight], 0)
        tracker.resize(operation, operation.position("groups"), None, inputs)
    else:
        outputs = tracker.create(count)
        for ids, weight_axis in ((inputs, in_axis), (outputs, out_axis)):
            if groups > 1 and weight_axis == 1:
                _cut_in_blocks(operation, tracker, weight, Channels(1, ids, groups))
            else:
                tracker.join(operation, ids, [weight], weight_axis)
            tracker.balance(operation, ids, groups)
        tracker.producers.setdefault(layer_name(operation, tracker.trace), Producer(weight.name, out_axis, outputs))
    tracker.join(operation, outputs, [operation.argument("bias")], 0)
    tracker.layer_channels[operation.output] = LayerChannels(inputs, outputs, groups)
    return Channels(axis, outputs)


def embedding(operation: Operation, tracker: Tracker) -> Channels | None:
    weight = operation.argument("weight")
    tracker.lock([operation.argument("indices").name], f"{operation} takes it for indices")
    ids = tracker.along(operation, weight, 1)
    tracker.producers.setdefault(layer_name(operation, tracker.trace), Producer(weight.name, 1, ids))
    return Channels(len(tracker.shape(operation)) - 1, ids)


def channel_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    """BatchNorm and InstanceNorm, which treat each position of axis 1 on its own."""
    return _per_channel(operation, tracker, *NORM_STATE)


def prelu(operation: Operation, tracker: Tracker) -> Channels | None:
    if np.prod(tracker.shape(operation.argument("weight"))) == 1:
        return tracker.of(operation.args[0])
    return _per_channel(operation, tracker, "weight")


def group_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    if channels := _per_channel(operation, tracker, "weight", "bias"):
        tracker.balance(operation, channels.ids, operation.argument("num_groups"))
        tracker.mixed.append(channels.ids)
    return channels


def layer_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    """LayerNorm and RMSNorm, over the last axes."""
    channels = tracker.of(operation.args[0])
    if channels:
        own_axis = channels.axis - len(tracker.shape(operation)) + len(operation.argument("normalized_shape"))
        if own_axis >= 0:
            tracker.join(operation, channels.ids, map(operation.argument, ("weight", "bias")), own_axis)
            tracker.resize(operation, 1, own_axis, channels.ids)
            tracker.mixed.append(channels.ids)
    return channels


def _per_channel(operation: Operation, tracker: Tracker, *arguments: str) -> Channels | None:
    channels = tracker.of(operation.args[0])
    if channels:
        if channels.axis != 1:
            raise Unsupported("works along another axis")
        tracker.join(operation, channels.ids, map(operation.argument, arguments), 0)
    return channels


def _cut_in_blocks(operation: Operation, tracker: Tracker, weight: Ref, cut: Channels) -> None:
    if weight.name not in tracker.trace.state:
        raise Unsupported("has groups and a computed weight")
    earlier = tracker.cuts[weight.name].setdefault(cut.axis, cut)
    if earlier.blocks != cut.blocks:
        raise Unsupported("shares its weight with a layer that has other groups")
    tracker.tie(earlier.ids, cut.ids)
    tracker.prunable_axes[operation.output].add((weight.name, cut.axis))
