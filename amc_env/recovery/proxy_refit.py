"""An episode's recovery: the refit in miniature, on a few samples and with the original's remembered statistics."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.graph.layers import Layer
from amc_env.recovery.activation import Equations, Rows, activation_after, refine
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.least_squares import AMPLE_ROWS_PER_WEIGHT, damped_cholesky, damping_for, solve_factored
from amc_env.recovery.moments import match_moments
from amc_env.recovery.patches import as_matrix, as_weight, by_group, columns_of, patches_at, rows_at
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.sparse import masked_solver, sparsify
from amc_env.recovery.targets import find_targets
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.folded import FoldedNetwork, Values
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

CACHE_BYTES = 384 * 2**20
# A layer that stands in for a dropped block starts far from its target. For the others, more rounds only learn noise.
AIMED_ROUNDS = 4


@dataclass(frozen=True)
class Solution:
    """The `matrix` that best gives the original's outputs from some inputs or weights, and their X'X's `solve`."""

    matrix: Tensor
    solve: Callable[[Tensor], Tensor]
    damping: Tensor
    nbytes: int

    @classmethod
    def dense(cls, matrix: Tensor, factor: Tensor, damping: Tensor) -> "Solution":
        return cls(matrix, partial(solve_factored, factor), damping, matrix.nbytes + factor.nbytes)


class ProxyRefit:
    def __init__(self, program: Program, calibration: Calibration) -> None:
        self._program, self._calibration = program, calibration
        self._solved: OrderedDict[tuple[str, bytes, int | None], Solution] = OrderedDict()
        self._cached_bytes = 0

    @torch.no_grad()
    def __call__(self, plan: Plan) -> Recovered:
        network = FoldedNetwork(self._program, plan)
        moments = {}
        targets = self._calibration.targets
        aims = {
            name: aim.name for name, aim in find_targets(self._program, plan.dropped).items() if aim.name in targets
        }
        changed = network.changed_layers(aims)
        chunks = network.chunks(self._calibration.matching_samples)
        for layer in network.sweep(chunks):
            if layer.name in changed and layer.name not in targets:
                moments[layer.name] = match_moments(network, layer, chunks, self._calibration.moments[layer.name])
                continue
            if layer.name in changed:
                moments[layer.name] = self._fit(network, layer, chunks, aims.get(layer.name))
            for values in chunks:
                network.advance(layer, values)
        return Recovered(network, moments)

    def __reduce__(self) -> tuple[type, tuple[Program, Calibration]]:
        """A worker fills a cache of its own."""
        return ProxyRefit, (self._program, self._calibration)

    def forget(self) -> None:
        self._solved.clear()
        self._cached_bytes = 0

    def _fit(self, network: FoldedNetwork, layer: Layer, chunks: list[Values], aim: str | None) -> Moments:
        """From the remembered solution, one round towards the original's values on what the network now feeds it."""
        sides, take = self._program.layer_channels(layer), network.selection.take
        solution = self._solution(layer, network.selection.positions(sides.inputs), network.plan)
        positions, target = self._calibration.targets[aim or layer.name]
        parts = list(zip(chunks, positions.split(self._program.chunk), strict=True))
        x = by_group(_join([patches_at(layer, values[layer.input], here) for values, here in parts]), 1)
        target, shortcut = take(sides.outputs, target, 1)[None], None
        if layer.shortcut:
            shortcut = _join([rows_at(layer, values[layer.shortcut], here) for values, here in parts])[None]
        centre = x.mean(1, keepdim=True) * layer.has_offset
        mean = (target if shortcut is None else target - shortcut).mean(1, keepdim=True) * layer.has_offset
        x -= centre
        matrix = take(sides.outputs, solution.matrix, 2)
        is_scarce = x.shape[1] < AMPLE_ROWS_PER_WEIGHT * x.shape[2]
        equations = Equations(solution.solve, solution.damping * is_scarce, matrix, layer.has_offset)
        activation = activation_after(layer, self._program.trace)
        matrix, mean = refine(
            activation, [Rows(lambda: x, target, shortcut)], equations, matrix, mean, AIMED_ROUNDS if aim else 1
        )
        weight = as_weight(matrix, network.weights[layer.name].weight.shape)
        network.assign(layer, Affine(weight, (mean - centre @ matrix).flatten()))
        # An episode's network is only evaluated, and there any variance gives the same function.
        return Moments(mean.flatten(), take(sides.outputs, self._calibration.moments[layer.name].variance))

    def _solution(self, layer: Layer, kept: Tensor | None, plan: Plan) -> Solution:
        most = plan.nonzero.get(layer.name)
        key = (layer.name, b"" if kept is None else kept.numpy().tobytes(), most)
        if key not in self._solved:
            self._solved[key] = (
                self._thin(layer, plan.pattern, most) if plan.pattern and most else self._solve(layer, kept)
            )
            self._cached_bytes += self._solved[key].nbytes
        self._solved.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._solved) > 1:
            self._cached_bytes -= self._solved.popitem(last=False)[1].nbytes
        return self._solved[key]

    def _thin(self, layer: Layer, pattern: Pattern, most: int) -> Solution:
        weight, statistics = self._program.folded[layer.name].weight, self._calibration.inputs[layer.name]
        light = damping_for(statistics.gram, statistics.rows)
        matrix, mask = sparsify(statistics.gram, light, as_matrix(weight), weight, pattern, most)
        damping = damping_for(statistics.gram, len(self._calibration.targets[layer.name][1]))
        return Solution(matrix, masked_solver(statistics.gram, damping, mask), damping, matrix.nbytes + mask.nbytes)

    def _solve(self, layer: Layer, kept: Tensor | None) -> Solution:
        """The lost inputs' part of the output is regressed on the kept ones, and added to their weights."""
        weight, statistics = self._program.folded[layer.name].weight, self._calibration.inputs[layer.name]
        # The factor is damped for the few rows whose step it steers, which is strongly enough for float32.
        whole, rows = as_matrix(weight), len(self._calibration.targets[layer.name][1])
        if kept is None:
            return Solution.dense(whole, *damped_cholesky(statistics.gram, rows, torch.float32))
        columns = columns_of(kept, weight.shape[1], whole.shape[1]).flatten()
        lost = torch.ones(whole.shape[1], dtype=torch.bool).index_fill_(0, columns, False).nonzero()[:, 0]
        columns, lost = to_device_of(columns, whole), to_device_of(lost, whole)
        band = statistics.gram[0].index_select(0, columns)
        gram = band.index_select(1, columns)[None]
        factor, damping = damped_cholesky(gram, rows, torch.float32)
        lighter = factor
        if rows < AMPLE_ROWS_PER_WEIGHT * len(columns):  # that damping would waste the many calibration samples
            lighter = damped_cholesky(gram, statistics.rows, torch.float32)[0]
        regained = solve_factored(lighter, band.index_select(1, lost) @ whole[:, lost])
        return Solution.dense(whole[:, columns] + regained, factor, damping)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
