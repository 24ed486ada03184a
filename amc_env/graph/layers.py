"""Fuses each convolution or Linear with the BatchNorm and residual sum that follow it into one `Layer`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.operators import CONVOLUTIONS, LINEARS, NORM_STATE, RESHAPES, TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.weight_rules import layer_name
from amc_env.graph.weight_sources import Source, find_source


@dataclass(frozen=True)
class Window:
    """A convolution's geometry. `padding` is (before, after) for each spatial axis.

    A transposed convolution is described as its equivalent plain convolution, whose input first gets `stride` - 1 zeros
    between neighbouring elements, and is then padded.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    transposed: bool = False

    def pad_argument(self) -> list[int]:
        """The padding in the format of `torch.nn.functional.pad`."""
        return [amount for pair in reversed(self.padding) for amount in pair]


@dataclass(frozen=True)
class Norm:
    """The `state_dict` names of a BatchNorm's tensors, and its `eps`."""

    weight: str | None
    bias: str | None
    running_mean: str
    running_var: str
    eps: float


@dataclass(frozen=True)
class Layer:
    """output = norm(weight * input + bias) + shortcut. The operands are given by their names in the trace.

    `operation` is the convolution or Linear operation itself. A Linear has no `window`. `positions` is the number of
    outputs for one channel and one sample, such as height x width. `before_batch` is the product of the lengths of the
    axes before the batch axis: the number of time steps in a time-first layer, and otherwise 1.

    `weight` and `bias` name stored tensors. `computed` lists those of them that `forward` scales or shifts before it
    uses them. A layer that `is_shared` has the same weight and bias as other layers, and no norm or shortcut.
    """

    name: str
    operation: Operation
    input: str
    output: str
    weight: str
    bias: str | None
    window: Window | None
    groups: int
    positions: int
    norm: Norm | None = None
    shortcut: str | None = None
    computed: tuple[Source, ...] = ()
    is_shared: bool = False
    before_batch: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether the layer uses its stored tensors as they are, and no other layer does."""
        return not self.computed and not self.is_shared

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.input,) if self.shortcut is None else (self.input, self.shortcut)

    @property
    def has_offset(self) -> bool:
        """Whether the layer has a bias or a BatchNorm, in which a fitted constant can be stored."""
        return self.bias is not None or self.norm is not None


Step = Layer | Operation


def fuse_layers(trace: Trace, accepts: Callable[[Layer], bool], with_sums: bool = True) -> tuple[Step, ...]:
    """The trace's operations, with each layer that `accepts` allows as one step at the position of its last operation.

    Without `with_sums`, residual sums stay separate operations.
    """
    layers = {}
    absorbed: set[str] = set()
    # A sum of two layers is fused with the larger, which has more weights with which to correct the other's error.
    for layer in sorted(filter(accepts, _bare_layers(trace)), key=lambda each: -math.prod(trace.shapes[each.weight])):
        absorbed.update(operation.output for source in layer.computed for operation in source.operations)
        follower = None if layer.is_shared else trace.sole_consumer(layer.output)
        if follower and (norm := _norm(follower, layer, trace)):
            absorbed.add(layer.output)
            layer = replace(layer, norm=norm, output=follower.output)
            follower = trace.sole_consumer(layer.output)
        if with_sums and follower and follower.output not in layers and (shortcut := _shortcut(follower, layer, trace)):
            absorbed.add(layer.output)
            layer = replace(layer, shortcut=shortcut, output=follower.output)
        layers[layer.output] = layer
    return tuple(layers.get(op.output, op) for op in trace.operations if op.output not in absorbed)


def up_to_last_layer(steps: Sequence[Step]) -> Sequence[Step]:
    return steps[: max((index + 1 for index, step in enumerate(steps) if isinstance(step, Layer)), default=0)]


def _bare_layers(trace: Trace) -> list[Layer]:
    """Every convolution and Linear that can be refitted. A name that was used already gets "#2", "#3" and so on."""
    layers, uses = [], Counter[str]()
    for operation in trace.operations:
        if _is_fitted_by_sample(operation, trace) and (layer := _bare_layer(operation, trace)):
            uses[layer.name] += 1
            layers.append(replace(layer, name=f"{layer.name}#{uses[layer.name]}") if uses[layer.name] > 1 else layer)
    return layers


def _is_fitted_by_sample(operation: Operation, trace: Trace) -> bool:
    """Whether the operation is a convolution or Linear with a batch axis."""
    if operation.kind not in (*CONVOLUTIONS, *LINEARS):
        return False
    rank, weight_rank = len(trace.shapes[operation.output]), len(trace.shapes[operation.argument("weight").name])
    batched = weight_rank == 2 and rank >= 2 if operation.kind in LINEARS else rank == weight_rank
    # There is nothing to fit per sample if the input is a positional table, a batch mean, or rows selected by value.
    has_samples = operation.output in trace.batched if trace.batched else operation.output not in trace.static
    return batched and has_samples and 0 not in trace.shapes[operation.output]


def _bare_layer(operation: Operation, trace: Trace) -> Layer | None:
    """None if a refitted weight or bias could not be stored, or would also change an operation of another kind."""

    def signature(use: Operation) -> tuple[object, ...]:
        return use.kind, *map(use.argument, ("weight", "bias", "groups"))

    values = [ref.name for ref in map(operation.argument, ("weight", "bias")) if ref]
    sources = [source for value in values if (source := find_source(value, trace))]
    uses = [use for value in values for use in trace.consumers[value] if use.kind != "recurrence"]
    if len(sources) < len(values) or any(value in trace.outputs for value in values):
        return None
    if not all(_is_fitted_by_sample(use, trace) and signature(use) == signature(operation) for use in uses):
        return None
    kernel = list(trace.shapes[values[0]][2:])
    outputs = trace.shapes[operation.output][1 if kernel else -1]
    return Layer(
        layer_name(operation, trace),
        operation,
        operation.args[0].name,
        operation.output,
        sources[0].stored,
        sources[1].stored if sources[1:] else None,
        _window(operation, kernel) if kernel else None,
        operation.argument("groups", 1),
        math.prod(trace.shapes[operation.output]) // (TRACED_BATCH * outputs),
        computed=tuple(source for source in sources if source.operations),
        is_shared=len(uses) > len(values),
        before_batch=1 if kernel else _before_batch(operation.args[0].name, trace),
    )


def _before_batch(value: str, trace: Trace) -> int:
    """If the batch axis has been merged with another, their order is read from the tensor before the reshape."""
    producer, shape = trace.producers.get(value), trace.shapes[value]
    if len(shape) == 2 and shape[0] > TRACED_BATCH and producer and producer.kind in RESHAPES:
        value = producer.inputs[0]
    return math.prod(trace.shapes[value][: trace.batched.get(value, 0)])


def _window(operation: Operation, kernel: list[int]) -> Window:
    def per_axis(name: str) -> tuple[int, ...]:
        values = tuple(operation.argument(name))
        return values * (len(kernel) // len(values))

    dilation, named = per_axis("dilation"), operation.argument("padding")
    if operation.kind in TRANSPOSED_CONVOLUTIONS:
        before = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, per_axis("padding"), strict=True)]
        padding = tuple((b, b + extra) for b, extra in zip(before, per_axis("output_padding"), strict=True))
        return Window(tuple(kernel), per_axis("stride"), padding, dilation, transposed=True)
    if isinstance(named, str):
        totals = [step * (size - 1) * (named == "same") for step, size in zip(dilation, kernel, strict=True)]
    else:
        totals = [2 * amount for amount in per_axis("padding")]
    return Window(tuple(kernel), per_axis("stride"), tuple((t // 2, t - t // 2) for t in totals), dilation)


def _norm(operation: Operation, layer: Layer, trace: Trace) -> Norm | None:
    """The BatchNorm that `operation` applies, if it can be folded into `layer`."""
    if operation.kind != "batch_norm" or operation.argument("training") or not trace.owns(operation, *NORM_STATE):
        return None
    if layer.window is None and len(trace.shapes[layer.output]) != 2:
        return None
    weight, bias, mean, variance = (operation.argument(name) for name in NORM_STATE)
    return Norm(weight and weight.name, bias and bias.name, mean.name, variance.name, operation.argument("eps"))


def _shortcut(operation: Operation, layer: Layer, trace: Trace) -> str | None:
    """The name of the other summand, if `operation` is a plain residual sum with the output of `layer`."""
    if operation.kind != "add" or not all(isinstance(value, Ref) for value in operation.args[:2]):
        return None
    other = next(name for name in operation.inputs if name != layer.output)
    same_shape = trace.shapes.get(other) == trace.shapes[layer.output] and other not in trace.static
    return other if same_shape and operation.argument("alpha") == 1 else None
