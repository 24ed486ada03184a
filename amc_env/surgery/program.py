"""`Program`: the trace prepared for execution, which all pruned versions of one network share."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from amc_env.base.devices import CPU, to_device
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.graph.blocks import Block
from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.layers import Layer, Step, fuse_layers, up_to_last_layer
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.graph.tracker import LayerChannels
from amc_env.surgery.computed import computed_weights, gains_and_shifts
from amc_env.surgery.folding import Affine, fold
from amc_env.surgery.plan import Plan, Selection

aten = torch.ops.aten
IN_PLACE = {aten.relu.default: aten.relu_.default, aten.hardtanh.default: aten.hardtanh_.default}
# Samples are run in chunks, small enough that the largest activation fits in the CPU's cache. A chunk has at least
# MIN_CHUNK samples, to spread the cost of loading the weights.
CHUNK_BYTES = 4 * 2**20
MIN_CHUNK = 8
DEVICE_CHUNK_BYTES = 64 * 2**20
# A chunk has fewer samples if one activation would exceed this, as a language model's scores can.
MAX_CHUNK_BYTES = 2**28
# A last layer with this many outputs at each position scores a vocabulary. The refit could not hold its outputs.
MIN_VOCABULARY = 4096


class Program:
    """A trace with its groups, and with its layers fused.

    `steps` are the layers and the remaining operations, in the order of execution. `released` is `releases(steps)`.
    `chunk` is the number of samples to run at a time. With `skips_padding`, a Linear gives zeros at padded positions.
    """

    def __init__(
        self, trace: Trace, groups: tuple[Group, ...], channels: ChannelMap, device: torch.device = CPU
    ) -> None:
        self.trace, self.groups, self.channels, self.device = trace, groups, channels, device
        self.has_attention = any(group.has_heads for group in groups)
        self._whole, self.skips_padding = self.select(Plan()), False
        steps = fuse_layers(trace, self._can_store)
        self.layers = tuple(step for step in steps if isinstance(step, Layer))
        self.layer_named = {layer.name: layer for layer in self.layers}
        overwritable = {layer.output for layer in self.layers if trace.sole_consumer(layer.output)}
        self.steps = tuple(_adapt(step, overwritable, trace) for step in steps)
        self.released = self.releases(self.steps)
        chunk_bytes = CHUNK_BYTES if device == CPU else DEVICE_CHUNK_BYTES
        largest = max([1, *map(self._sample_bytes, trace.batched)])
        self.chunk = max(MIN_CHUNK, chunk_bytes // largest)
        if trace.version > FIRST_ANALYSIS:
            self.chunk = min(self.chunk, max(MAX_CHUNK_BYTES // largest, 2))
        self._folded: dict[str, Affine] = {}

    def on(self, device: torch.device) -> "Program":
        """The program with its tensors on `device`, and with its operations creating any new ones there."""
        if device == self.device:
            return self

        def redirect(arguments: Any) -> Any:
            return map_aggregate(arguments, lambda value: device if isinstance(value, torch.device) else value)

        trace = self.trace
        operations = tuple(replace(op, args=redirect(op.args), kwargs=redirect(op.kwargs)) for op in trace.operations)
        state, constants = to_device((trace.state, trace.constants), device)
        trace = replace(trace, operations=operations, state=state, constants=constants)
        return Program(trace, self.groups, self.channels, device)

    def with_attributes(self, attributes: Mapping[tuple[str, str], np.ndarray]) -> "Program":
        program = copy.copy(self)
        program.channels = replace(self.channels, attributes=dict(attributes))
        return program

    def folded(self, name: str) -> Affine:
        """The unpruned weight and bias of the layer `name`, with its BatchNorm folded in. The result is cached."""
        if name not in self._folded:
            layer, state = self.layer_named[name], self.trace.state
            state = state | computed_weights(layer, self.trace, state, self._whole)
            self._folded[name] = fold(layer, state, layer.groups)
        return self._folded[name]

    def steps_without(self, dropped: Sequence[Block]) -> tuple[Step, ...]:
        removed, new = {value for block in dropped for value in block.values}, self.replacements(dropped)
        return tuple(new.get(s.output, s) for s in self.steps if s.output in new or s.output not in removed)

    def replacements(self, dropped: Sequence[Block]) -> dict[str, Operation]:
        """The step that gives each `dropped` block's output: a clone of its input, or zeros for a sublayer.

        A clone is needed because the next step may overwrite it.
        """
        fused = {layer.operation.output: layer for layer in self.layers if layer.shortcut}
        steps = {}
        for block in dropped:
            output, source, target = block.output, block.input, aten.clone.default
            if block.is_sublayer and (layer := fused.get(output)):
                output, source = layer.output, str(layer.shortcut)
            elif block.is_sublayer:
                target = aten.zeros_like.default
            steps[output] = Operation(output, target, (Ref(source),), {}, (source,), "", "")
        return steps

    def releases(self, steps: Sequence[Step]) -> dict[str, list[str]]:
        """For each step, by its output's name, the values that can be freed once it has run."""
        last_consumer = {name: step.output for step in steps for name in (*step.inputs, step.output)}
        released: dict[str, list[str]] = {step.output: [] for step in steps}
        for name, consumer in last_consumer.items():
            if name not in self.trace.outputs:
                released[consumer].append(name)
        return released

    def layer_channels(self, layer: Layer) -> LayerChannels:
        return self.channels.layer_channels[layer.operation.output]

    def consumers(self, group: Group) -> list[Layer]:
        """The layers that mix the group's channels into new ones. A depthwise layer only passes them on."""
        found = []
        for layer in self.layers:
            inputs = self.layer_channels(layer).inputs
            if layer.groups < len(inputs) and self.channels.occurs_in(group, inputs):
                found.append(layer)
        return found

    def select(self, plan: Plan) -> Selection:
        return Selection.of(plan, self.groups, self.channels)

    def peak_sample_bytes(self) -> int:
        """The most memory that one sample's activations take between two steps of a refit."""
        alive = peak = sum(map(self._sample_bytes, self.trace.inputs))
        for step in self.steps if self.trace.version == FIRST_ANALYSIS else up_to_last_layer(self.steps):
            alive += self._sample_bytes(step.output) - sum(map(self._sample_bytes, self.released[step.output]))
            peak = max(peak, alive)
        return peak

    def total_sample_bytes(self) -> int:
        """The memory of all of one sample's activations."""
        return max(sum(self._sample_bytes(step.output) for step in self.steps), 1)

    def _can_store(self, layer: Layer) -> bool:
        """False if `forward` multiplies any weight by zero, as a mask does. A refit could not change that weight."""
        if layer.weight in self.trace.frozen and not self._has_free_channels(layer):
            return False  # it is a fixed operator, such as the sum that turns a detector's bins into distances
        if self.trace.version > FIRST_ANALYSIS and self._scores_vocabulary(layer):
            return False
        found = gains_and_shifts(layer, self.trace, self.trace.state, self._whole).values()
        return all(gain.dtype == torch.float32 and bool(gain.all()) for gain, _ in found)

    def _scores_vocabulary(self, layer: Layer) -> bool:
        outputs = self.layer_channels(layer).outputs
        if layer.window or layer.positions == 1 or len(outputs) < MIN_VOCABULARY:
            return False
        return not any(outputs[0] in other.inputs for other in self.channels.layer_channels.values())

    def _has_free_channels(self, layer: Layer) -> bool:
        ids = np.concatenate([self.layer_channels(layer).inputs, self.layer_channels(layer).outputs])
        return any(self.channels.occurs_in(group, ids) for group in self.groups if group.lock is None)

    def _sample_bytes(self, name: str) -> int:
        return 4 * math.prod(self.trace.shapes[name]) // TRACED_BATCH if name in self.trace.batched else 0


def _adapt(step: Step, overwritable: set[str], trace: Trace) -> Step:
    """The step in the form that `FoldedNetwork` runs. `overwritable` names the layer outputs that are read once."""
    if isinstance(step, Layer):
        return step
    if step.target in IN_PLACE and step.inputs[0] in overwritable:
        return replace(step, target=IN_PLACE[step.target])
    if step.target in (aten.view.default, aten._unsafe_view.default):  # `view` fails on channels-last tensors
        return replace(step, target=aten.reshape.default)
    if step.target is aten.squeeze.default:  # name the axes, or a batch or width of 1 would be squeezed too
        ones = [axis for axis, size in enumerate(trace.shapes[step.inputs[0]]) if size == 1]
        return replace(step, target=aten.squeeze.dims, args=(step.args[0], ones))
    if step.target is aten.view_as.default:
        return replace(step, target=aten.reshape_as.default)
    if step.target is aten.copy.default:  # it comes from an assignment to a slice, and has no derivative
        return replace(step, target=_assigned, args=step.args[:2])
    return step


def _assigned(destination: Tensor, source: Tensor) -> Tensor:
    return source.to(destination.dtype).expand_as(destination).clone()
