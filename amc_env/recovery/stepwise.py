"""The proxy refit in stages: after each decision, the layers that no later decision affects are fitted and run.

It ends with exactly the network that the proxy refit of the whole plan gives, at about the same cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from amc_env.analysis.search_space import SearchSpace
from amc_env.graph.layers import Layer, Step, up_to_last_layer
from amc_env.recovery.activation import activation_after
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.patches import rows_at
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program


@dataclass(frozen=True)
class Stages:
    """Where a refit may pause. A *position* is a number of the program's steps that have run.

    `ends` maps each such position to the name of the layer before it. Once decision i is made, the steps up to
    `stops[i]` are decided. `measured[i]` is the first decision after which decision i's own error is measured.
    """

    ends: dict[int, str]
    stops: list[int]
    measured: list[int]

    @classmethod
    def of(cls, program: Program, space: SearchSpace, calibration: Calibration) -> "Stages":
        position = {step.output: index for index, step in enumerate(program.steps)}
        may_pause = np.ones(len(program.steps), dtype=bool)
        weights, first_use = {layer.weight for layer in program.layers}, dict[str, int]()
        for index, step in enumerate(program.steps):  # a shared weight is fitted once, for all its uses
            for weight in weights.intersection([step.weight] if isinstance(step, Layer) else step.inputs):
                may_pause[first_use.setdefault(weight, index) : index] = False
        layers = [layer for layer in program.layers if layer.name in calibration.targets]
        ends = {position[layer.output] + 1: layer.name for layer in layers if may_pause[position[layer.output]]}
        decided = np.maximum.accumulate(_last_decisions(program, space)).searchsorted(
            np.arange(len(space.decisions)), "right"
        )
        pauses = np.array([0, *ends])
        stops = pauses[pauses.searchsorted(decided, "right") - 1]
        affected = ([position[layer.output] for layer in d.affected_layers(program)] for d in space.decisions)
        measured = stops.searchsorted([min(positions, default=len(program.steps)) for positions in affected], "right")
        return cls(ends, stops.tolist(), measured.tolist())


@dataclass(frozen=True)
class _Pause:
    """All that a refit has done before `position`. `targets` has those of the layers that it has run."""

    forward: LayerwisePass
    position: int = 0
    error: float = 0.0
    changed: set[str] = field(default_factory=set)
    targets: dict[str, str] = field(default_factory=dict)
    weights: dict[str, Affine] = field(default_factory=dict)
    moments: dict[str, Moments | None] = field(default_factory=dict)


class StepwiseRefit:
    """One episode's refit. Without a `proxy_refit`, the layers are only cut."""

    def __init__(
        self, program: Program, calibration: Calibration, stages: Stages, proxy_refit: ProxyRefit | None
    ) -> None:
        self._program, self._calibration, self._stages, self._proxy_refit = program, calibration, stages, proxy_refit
        self._pauses = [_Pause(LayerwisePass(FoldedNetwork(program, span=slice(0)), calibration.proxy_samples))]

    def advance(self, plan: Plan, decision: int) -> float:
        """Run the layers that `plan` has decided up to `decision`, and return the relative error after the last."""
        outputs, layers = {step.output for step in self._program.steps_without(plan.dropped)}, self._program.layer_named
        ends = (end for end, name in self._stages.ends.items() if layers[name].output in outputs)
        return self._run(plan, max((end for end in ends if end <= self._stages.stops[decision]), default=0)).error

    def finish(self, plan: Plan) -> Recovered:
        last = self._run(plan, len(up_to_last_layer(self._program.steps)))
        moments = last.moments if self._proxy_refit else dict.fromkeys(plan.nonzero)
        return Recovered(FoldedNetwork(self._program, plan, weights=last.weights), moments)

    def _run(self, plan: Plan, end: int) -> _Pause:
        attempt = partial(self._attempt, plan, end)
        return self._proxy_refit.with_memory_freed(attempt) if self._proxy_refit else attempt()

    @torch.no_grad()
    def _attempt(self, plan: Plan, end: int) -> _Pause:
        targets = self._proxy_refit.targets(plan) if self._proxy_refit else {}
        # When a block is dropped, the layer before it gets a new target, and must be fitted again.
        while any(name in self._pauses[-1].weights for name, _ in targets.items() - self._pauses[-1].targets.items()):
            self._pauses.pop()
        if end <= (last := self._pauses[-1]).position:
            return last
        network = FoldedNetwork(self._program, plan, slice(last.position, end))
        forward, changed = last.forward.continued(network), network.changed_values(targets, last.changed)
        moments = self._proxy_refit.fit_(forward, targets, changed) if self._proxy_refit else _cut_(forward)
        name = self._stages.ends.get(end)
        is_measured = name is not None and any(step.output == self._layer(name).output for step in network.steps)
        error = self._error(forward, self._layer(name), targets.get(name, name)) if name and is_measured else last.error
        weights = last.weights | network.weights
        used = {name: target for name, target in targets.items() if name in weights}
        pause = _Pause(forward, end, error, changed, used, weights, last.moments | moments)
        self._pauses = [self._pauses[0], last, pause]
        return pause

    def _layer(self, name: str) -> Layer:
        return self._program.layer_named[name]

    def _error(self, forward: LayerwisePass, layer: Layer, target_layer: str) -> float:
        """|f(z) - f(t)|^2 / |f(t) - mean f(t)|^2, for the layer's output z, its target t and its activation f."""
        positions, target = self._calibration.targets[target_layer]
        parts = zip(forward.chunks, positions.split(self._program.chunk), strict=True)
        ours = torch.cat([rows_at(layer, chunk[layer.output], here) for chunk, here in parts])
        target = forward.network.selection.take(self._program.layer_channels(layer).outputs, target, 1)
        if activation := activation_after(layer, self._program.trace):
            ours, target = activation(ours), activation(target)
        weights = self._calibration.row_weights(layer, positions, target)
        weights = torch.ones_like(target[:, :1]) if weights is None else weights
        mean = (weights * target).sum(0) / weights.sum()
        error, variance = ((weights * (values - target).square()).sum() for values in (ours, mean))
        return float((error / variance.clamp_min(1e-30)).nan_to_num(1e30, 1e30))


def _cut_(forward: LayerwisePass) -> dict[str, Moments | None]:
    for layer in forward.layers():
        forward.network.mask_by_magnitude(layer)
        forward.advance(layer)
    return {}


def _last_decisions(program: Program, space: SearchSpace) -> list[int]:
    """For each step of the program, the index of the last decision that changes it directly, or -1."""
    channels, index = program.channels, {decision.name: number for number, decision in enumerate(space.decisions)}
    owners = np.full(channels.count, -1)
    by_value = {value: index[block.groups[0]] for block in space.blocks for value in block.values}
    for number, decision in enumerate(space.decisions):
        if decision.group:
            owners[channels.span(decision.group)] = number
        else:
            by_value |= {layer.output: number for layer in decision.affected_layers(program)}

    def ids_in(step: Step) -> Sequence[np.ndarray]:
        if isinstance(step, Layer):
            return [program.layer_channels(step).outputs]
        cuts = [cut for name in step.inputs for cut in channels.cuts.get(name, {}).values()]
        found = [channels.values.get(step.output), *cuts, *channels.sizes.get(step.output, ())]
        return [each.ids for each in found if each is not None]

    return [
        max([by_value.get(step.output, -1), *(int(owners[ids].max(initial=-1)) for ids in ids_in(step))])
        for step in program.steps
    ]
