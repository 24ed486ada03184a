"""The fast form of a network, for scoring and refitting: its steps, with narrower weights and folded norms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.layers import Layer, Step, fuse_layers
from amc_env.graph.rules import CONVOLUTIONS
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.plan import Plan, Selection
from amc_env.surgery.folding import Affine, fold

aten = torch.ops.aten
Values = dict[str, Any]
CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
IN_PLACE = {aten.relu.default: aten.relu_.default, aten.hardtanh.default: aten.hardtanh_.default}
SIZED_RESHAPES = ("view", "reshape", "_unsafe_view")
# Samples go through in chunks whose largest activation stays in the processor's cache.
CHUNK_BYTES = 4 * 2**20


class Program:
    """What every narrower version of one network shares."""

    def __init__(self, trace: Trace, groups: tuple[Group, ...], channels: ChannelMap) -> None:
        self.trace, self.groups, self.channels = trace, groups, channels
        steps = fuse_layers(trace)
        self.layers = tuple(step for step in steps if isinstance(step, Layer))
        fresh = {layer.output for layer in self.layers if trace.sole_reader(layer.output)}
        self.steps = tuple(_speed_up(step, fresh) for step in steps)
        last_reader = {name: step.output for step in steps for name in (*step.inputs, step.output)}
        self.released: dict[str, list[str]] = {step.output: [] for step in steps}
        for name, reader in last_reader.items():
            if name not in trace.outputs:
                self.released[reader].append(name)
        self.chunk = max(1, CHUNK_BYTES // max(map(self._sample_bytes, trace.batched), default=1))

    @cached_property
    def folded(self) -> dict[str, Affine]:
        return {layer.name: fold(layer, self.trace.state) for layer in self.layers}

    def select(self, plan: Plan) -> Selection:
        return Selection(plan, self.groups, self.channels)

    def peak_sample_bytes(self) -> int:
        """The most memory that one sample's activations take between two steps."""
        alive = peak = sum(map(self._sample_bytes, self.trace.inputs))
        for step in self.steps:
            alive += self._sample_bytes(step.output)
            peak = max(peak, alive)
            alive -= sum(map(self._sample_bytes, self.released[step.output]))
        return peak

    def _sample_bytes(self, name: str) -> int:
        if name not in self.trace.batched:
            return 0
        return 4 * math.prod(self.trace.shapes[name]) // TRACED_BATCH


class FoldedNetwork:
    """One plan's network. `weights` starts as slices of the original's, and recovery replaces them."""

    def __init__(self, program: Program, plan: Plan | None = None) -> None:
        self.program = program
        self.selection = selection = program.select(plan or Plan({}))
        self.weights: dict[str, Affine] = {}
        for layer in program.layers:
            whole = program.folded[layer.name]
            self.assign(layer, Affine(*(selection.narrow(layer.weight, t) for t in (whole.weight, whole.bias))))
        trace = program.trace
        self._stored: Values = dict(trace.constants)
        for step in program.steps:
            for name in step.inputs:
                if name in trace.state:
                    self._stored[name] = selection.narrow(name, trace.state[name])

    def assign(self, layer: Layer, affine: Affine) -> None:
        self.weights[layer.name] = Affine(_channels_last(affine.weight), affine.bias)

    def start(self, *arguments: Any) -> Values:
        return dict(zip(self.program.trace.inputs, map(_channels_last, tree_leaves(arguments)), strict=True))

    def chunks(self, x: Tensor) -> list[Values]:
        return [self.start(chunk) for chunk in x.split(self.program.chunk)]

    def groups(self, layer: Layer, values: Values) -> int:
        """The convolution's groups, which fall with a depthwise layer's width."""
        return values[layer.input].shape[1] // self.weights[layer.name].weight.shape[1] if layer.window else 1

    def changed_layers(self) -> set[str]:
        """The layers that lose inputs, or come after something that does."""
        changed: set[str] = set()
        for step in self.program.steps:
            tensors = (step.weight,) if isinstance(step, Layer) else step.inputs
            loses_inputs = any(self.selection.positions(name, 1) is not None for name in tensors)
            if loses_inputs or not changed.isdisjoint(step.inputs):
                changed.add(step.output)
        return {layer.name for layer in self.program.layers if layer.output in changed}

    def branch(self, layer: Layer, values: Values) -> Tensor:
        """The layer's output before the residual sum."""
        x, affine, window = values[layer.input], self.weights[layer.name], layer.window
        if window is None:
            return F.linear(x, affine.weight, affine.bias)
        padding = [before for before, _ in window.padding]
        if any(before != after for before, after in window.padding):
            x, padding = F.pad(x, window.pad_argument()), [0] * len(padding)
        groups = self.groups(layer, values)
        return CONVOLVE[len(padding)](x, affine.weight, affine.bias, window.stride, padding, window.dilation, groups)

    def advance(self, step: Step, values: Values, branch: Tensor | None = None) -> Any:
        """Run one step, or finish a layer from its `branch`, and forget what no later step reads."""
        if isinstance(step, Layer):
            result = self.branch(step, values) if branch is None else branch
            if step.shortcut:
                result += values[step.shortcut]
        else:
            result = self._call(step, values)
        values[step.output] = result
        for name in self.program.released[step.output]:
            values.pop(name, None)
        return result

    @torch.no_grad()
    def outputs(self, *arguments: Any) -> list[Any]:
        values = self.start(*arguments)
        for step in self.program.steps:
            self.advance(step, values)
        return [self._look_up(name, values) for name in self.program.trace.outputs]

    def __call__(self, x: Tensor) -> Tensor:
        """The first output, for a batch of any size."""
        return torch.cat([self.outputs(chunk)[0] for chunk in x.split(self.program.chunk)])

    def sweep(self, chunks: list[Values]) -> Iterator[Layer]:
        """Move all chunks through the network together. The caller runs each layer yielded, by `advance`."""
        for step in self.program.steps:
            if isinstance(step, Layer):
                yield step
            else:
                for values in chunks:
                    self.advance(step, values)

    def _call(self, operation: Operation, values: Values) -> Any:
        def resolve(argument: Any) -> Any:
            return self._look_up(argument.name, values) if isinstance(argument, Ref) else argument

        args, kwargs = map_aggregate((operation.args, operation.kwargs), resolve)
        channels = self.program.channels.values.get(operation.output)
        if channels and operation.kind in SIZED_RESHAPES:
            sizes = list(args[1])
            sizes[channels.axis] = self.selection.size(operation.output)
            args = (args[0], sizes)
        elif channels and operation.kind in CONVOLUTIONS and operation.argument("groups") > 1:
            args = (*args[:-1], self.selection.size(operation.output))
        return operation.target(*args, **kwargs)

    def _look_up(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else self._stored[name]


def _speed_up(step: Step, fresh: set[str]) -> Step:
    if isinstance(step, Layer):
        return step
    if step.target in IN_PLACE and step.inputs[0] in fresh:
        return replace(step, target=IN_PLACE[step.target])
    if step.target in (aten.view.default, aten._unsafe_view.default):  # a view would refuse channels-last
        return replace(step, target=aten.reshape.default)
    return step


def _channels_last(value: Any) -> Any:
    # `to`, unlike `contiguous`, also restrides a tensor with one channel.
    return value.to(memory_format=torch.channels_last) if torch.is_tensor(value) and value.ndim == 4 else value
