"""The proxy refit: a cheap approximation of the full refit, which scores an episode's plan.

Each layer is first solved by least squares from the original network's Gram matrix X'X, which needs no forward pass.
One iteration of `refine` on a few samples then corrects for the changes in earlier layers. Its inputs are the pruned
network's, its targets are the original's outputs, and its preconditioner is the same X'X.

A grouped layer has so small a fan-in that it is solved on the few samples alone. A shared weight gets only the first
step, and a layer with a fan-in above `MAX_FAN_IN` only moment matching. A wide layer with too few rows for an X'X is
solved in the dual.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from cachetools import LRUCache, cachedmethod
from torch import Tensor

from amc_env.base.devices import Value, retry_on_oom, to_device_of
from amc_env.errors import MEMORY_REMEDY, InputError, OutOfMemoryError
from amc_env.graph.layers import Layer
from amc_env.recovery.activation import Equations, Rows, activation_after, refine
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.least_squares import AMPLE_ROWS_PER_WEIGHT, damped_cholesky, damping_for, solve_factored
from amc_env.recovery.moments import match_moments_
from amc_env.recovery.patches import as_matrix, as_weight, by_group, columns_of, patches_at, rows_at
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.sparse import masked_solver, sparsify
from amc_env.recovery.targets import find_targets
from amc_env.recovery.wide import solve_wide
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

CACHE_BYTES, MIN_CACHE_BYTES = 384 * 2**20, 2**20
# The layer before a dropped block is fitted to that block's output. It starts far from that target, so it gets this
# many iterations of `refine`. Every other layer gets one, because more would overfit the few samples.
DROPPED_BLOCK_ROUNDS = 4


@dataclass(frozen=True)
class Solution:
    """A layer's least-squares weights for the original's inputs. `solve` applies (X'X + damping I)^-1."""

    matrix: Tensor
    solve: Callable[[Tensor], Tensor]
    damping: Tensor
    nbytes: int

    @classmethod
    def dense(cls, matrix: Tensor, factor: Tensor, damping: Tensor) -> "Solution":
        return cls(matrix, partial(solve_factored, factor), damping, matrix.nbytes + factor.nbytes)


class ProxyRefit:
    """Call it with a plan. Solutions are cached, since successive plans share most of their layers' widths."""

    def __init__(self, program: Program, calibration: Calibration) -> None:
        self._program, self._calibration = program, calibration
        # Layers are visited in a cycle, so a cache too small for one factor of each would never be hit.
        capacity = max(CACHE_BYTES, 3 * sum(each.gram.nbytes for each in calibration.inputs.values()) // 2)
        self._cache = LRUCache[object, Solution](capacity, getsizeof=attrgetter("nbytes"))

    def __call__(self, plan: Plan) -> Recovered:
        def attempt() -> Recovered:
            network, targets = FoldedNetwork(self._program, plan), self.targets(plan)
            forward = LayerwisePass(network, self._calibration.proxy_samples)
            return Recovered(network, self.fit_(forward, targets, network.changed_values(targets)))

        return self.with_memory_freed(attempt)

    @torch.no_grad()
    def without_samples(self, plan: Plan) -> Recovered:
        """Only the first step, for the layers that lose inputs and have an X'X. This runs no sample."""
        network, moments = FoldedNetwork(self._program, plan), dict[str, Moments | None]()
        for layer in network.layers:
            if _kept_inputs(network, layer) is not None:
                moments |= self._assign_from_gram_(network, layer)
        return Recovered(network, moments)

    def targets(self, plan: Plan) -> dict[str, str]:
        """`find_targets`, by name, as far as the calibration has their outputs."""
        found = find_targets(self._program, plan.dropped)
        return {name: target.name for name, target in found.items() if target.name in self._calibration.targets}

    @torch.no_grad()
    def fit_(
        self, forward: LayerwisePass, targets: Mapping[str, str], changed_values: Collection[str]
    ) -> dict[str, Moments | None]:
        """Advance `forward` through its network and fit the changed layers. Returns their `Recovered.moments`."""
        network, calibration, moments = forward.network, self._calibration, dict[str, Moments | None]()
        skipped = {layer.name for layer in network.layers if _reads_whole_tokens(network, layer)} - targets.keys()
        changed = network.changed_layers(changed_values) - skipped
        for layer in forward.layers():
            if layer.name in changed and layer.is_shared:
                moments |= self._assign_from_gram_(network, layer)
            elif layer.name in changed and layer.name not in calibration.targets:
                moments[layer.name] = match_moments_(forward, layer, calibration.moments[layer.name])
                continue
            elif layer.name in changed:
                affine, moments[layer.name] = self._fit(forward, layer, targets.get(layer.name))
                network.assign(layer, affine)
            forward.advance(layer)
        return moments

    def __reduce__(self) -> tuple[type, tuple[Program, Calibration]]:
        """Pickle without the cache: each worker fills its own."""
        return ProxyRefit, (self._program, self._calibration)

    def clear_cache(self) -> None:
        self._cache.clear()

    def with_memory_freed(self, attempt: Callable[[], Value]) -> Value:
        """`attempt()`. If memory runs out, the cache is halved and it is tried again. The result stays the same."""

        def within(capacity: int) -> Value:
            if capacity < self._cache.maxsize:
                self._cache = LRUCache(capacity, getsizeof=attrgetter("nbytes"))
            return attempt()

        try:
            return retry_on_oom(within, int(self._cache.maxsize), MIN_CACHE_BYTES)
        except OutOfMemoryError as error:
            raise InputError(f"the device lacks the memory for an episode's refit: {MEMORY_REMEDY}") from error

    def _assign_from_gram_(self, network: FoldedNetwork, layer: Layer) -> dict[str, None]:
        """Give the layer its least-squares weights for the original's inputs, and the bias that keeps the means.

        Returns its entry of `Recovered.moments`. There is none without an X'X, or for a shared weight's later uses.
        """
        if layer.name not in self._calibration.inputs or layer is not network.uses(layer)[0]:
            return {}
        channels, take = self._program.layer_channels(layer), network.selection.take
        whole, shape = self._program.folded(layer.name), network.weights[layer.name].weight.shape
        matrix = take(channels.outputs, self._solution_in(network, layer).matrix, 2)
        centre = self._calibration.inputs[layer.name].x_mean * layer.has_offset
        mean = take(channels.outputs, (centre @ as_matrix(whole.weight)).flatten() + whole.bias)
        kept_centre = take(channels.inputs, centre.view(-1, len(channels.inputs)), 1).flatten()
        network.assign(layer, Affine(as_weight(matrix, shape), mean - kept_centre @ matrix[0]))
        return {layer.name: None}

    def _fit(self, forward: LayerwisePass, layer: Layer, target_layer: str | None) -> tuple[Affine, Moments]:
        network, channels = forward.network, self._program.layer_channels(layer)
        take, groups = network.selection.take, network.groups(layer)
        positions, target = self._calibration.targets[target_layer or layer.name]
        parts = list(zip(forward.chunks, positions.split(self._program.chunk), strict=True))
        x = by_group(_join([patches_at(layer, chunk[layer.input], here) for chunk, here in parts]), groups)
        target, shortcut = by_group(take(channels.outputs, target, 1)[:, None], groups), None
        if layer.shortcut:
            shortcut = _join([rows_at(layer, chunk[layer.shortcut], here) for chunk, here in parts])
            shortcut = by_group(shortcut[:, None], groups)
        weights = self._calibration.row_weights(layer, positions, target)
        rows = Rows(lambda: x, target, shortcut, weights)
        activation, rounds = activation_after(layer, self._program.trace), DROPPED_BLOCK_ROUNDS if target_layer else 1
        centre, mean = (_mean(values, weights) * layer.has_offset for values in (x, rows.branch_target))
        shape = network.weights[layer.name].weight.shape
        # The original's variance is good enough: it only sets a BatchNorm's statistics, and cancels in evaluation mode.
        variance = take(channels.outputs, self._calibration.moments[layer.name].variance)
        if layer.groups == 1 and layer.name not in self._calibration.inputs:
            start = as_matrix(network.weights[layer.name].weight)
            matrix, bias = solve_wide([(x, rows.branch_target)], start, layer.has_offset)
            return Affine(as_weight(matrix, shape), bias), Moments(mean.flatten(), variance)
        x -= centre
        if layer.groups > 1:
            solution = _solve_grouped(network, layer, x, rows.branch_target)
            matrix = solution.matrix
        else:
            solution = self._solution_in(network, layer)
            matrix = take(channels.outputs, solution.matrix, 2)
        is_scarce = x.shape[1] < AMPLE_ROWS_PER_WEIGHT * x.shape[2]
        equations = Equations(solution.solve, solution.damping * is_scarce, matrix, layer.has_offset)
        matrix, mean = refine(activation, [rows], equations, matrix, mean, rounds)
        return Affine(as_weight(matrix, shape), (mean - centre @ matrix).flatten()), Moments(mean.flatten(), variance)

    def _solution_in(self, network: FoldedNetwork, layer: Layer) -> Solution:
        kept = _kept_inputs(network, layer)
        inputs = None if kept is None else tuple(kept.tolist())
        return self._solution(layer.name, inputs, network.plan.sparsity(layer.name))

    @cachedmethod(attrgetter("_cache"))
    def _solution(self, layer: str, kept: tuple[int, ...] | None, sparsity: tuple[Pattern, int] | None) -> Solution:
        """`kept` lists the layer's remaining input channels, and is None if all remain."""
        return self._solve_sparse(layer, *sparsity) if sparsity else self._solve_dense(layer, kept)

    def _solve_sparse(self, layer: str, pattern: Pattern, nonzero: int) -> Solution:
        weight, statistics = self._program.folded(layer).weight, self._calibration.inputs[layer]
        light = damping_for(statistics.gram, statistics.rows)
        matrix, mask = sparsify(statistics.gram, light, as_matrix(weight), weight, pattern, nonzero)
        damping = damping_for(statistics.gram, len(self._calibration.targets[layer][1]))
        return Solution(matrix, masked_solver(statistics.gram, damping, mask), damping, matrix.nbytes + mask.nbytes)

    def _solve_dense(self, layer: str, kept: tuple[int, ...] | None) -> Solution:
        """W = W_k + (G_kk + d I)^-1 G_kr W_r, where G = X'X, k are the kept inputs and r the removed ones."""
        weight, statistics = self._program.folded(layer).weight, self._calibration.inputs[layer]
        # `refine` uses the Cholesky factor on the proxy's few `rows`, so the damping is computed for that many rows.
        # With so much damping, float32 is precise enough for the factorisation.
        whole, rows = as_matrix(weight), len(self._calibration.targets[layer][1])
        if kept is None:
            return Solution.dense(whole, *damped_cholesky(statistics.gram, rows, torch.float32))
        columns = columns_of(torch.tensor(kept), weight.shape[1], whole.shape[1]).flatten()
        removed = torch.ones(whole.shape[1], dtype=torch.bool).index_fill_(0, columns, False).nonzero()[:, 0]
        columns, removed = to_device_of(columns, whole), to_device_of(removed, whole)
        band = statistics.gram[0].index_select(0, columns)
        gram = band.index_select(1, columns)[None]
        factor, damping = damped_cholesky(gram, rows, torch.float32)
        lighter = factor
        if rows < AMPLE_ROWS_PER_WEIGHT * len(columns):  # G comes from many more rows, and needs less damping
            lighter = damped_cholesky(gram, statistics.rows, torch.float32)[0]
        correction = solve_factored(lighter, band.index_select(1, removed) @ whole[:, removed])
        return Solution.dense(whole[:, columns] + correction, factor, damping)


def _solve_grouped(network: FoldedNetwork, layer: Layer, x: Tensor, y: Tensor) -> Solution:
    """The ridge regression of `y` on the centred `x`, damped towards the layer's sliced weights."""
    weight, count = network.weights[layer.name].weight, x.shape[1]
    gram, start = x.mT @ x / count, as_matrix(weight, len(x))
    factor, damping = damped_cholesky(gram, count)
    matrix = start + solve_factored(factor, x.mT @ y / count - gram @ start)
    if sparsity := network.plan.sparsity(layer.name):
        matrix, mask = sparsify(gram, damping, matrix, weight, *sparsity)
        return Solution(matrix, masked_solver(gram, damping, mask), damping, matrix.nbytes)
    return Solution.dense(matrix, factor, damping)


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    return values.mean(1, keepdim=True) if weights is None else (values * weights).sum(1, keepdim=True) / weights.sum()


def _reads_whole_tokens(network: FoldedNetwork, layer: Layer) -> bool:
    """Whether the layer begins a transformer's sublayer and loses no input. Its last layer corrects for this one."""
    program = network.program
    if not program.has_attention or layer.window or layer.shortcut or layer.positions == 1 or network.plan.nonzero:
        return False
    return _kept_inputs(network, layer) is None


def _kept_inputs(network: FoldedNetwork, layer: Layer) -> Tensor | None:
    """None if the layer loses no input."""
    return network.selection.kept_indices(network.program.layer_channels(layer).inputs)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
