"""What every narrower version of one network shares: its steps, and when each value can be forgotten."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.layers import Layer, Step, fuse_layers
from amc_env.graph.trace import Trace
from amc_env.graph.tracker import Sides
from amc_env.plan import Plan, Selection
from amc_env.surgery.folding import Affine, fold

aten = torch.ops.aten
IN_PLACE = {aten.relu.default: aten.relu_.default, aten.hardtanh.default: aten.hardtanh_.default}
# Samples go through in chunks whose largest activation stays in the processor's cache, but in enough of them
# that the weights are not fetched for each.
CHUNK_BYTES = 4 * 2**20
LEAST_CHUNK = 8


class Program:
    def __init__(self, trace: Trace, groups: tuple[Group, ...], channels: ChannelMap) -> None:
        self.trace, self.groups, self.channels = trace, groups, channels
        steps = fuse_layers(trace)
        self.layers = tuple(step for step in steps if isinstance(step, Layer))
        fresh = {layer.output for layer in self.layers if trace.sole_reader(layer.output)}
        self.steps = tuple(_adapt(step, fresh, trace) for step in steps)
        last_reader = {name: step.output for step in steps for name in (*step.inputs, step.output)}
        self.released: dict[str, list[str]] = {step.output: [] for step in steps}
        for name, reader in last_reader.items():
            if name not in trace.outputs:
                self.released[reader].append(name)
        self.chunk = max(LEAST_CHUNK, CHUNK_BYTES // max([1, *map(self._sample_bytes, trace.batched)]))

    @cached_property
    def folded(self) -> dict[str, Affine]:
        return {layer.name: fold(layer, self.trace.state, layer.groups) for layer in self.layers}

    def sides(self, layer: Layer) -> Sides:
        return self.channels.sides[layer.origin.output]

    def select(self, plan: Plan) -> Selection:
        return Selection.of(plan, self.groups, self.channels)

    def peak_sample_bytes(self) -> int:
        """The most memory that one sample's activations take between two steps."""
        alive = peak = sum(map(self._sample_bytes, self.trace.inputs))
        for step in self.steps:
            alive += self._sample_bytes(step.output) - sum(map(self._sample_bytes, self.released[step.output]))
            peak = max(peak, alive)
        return peak

    def _sample_bytes(self, name: str) -> int:
        return 4 * math.prod(self.trace.shapes[name]) // TRACED_BATCH if name in self.trace.batched else 0


def _adapt(step: Step, fresh: set[str], trace: Trace) -> Step:
    if isinstance(step, Layer):
        return step
    if step.target in IN_PLACE and step.inputs[0] in fresh:
        return replace(step, target=IN_PLACE[step.target])
    if step.target in (aten.view.default, aten._unsafe_view.default):  # a view would refuse channels-last
        return replace(step, target=aten.reshape.default)
    if step.target is aten.squeeze.default:  # it would also take the axis of one sample, or of one channel
        ones = [axis for axis, size in enumerate(trace.shapes[step.inputs[0]]) if size == 1]
        return replace(step, target=aten.squeeze.dims, args=(step.args[0], ones))
    if step.target is aten.view_as.default:
        return replace(step, target=aten.reshape_as.default)
    return step
