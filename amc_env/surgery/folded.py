"""The fast form of a pruned network, for scoring and refitting: the trace's steps, with BatchNorms folded."""

import copy
from collections import ChainMap, UserDict
from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import CPU, to_device_of
from amc_env.data.batch import Batch
from amc_env.data.padding import valid_on
from amc_env.graph.layers import Layer, Step
from amc_env.sparsity.masks import best_blocks
from amc_env.surgery.computed import computed_weights, run_operation
from amc_env.surgery.folding import Affine, fold, swap_layout
from amc_env.surgery.plan import Plan, Selection
from amc_env.surgery.program import Program

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class FoldedNetwork:
    """The network that `plan` leaves, run from the trace and not from the user's module.

    `weights` has each layer's folded weight and bias. They start as slices of the original's, and a refit replaces
    them. `stored` has the constants, parameters and buffers that the other steps read.

    With `span`, the network has only those of the program's steps. The layers in `weights` start from those.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan | None = None,
        span: slice = slice(None),
        weights: Mapping[str, Affine] | None = None,
    ) -> None:
        self.program, self.plan = program, plan or Plan()
        self.selection = program.select(self.plan)
        steps, inside = program.steps_without(self.selection.dropped), {step.output for step in program.steps[span]}
        self.steps, self.released = tuple(step for step in steps if step.output in inside), program.releases(steps)
        self.layers = [step for step in self.steps if isinstance(step, Layer)]
        state = _NarrowedState(program.trace.state, self.selection)
        read = {name for step in self.steps for name in step.inputs}.union(program.trace.outputs)
        self.stored = program.trace.constants | {name: state[name] for name in read if name in state}
        self.weights: dict[str, Affine] = {}
        for layer in self.layers:
            if weights and layer.name in weights:
                self.assign(layer, weights[layer.name])
            elif layer.name not in self.weights:
                computed = computed_weights(layer, program.trace, state, self.selection)
                self.assign(layer, fold(layer, ChainMap(computed, state), self.groups(layer)))

    def assign(self, layer: Layer, affine: Affine) -> None:
        affine = Affine(_channels_last(affine.weight), affine.bias)
        for use in self.uses(layer):
            self.weights[use.name] = affine
        if layer.weight in self.stored and not layer.computed:  # a `recurrence` reads the layer's tensors too
            self.stored |= {layer.weight: affine.weight} | ({layer.bias: affine.bias} if layer.bias else {})

    def uses(self, layer: Layer) -> list[Layer]:
        """The layers that have the weight of `layer`, in the order of execution. It is among them."""
        return [other for other in self.layers if other.weight == layer.weight] if layer.is_shared else [layer]

    def mask_by_magnitude(self, layer: Layer) -> None:
        """If the plan makes `layer` sparse, keep its largest weights. For layers with no least-squares fit."""
        if sparsity := self.plan.sparsity(layer.name):
            weight, bias = self.weights[layer.name].weight, self.weights[layer.name].bias
            self.assign(layer, Affine(weight * best_blocks(weight, *sparsity), bias))

    def groups(self, layer: Layer) -> int:
        """The convolution's number of groups after pruning. A depthwise layer has one for each input that is kept."""
        if layer.groups == 1:
            return 1
        inputs = self.program.layer_channels(layer).inputs
        return self.selection.size(inputs) if layer.groups == len(inputs) else layer.groups

    def changed_values(self, refitted: Collection[str] = (), earlier: Collection[str] = ()) -> set[str]:
        """The values whose kept channels may differ from the original's. `earlier` has those from before the span.

        They come from a layer that loses inputs or weights or is in `refitted`, or come after such a layer, a dropped
        block, or a statistic over channels of which some are removed.
        """
        channels, changed = self.program.channels, {*earlier, *self.program.replacements(self.selection.dropped)}
        changed |= {layer.output for layer in self.layers if layer.name in refitted or layer.name in self.plan.nonzero}
        for step in self.steps:
            # The step's result changes if it loses any of `mixed_ids`, the input channels that it combines.
            layer_channels = channels.layer_channels.get(
                step.operation.output if isinstance(step, Layer) else step.output
            )
            if layer_channels:
                inputs = layer_channels.inputs
                mixed_ids = inputs if layer_channels.groups < len(inputs) else inputs[:0]  # depthwise combines none
            elif value := channels.values.get(step.inputs[0] if step.inputs else ""):
                mixed_ids = value.ids[channels.mixed[value.ids]]
            else:
                mixed_ids = None
            loses_inputs = mixed_ids is not None and self.selection.size(mixed_ids) < len(mixed_ids)
            if loses_inputs or not changed.isdisjoint(step.inputs):
                changed.add(step.output)
        return changed

    def changed_layers(self, values: Collection[str]) -> set[str]:
        """The names of the layers that give the `changed_values`. A shared weight counts only if all its uses do."""
        return {layer.name for layer in self.layers if all(use.output in values for use in self.uses(layer))}

    def branch(self, layer: Layer, x: Tensor) -> Tensor:
        """The layer's output for the input `x`, before the residual sum."""
        affine, window = self.weights[layer.name], layer.window
        if window is None:
            return F.linear(x, affine.weight, affine.bias)
        groups = self.groups(layer)
        if window.transposed:
            geometry = {
                name: layer.operation.argument(name) for name in ("stride", "padding", "output_padding", "dilation")
            }
            weight = swap_layout(layer, affine.weight, groups)
            return layer.operation.target(x, weight, affine.bias, groups=groups, **geometry)
        padding = [before for before, _ in window.padding]
        if any(before != after for before, after in window.padding):
            x, padding = F.pad(x, window.pad_argument()), [0] * len(padding)
        return CONVOLVE[len(padding)](x, affine.weight, affine.bias, window.stride, padding, window.dilation, groups)

    @torch.no_grad()
    def outputs(self, *args: Any, **kwargs: Any) -> list[Any]:
        """All outputs, flattened. It takes the arguments that the original module takes."""
        forward = ForwardPass(self, Batch(args, kwargs))
        for step in self.steps:
            forward.advance(step)
        return [forward[name] for name in self.program.trace.outputs]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """The first output, computed in chunks so that the batch may have any size."""
        return torch.cat([chunk.feed(self.outputs)[0] for chunk in Batch(args, kwargs).split(self.program.chunk)])


class ForwardPass:
    """Runs one batch through a `FoldedNetwork`, one step at a time. `forward[name]` is a value of the trace."""

    def __init__(self, network: FoldedNetwork, batch: Batch) -> None:
        self._network, program = network, network.program
        leaves = (batch if program.device == CPU else batch.to(program.device)).leaves
        self._values = dict(zip(program.trace.inputs, map(_channels_last, leaves), strict=True))
        masks = batch.valid() if program.skips_padding else []
        valid = (valid_on(masks, mask.shape[1:], may_resample=False) for mask in masks if mask.ndim == 2)
        self._real_rows = {each.shape: each.flatten().nonzero()[:, 0] for each in valid if each is not None}

    def continued(self, network: FoldedNetwork) -> Self:
        """A copy that goes on in `network`, which has the next span of steps."""
        forward = copy.copy(self)
        forward._network, forward._values = network, dict(self._values)
        return forward

    def __getitem__(self, name: str) -> Any:
        return self._values[name] if name in self._values else self._network.stored[name]

    def branch(self, layer: Layer) -> Tensor:
        x = self[layer.input]
        real = None if layer.window or layer.before_batch > 1 else self._real_rows.get(x.shape[:-1])
        if real is None:
            return self._network.branch(layer, x)
        real = to_device_of(real, x)
        rows = self._network.branch(layer, x.flatten(0, 1).index_select(0, real))
        return rows.new_zeros(len(x) * x.shape[1], rows.shape[1]).index_copy_(0, real, rows).unflatten(0, x.shape[:2])

    def advance(self, step: Step) -> Any:
        """Run one step and return its result."""
        if isinstance(step, Layer):
            return self.finish_(step, self.branch(step))
        return self._store(step, run_operation(step, self.__getitem__, self._network.selection))

    def finish_(self, layer: Layer, branch: Tensor) -> Tensor:
        """Advance past a layer whose `branch` is already computed, adding the shortcut to it in place."""
        return self._store(layer, branch.add_(self[layer.shortcut]) if layer.shortcut else branch)

    def _store(self, step: Step, result: Any) -> Any:
        self._values[step.output] = result
        for name in self._network.released[step.output]:
            self._values.pop(name, None)
        return result


class _NarrowedState(UserDict[str, Tensor]):
    """Slices a tensor only when it is read, because a span of steps reads few of them."""

    def __init__(self, state: dict[str, Tensor], selection: Selection) -> None:
        self.data, self._selection = state, selection

    def __getitem__(self, name: str) -> Tensor:
        return self._selection.narrow(name, self.data[name])


def _channels_last(value: Any) -> Any:
    # `to`, unlike `contiguous`, also restrides a tensor with one channel.
    return value.to(memory_format=torch.channels_last) if torch.is_tensor(value) and value.ndim == 4 else value
