"""Builds an `fx.GraphModule` from a list of stages, with BatchNorms folded and sibling layers merged."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from amc_env.graph.layers import Layer
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.scheduling.lanes import Lanes
from amc_env.scheduling.stages import Stage
from amc_env.scheduling.units import Unit
from amc_env.surgery.folding import Affine, fold, swap_layout

aten = torch.ops.aten
CONVOLVE = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
# Slices of a merged layer's output, and channels-last tensors, are not contiguous, so `view` would fail on them.
VIEW_TO_RESHAPE: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
Staged = Iterable[tuple[Sequence[Unit], Stage]]


@dataclass(frozen=True)
class Piece:
    """One layer's part of a merged layer's output: `whole[start:stop]` along `axis`, whose full length is `size`."""

    whole: fx.Node
    axis: int
    start: int
    stop: int
    size: int


@dataclass(frozen=True)
class Target:
    """The traced network, and the device, dtype and memory layout to build its module for.

    The layout is only applied to stored tensors, because a convolution's output follows the layout of its weight.
    """

    trace: Trace
    device: torch.device
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format

    def convert(self, tensor: Tensor) -> Tensor:
        layout = self.layout if tensor.ndim == 4 else torch.contiguous_format
        return tensor.to(
            self.device, self.dtype if tensor.is_floating_point() else None, memory_format=layout, copy=True
        )

    def inputs(self, units: Sequence[Unit]) -> list[str]:
        """The values that `units` read from outside, other than weights and constants."""
        known = {*self.trace.state, *self.trace.constants, *(unit.output for unit in units)}
        return list(dict.fromkeys(name for unit in units for name in unit.step.inputs if name not in known))

    def build(self, staged: Staged, inputs: Sequence[str], outputs: Sequence[str]) -> fx.GraphModule:
        """A module from `inputs` to the tuple of `outputs`."""
        builder = Builder(self, inputs)
        for window, stage in staged:
            builder.add(window, stage)
        builder.graph.output(tuple(map(builder.value, outputs)))
        module = fx.GraphModule(builder.root, builder.graph)
        module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        module.recompile()
        return module.eval()


class Builder:
    """Appends stages to an fx `graph`, whose weights and submodules are kept in `root`."""

    def __init__(self, target: Target, inputs: Sequence[str]) -> None:
        self._target, self._trace = target, target.trace
        self.root, self.graph = nn.Module(), fx.Graph()
        self._nodes = {name: self.graph.placeholder(f"input_{number}") for number, name in enumerate(inputs)}
        self._pieces: dict[str, Piece] = {}

    def add(self, window: Sequence[Unit], stage: Stage) -> None:
        lanes = [[window[index] for index in lane] for lane in stage.lanes]
        if stage.merged:
            self._merge(lanes[0])
        elif len(lanes) > 1:
            self._concurrent(lanes)
        else:
            for unit in lanes[0]:
                self._nodes[unit.output] = self._single(unit)

    def value(self, name: str) -> fx.Node:
        if name not in self._nodes:
            stored = self._trace.state[name] if name in self._trace.state else self._trace.constants[name]
            self._nodes[name] = self._store(stored)
        return self._nodes[name]

    def _store(self, value: Any) -> fx.Node:
        name = f"stored_{len(self.graph.nodes)}"
        if torch.is_tensor(value):
            self.root.register_parameter(name, nn.Parameter(self._target.convert(value), requires_grad=False))
        else:
            setattr(self.root, name, value)
        return self.graph.get_attr(name)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        return self.graph.call_function(function, arguments)

    def _single(self, unit: Unit) -> fx.Node:
        step = unit.step
        if isinstance(step, Layer):
            return self._activate(unit, self._layer(step, fold(step, self._trace.state, step.groups)))
        return self._concatenate(step) if step.target is aten.cat.default else self._operation(step)

    def _operation(self, operation: Operation) -> fx.Node:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, torch.device):
                return self._target.device
            return self.value(argument.name) if isinstance(argument, Ref) else argument

        args, kwargs = map_aggregate((operation.args, operation.kwargs), resolve)
        return self.graph.call_function(
            VIEW_TO_RESHAPE.get(operation.target, operation.target), tuple(args), dict(kwargs)
        )

    def _layer(self, layer: Layer, affine: Affine) -> fx.Node:
        """The layer's own operation, with folded weights."""
        x, window, origin = self.value(layer.input), layer.window, layer.operation
        weight, bias = (
            self._store(swap_layout(layer, affine.weight, layer.groups)),
            self._store(affine.bias),
        )
        if window is None:
            return self._call(F.linear, x, weight, bias)
        rest = {name: value for name, value in origin.kwargs.items() if name != "bias"}
        function = origin.target if window.transposed else CONVOLVE[len(window.kernel)]
        return self.graph.call_function(function, (x, weight, bias, *origin.args[3:]), rest)

    def _activate(self, unit: Unit, output: fx.Node) -> fx.Node:
        """Apply the unit's activation, if any. Nothing else reads `output`, so ReLU can work in place."""
        if unit.activation is None:
            return output
        if unit.activation.target is aten.relu.default:
            return self._call(torch.relu_, output)
        return self.graph.call_function(
            unit.activation.target, (output, *unit.activation.args[1:]), unit.activation.kwargs
        )

    def _merge(self, units: Sequence[Unit]) -> None:
        """Compute sibling layers as one layer, with kernels zero-padded to the largest, and split its output."""
        layers = [unit.step for unit in units if isinstance(unit.step, Layer)]
        folded = [fold(layer, self._trace.state, 1) for layer in layers]
        window, weights = layers[0].window, [affine.weight for affine in folded]
        x, bias = self.value(layers[0].input), self._store(torch.cat([affine.bias for affine in folded]))
        if window is None:
            axis, whole = (
                len(self._trace.shapes[layers[0].output]) - 1,
                self._call(F.linear, x, self._store(torch.cat(weights)), bias),
            )
        else:
            kernel = [max(sizes) for sizes in zip(*(weight.shape[2:] for weight in weights), strict=True)]
            weight = self._store(torch.cat([_padded(weight, kernel) for weight in weights]))
            padding = [p + (k - own) // 2 for (p, _), k, own in zip(window.padding, kernel, window.kernel, strict=True)]
            axis, whole = 1, self._call(CONVOLVE[len(kernel)], x, weight, bias, window.stride, padding, window.dilation)

        kinds = [u.activation and (u.activation.target, u.activation.args[1:], u.activation.kwargs) for u in units]
        is_shared = all(kind == kinds[0] for kind in kinds)
        whole = self._activate(units[0], whole) if is_shared else whole
        sizes, start = [len(weight) for weight in weights], 0
        pieces = self._call(torch.split_with_sizes, whole, sizes, axis)
        for number, (unit, size) in enumerate(zip(units, sizes, strict=True)):
            self._nodes[unit.step.output] = piece = self._call(operator.getitem, pieces, number)
            if unit.activation and not is_shared:
                piece = self._operation(unit.activation)
            else:
                self._pieces[unit.output] = Piece(whole, axis, start, start + size, sum(sizes))
            self._nodes[unit.output] = piece
            start += size

    def _concatenate(self, operation: Operation) -> fx.Node:
        """`torch.cat`, where adjacent pieces of a merged layer's output are taken as one slice to save copying."""
        axis = operation.argument("dim") % len(self._trace.shapes[operation.output])
        runs: list[Piece | fx.Node] = []
        for part in operation.args[0]:
            piece, last = self._pieces.get(part.name), runs[-1] if runs else None
            if piece is None or piece.axis != axis:
                runs.append(self.value(part.name))
            elif isinstance(last, Piece) and last.whole is piece.whole and last.stop == piece.start:
                runs[-1] = Piece(piece.whole, axis, last.start, piece.stop, piece.size)
            else:
                runs.append(piece)
        parts = [self._slice(run) if isinstance(run, Piece) else run for run in runs]
        if isinstance(runs[0], Piece) and parts == [runs[0].whole]:
            return parts[0]
        return self._call(torch.cat, parts, axis)

    def _slice(self, piece: Piece) -> fx.Node:
        length = piece.stop - piece.start
        return (
            piece.whole
            if length == piece.size
            else self._call(torch.narrow, piece.whole, piece.axis, piece.start, length)
        )

    def _concurrent(self, lanes: Sequence[Sequence[Unit]]) -> None:
        target, name = self._target, f"lanes_{len(self.graph.nodes)}"
        modules = [
            target.build([(lane, Stage((tuple(range(len(lane))),)))], target.inputs(lane), [u.output for u in lane])
            for lane in lanes
        ]
        self.root.add_module(name, Lanes(modules))
        results = self.graph.call_module(name, tuple(tuple(map(self.value, target.inputs(lane))) for lane in lanes))
        for number, lane in enumerate(lanes):
            outputs = self._call(operator.getitem, results, number)
            self._nodes |= {unit.output: self._call(operator.getitem, outputs, at) for at, unit in enumerate(lane)}


def _padded(weight: Tensor, kernel: Sequence[int]) -> Tensor:
    margins = [(wanted - size) // 2 for wanted, size in zip(kernel, weight.shape[2:], strict=True)]
    return F.pad(weight, [margin for margin in reversed(margins) for _ in range(2)])
