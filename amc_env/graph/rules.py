"""How channels pass through each family of operators. An operator that is not in `RULES` locks its inputs."""

import math
from collections.abc import Callable

import numpy as np

from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import Channels, Tracker, Unsupported

Rule = Callable[[Operation, Tracker], Channels | None]
NORM_STATE = ("weight", "bias", "running_mean", "running_var")


def layer_name(operation: Operation) -> str:
    return str(operation.argument("weight").name).removesuffix(".weight")


def convolution(operation: Operation, tracker: Tracker) -> Channels | None:
    _require_own(operation, tracker, "weight", "bias")
    weight, groups = operation.argument("weight"), operation.argument("groups")
    outputs, inputs_per_group, *kernel = tracker.shape(weight)
    axis = len(tracker.shape(operation)) - len(kernel) - 1
    if groups == 1:
        return _dense(operation, tracker, axis)
    if groups != outputs or inputs_per_group != 1:
        raise Unsupported(f"has {groups} groups and is not depthwise")
    return _per_channel(operation, tracker, axis, "weight", "bias")


def linear(operation: Operation, tracker: Tracker) -> Channels | None:
    _require_own(operation, tracker, "weight", "bias")
    if len(tracker.shape(operation.argument("weight"))) != 2:
        raise Unsupported("has a weight that is not a matrix")
    return _dense(operation, tracker, len(tracker.shape(operation)) - 1)


def batch_norm(operation: Operation, tracker: Tracker) -> Channels | None:
    _require_own(operation, tracker, *NORM_STATE)
    if all(operation.argument(name) is None for name in NORM_STATE):
        raise Unsupported("has no weights or statistics to narrow")
    return _per_channel(operation, tracker, 1, *NORM_STATE)


def elementwise(operation: Operation, tracker: Tracker) -> Channels | None:
    """Activations, sums and products. Operands that meet on the channel axis are tied."""
    rank = len(tracker.shape(operation))
    tracked = [
        Channels(channels.axis + rank - len(tracker.shape(Ref(name))), channels.ids)
        for name in operation.inputs
        if (channels := tracker.values.get(name)) and len(channels.ids) > 1
    ]
    if not tracked:
        return None
    result = tracked[0]
    if any(channels.axis != result.axis for channels in tracked):
        raise Unsupported("combines channels that lie along different axes")
    for channels in tracked[1:]:
        tracker.tie(result.ids, channels.ids)
    for name in operation.inputs:
        shape, from_end = tracker.shape(Ref(name)), rank - result.axis
        channels_here = tracker.values.get(name)
        if len(shape) >= from_end and shape[-from_end] > 1 and not (channels_here and len(channels_here.ids) > 1):
            origin = tracker.origins.get(name, f"the tensor {name.lstrip('%')}")
            tracker.lock(operation.inputs, f"{operation} combines it with {origin}, whose width is fixed")
    return result


def first_of_several(operation: Operation, tracker: Tracker) -> Channels | None:
    """Items of a pooling's (values, indices), which are laid out alike."""
    return tracker.of(operation.args[0])


def pooling(operation: Operation, tracker: Tracker) -> Channels | None:
    spatial = next(count for count in (1, 2, 3) if f"{count}d" in operation.kind)
    rank = len(tracker.shape(operation))
    return _beside(operation, tracker, range(rank - spatial, rank))


def padding(operation: Operation, tracker: Tracker) -> Channels | None:
    rank = len(tracker.shape(operation))
    amounts = operation.argument("pad")
    return _beside(operation, tracker, [rank - 1 - i // 2 for i, amount in enumerate(amounts) if amount != 0])


def slicing(operation: Operation, tracker: Tracker) -> Channels | None:
    end = operation.argument("end")
    # A full slice, as in `x[:, :, ::2]`, is traced with the largest integer for its end.
    whole = not operation.argument("start") and end in (None, 2**63 - 1) and operation.argument("step") == 1
    return _beside(operation, tracker, [] if whole else [operation.argument("dim")])


def reduction(operation: Operation, tracker: Tracker) -> Channels | None:
    rank = len(tracker.shape(operation.args[0]))
    axes = operation.argument("dim") or range(rank)
    channels = _beside(operation, tracker, axes)
    if channels is None or operation.argument("keepdim"):
        return channels
    return Channels(channels.axis - sum(axis % rank < channels.axis for axis in axes), channels.ids)


def reshaping(operation: Operation, tracker: Tracker) -> Channels | None:
    """Any reshape that leaves the channel axis whole, or merges the axes after it into it."""
    channels = tracker.of(operation.args[0])
    if channels is None:
        return None
    before, after = tracker.shape(operation.args[0]), tracker.shape(operation)
    leading, count = math.prod(before[: channels.axis]), len(channels.ids)
    for axis, size in enumerate(after):
        if math.prod(after[:axis]) == leading and size % count == 0:
            return Channels(axis, np.repeat(channels.ids, size // count))
    raise Unsupported("splits the channels, or merges them into an earlier axis")


def size_query(operation: Operation, tracker: Tracker) -> Channels | None:
    """Only the batch size is read when the network runs: every other size was traced as a number."""
    return None


ELEMENTWISE = """
    relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid sigmoid tanh softplus
    softsign log_sigmoid threshold hardshrink softshrink clamp clamp_min clamp_max clip abs neg exp erf sqrt pow
    add sub rsub mul div dropout feature_dropout alpha_dropout clone contiguous detach alias to _to_copy
""".split()  # noqa: SIM905
POOLING = [
    f"{prefix}{kind}_pool{rank}d" for prefix in ("", "adaptive_") for kind in ("max", "avg") for rank in (1, 2, 3)
]
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "squeeze", "unsqueeze")

RULES: dict[str, Rule] = {
    **dict.fromkeys(CONVOLUTIONS, convolution),
    "linear": linear,
    "batch_norm": batch_norm,
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(POOLING, pooling),
    "getitem": first_of_several,
    "pad": padding,
    "slice": slicing,
    **dict.fromkeys(("mean", "sum", "amax"), reduction),
    **dict.fromkeys(RESHAPES, reshaping),
    "sym_size": size_query,
}


def follow_channels(trace: Trace) -> Tracker:
    """Apply every operation's rule, in the order of execution."""
    tracker = Tracker(trace)
    for operation in trace.operations:
        origin = f"the result of {operation}"
        try:
            if operation.kind not in RULES:
                raise Unsupported("has no pruning rule")
            channels = RULES[operation.kind](operation, tracker)
            origin = next((tracker.origins[n] for n in operation.inputs if n in tracker.origins), origin)
        except Unsupported as reason:
            tracker.lock(operation.inputs, f"{operation} {reason}")
            channels = None
        if channels is None:
            tracker.origins[operation.output] = origin
        else:
            tracker.values[operation.output] = channels
    tracker.lock(trace.outputs, "it is an output of the network")
    return tracker


def _require_own(operation: Operation, tracker: Tracker, *arguments: str) -> None:
    if not tracker.trace.owns(operation, *arguments):
        raise Unsupported("has weights that are shared or computed")


def _dense(operation: Operation, tracker: Tracker, axis: int) -> Channels:
    """A layer whose every output reads every input: it ends one group and starts another."""
    weight, incoming = operation.argument("weight"), tracker.of(operation.args[0])
    if incoming and incoming.axis == axis:
        tracker.cut(weight, 1, incoming.ids)
    else:
        tracker.lock(operation.inputs, f"{operation} works along another axis")
    ids = tracker.create(layer_name(operation), tracker.shape(weight)[0])
    tracker.cut(weight, 0, ids)
    tracker.cut(operation.argument("bias"), 0, ids)
    return Channels(axis, ids)


def _per_channel(operation: Operation, tracker: Tracker, axis: int, *arguments: str) -> Channels | None:
    channels = tracker.of(operation.args[0])
    if channels is None:
        return None
    if channels.axis != axis:
        raise Unsupported("works along another axis")
    for name in arguments:
        tracker.cut(operation.argument(name), 0, channels.ids)
    return channels


def _beside(operation: Operation, tracker: Tracker, axes: range | list[int]) -> Channels | None:
    """The input's channels, unchanged, provided that the operation works on other axes."""
    channels, rank = tracker.of(operation.args[0]), len(tracker.shape(operation.args[0]))
    if channels and channels.axis in [axis % rank for axis in axes]:
        raise Unsupported("works across the channels")
    return channels
