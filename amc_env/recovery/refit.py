"""The full refit: each layer in turn is fitted by least squares to give the original's output from its pruned input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer
from amc_env.recovery.activation import Equations, Rows, activation_after, refine
from amc_env.recovery.calibration import fan_in, row_demand
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.least_squares import (
    AMPLE_ROWS_PER_WEIGHT,
    MAX_FAN_IN,
    MAX_VALIDATED_ROWS,
    RunningSums,
    cross_validated_boost,
    damped_cholesky,
    solve,
    solve_factored,
)
from amc_env.recovery.moments import advance_and_measure_, match_moments_
from amc_env.recovery.patches import as_matrix, as_weight, by_group, patches_at, row_count, rows_at
from amc_env.recovery.recovered import Recovered, can_refit
from amc_env.recovery.row_weights import RowWeights
from amc_env.recovery.shared import fit_shared_
from amc_env.recovery.sparse import masked_solver, sparsify
from amc_env.recovery.targets import find_targets
from amc_env.recovery.wide import solve_wide, wide_positions
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

# A layer's input patches are cached between the rounds of `refine` up to this size. The rest are gathered again.
KEPT_PATCH_BYTES = 2**28
ROUNDS = 3


@torch.no_grad()
def refit(program: Program, plan: Plan, samples: Batch, row_weights: RowWeights, rounds: int = ROUNDS) -> Recovered:
    """`rounds` is the number of `refine` iterations. With 0, the fit is linear and ignores the activations."""
    return _Refit(program, plan, samples, row_weights, rounds).run()


class _Refit:
    """Runs the original (the teacher) and the pruned network (the student) side by side, layer by layer."""

    def __init__(self, program: Program, plan: Plan, samples: Batch, row_weights: RowWeights, rounds: int) -> None:
        self._program, self._plan, self._samples, self._rounds = program, plan, samples, rounds
        self._pruned, self._row_weights = FoldedNetwork(program, plan), row_weights
        self._teacher = LayerwisePass(FoldedNetwork(program), samples)
        self._student = LayerwisePass(self._pruned, samples)
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> Recovered:
        targets = find_targets(self._program, self._plan.dropped)
        pruned, moments = self._pruned, dict[str, Moments | None]()
        changed, teacher_layers = pruned.changed_layers(pruned.changed_values(targets)), self._teacher.layers()
        for layer in self._student.layers():
            target = targets.get(layer.name, layer)
            while (skipped := next(teacher_layers)) is not target:  # the teacher still has the dropped blocks
                self._teacher.advance(skipped)
            if layer.name not in changed or layer.is_shared:
                if layer.name in changed and can_refit(layer, pruned) and layer is pruned.uses(layer)[0]:
                    fit_shared_(pruned, self._teacher.network, pruned.uses(layer), self._samples)
                    moments[layer.name] = None
                self._teacher.advance(layer)
                self._student.advance(layer)
            elif not can_refit(layer, pruned):
                moments[layer.name] = self._rescale(layer)
            elif fan_in(layer, pruned) > MAX_FAN_IN:
                moments[layer.name] = self._fit_wide(layer)
            else:
                moments[layer.name] = self._fit(layer, target)
        return Recovered(pruned, moments)

    def _rescale(self, layer: Layer) -> Moments:
        return match_moments_(self._student, layer, advance_and_measure_(self._teacher, layer))

    def _rows(self, layer: Layer, target_layer: Layer, positions: Tensor) -> Iterator[Rows]:
        """The regression's data, chunk by chunk, with x not centred. This advances the teacher past `target_layer`.

        The fit is W'x + b = t - s, where x is the student's input, s the student's shortcut, and t the teacher's value
        after the residual sum. So a residual block also corrects the errors that its shortcut carries in.
        """
        program, groups = self._program, self._pruned.groups(layer)

        def patches(chunk: ForwardPass, here: Tensor) -> Tensor:
            return by_group(patches_at(layer, chunk[layer.input], here), groups)

        chunks = zip(self._student.chunks, self._teacher.chunks, positions.split(program.chunk), strict=True)
        for student, teacher, here in chunks:
            rows = rows_at(layer, teacher.advance(target_layer), here)
            rows = self._pruned.selection.take(program.layer_channels(layer).outputs, rows, 1)
            shortcut = None
            if layer.shortcut:
                shortcut = by_group(rows_at(layer, student[layer.shortcut], here)[:, None], groups)
            target = by_group(rows[:, None], groups)
            yield Rows(partial(patches, student, here), target, shortcut, self._row_weights(layer, here, target))

    def _positions(self, layer: Layer) -> Tensor:
        demand = row_demand(layer, self._pruned)
        return self._row_weights.positions(layer, self._program, self._samples, demand, self._generator)

    def _rows_and_boost(self, layer: Layer, target_layer: Layer, positions: Tensor) -> tuple[Iterable[Rows], float]:
        """`_rows`, and the factor for the damping. Cross-validation needs independent rows: one for each sample."""
        chunks = self._rows(layer, target_layer, positions)
        if layer.positions > 1 or layer.groups > 1 or len(positions) > MAX_VALIDATED_ROWS:
            return chunks, 1.0
        listed = list(chunks)
        x, y = torch.cat([rows.x() for rows in listed], 1), torch.cat([rows.branch_target for rows in listed], 1)
        x, y = (values - values.mean(1, keepdim=True) * layer.has_offset for values in (x, y))
        return listed, cross_validated_boost(x, y - x @ as_matrix(self._pruned.weights[layer.name].weight))

    def _fit_wide(self, layer: Layer) -> Moments:
        pruned, weight = self._pruned, self._pruned.weights[layer.name].weight
        positions = wide_positions(self._positions(layer))
        chunks, boost = self._rows_and_boost(layer, layer, positions)
        pairs = ((rows.x(), rows.branch_target) for rows in chunks)
        matrix, bias = solve_wide(pairs, as_matrix(weight, pruned.groups(layer)), layer.has_offset, boost)
        pruned.assign(layer, Affine(as_weight(matrix, weight.shape), bias))
        return advance_and_measure_(self._student, layer)

    def _fit(self, layer: Layer, target_layer: Layer) -> Moments:
        """Fit `layer`, and advance the student past it and the teacher past `target_layer`."""
        pruned, program = self._pruned, self._program
        weight, groups = pruned.weights[layer.name].weight, pruned.groups(layer)
        positions = self._positions(layer)
        is_ample = row_count(positions) >= AMPLE_ROWS_PER_WEIGHT * fan_in(layer, pruned)
        activation = activation_after(layer, program.trace) if self._rounds and is_ample else None

        sums, seen, room = RunningSums(layer.has_offset), [], KEPT_PATCH_BYTES
        chunks, boost = self._rows_and_boost(layer, target_layer, positions)
        for rows in chunks:
            sums.add(x := rows.x(), rows.branch_target, rows.weights)
            if activation:
                room -= x.nbytes
                seen.append((x if room > 0 else rows.x, rows))

        statistics, start = sums.statistics(), as_matrix(weight, groups)
        factor, damping = damped_cholesky(statistics.gram, statistics.rows, boost=boost)
        matrix, bias = solve(statistics, start, factor)
        mean, centre = statistics.y_mean, statistics.x_mean * layer.has_offset
        solver: Callable[[Tensor], Tensor] = partial(solve_factored, factor)
        if sparsity := self._plan.sparsity(layer.name):
            matrix, mask = sparsify(statistics.gram, damping, matrix, weight, *sparsity)
            solver = masked_solver(statistics.gram, damping, mask)
            bias = (mean * layer.has_offset - centre @ matrix).flatten()
        if activation:
            parts = [replace(rows, x=_centre_(x, centre)) for x, rows in seen]
            equations = Equations(solver, damping, start, layer.has_offset)
            matrix, mean = refine(activation, parts, equations, matrix, mean * layer.has_offset, self._rounds)
            bias = (mean - centre @ matrix).flatten()
        pruned.assign(layer, Affine(as_weight(matrix, weight.shape), bias))
        self._student.advance(layer)
        variance = (matrix * (statistics.gram @ matrix)).sum(1).clamp_min(0)
        return Moments(mean.flatten(), variance.flatten())


def _centre_(x: Tensor | Callable[[], Tensor], centre: Tensor) -> Callable[[], Tensor]:
    """A function that returns x - centre. Cached patches are centred once, in place."""
    if isinstance(x, Tensor):
        centred = x.sub_(centre)
        return lambda: centred
    return lambda: x().sub_(centre)
