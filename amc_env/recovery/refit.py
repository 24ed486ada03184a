"""The full refit: every layer in turn is fitted to the original's output, from what the pruned network feeds it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from amc_env.data.batch import Inputs, count
from amc_env.graph.layers import Layer
from amc_env.recovery.activation import Equations, Rows, activation_after, refine
from amc_env.recovery.calibration import fan_in
from amc_env.recovery.least_squares import (
    AMPLE_ROWS_PER_WEIGHT,
    MAX_FAN_IN,
    RunningSums,
    damped_cholesky,
    solve,
    solve_factored,
)
from amc_env.recovery.moments import match_moments, measure_moments
from amc_env.recovery.patches import as_matrix, as_weight, by_group, patches_at, rows_at, sample_positions
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.sparse import masked_solver, sparsify
from amc_env.recovery.targets import find_targets
from amc_env.surgery.folded import FoldedNetwork, Values
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

# A layer's patches are kept between the rounds of its fit up to this size, and beyond it gathered again.
KEPT_PATCH_BYTES = 2**28
ROUNDS = 3


@torch.no_grad()
def refit(program: Program, plan: Plan, samples: Inputs, rounds: int = ROUNDS) -> Recovered:
    """With no `rounds`, the activations are left out of account."""
    original, pruned = FoldedNetwork(program), FoldedNetwork(program, plan)
    moments = {}
    aims = find_targets(program, plan.dropped)
    changed = pruned.changed_layers(aims)
    generator = torch.Generator().manual_seed(0)
    teacher, student = original.chunks(samples), pruned.chunks(samples)
    leading = original.sweep(teacher)
    for layer in pruned.sweep(student):
        aim = aims.get(layer.name, layer)
        while (passed := next(leading)) is not aim:
            for theirs in teacher:
                original.advance(passed, theirs)
        if layer.name not in changed:
            for ours, theirs in zip(student, teacher, strict=True):
                original.advance(layer, theirs)
                pruned.advance(layer, ours)
            continue
        if fan_in(layer, pruned) > MAX_FAN_IN:
            branches = [original.branch(layer, values) for values in teacher]
            moments[layer.name] = match_moments(pruned, layer, student, measure_moments(layer, branches))
            for values, branch in zip(teacher, branches, strict=True):
                original.advance(layer, values, branch)
        else:
            positions = sample_positions(layer, fan_in(layer, pruned), count(samples), generator)
            moments[layer.name] = _fit(layer, aim, original, pruned, teacher, student, positions, rounds)
    return Recovered(pruned, moments)


def _fit(
    layer: Layer,
    aim: Layer,
    original: FoldedNetwork,
    pruned: FoldedNetwork,
    teacher: list[Values],
    student: list[Values],
    positions: Tensor,
    rounds: int,
) -> Moments:
    """Fit the layer, and run it in the pruned network and its `aim` in the original.

    The target is the original's value after the residual sum, less the pruned network's shortcut,
    so that a block also repairs the errors made before it.
    """
    weight, groups = pruned.weights[layer.name].weight, pruned.groups(layer)
    outputs = pruned.program.layer_channels(layer).outputs
    is_ample = positions.numel() >= AMPLE_ROWS_PER_WEIGHT * fan_in(layer, pruned)
    activation = activation_after(layer, pruned.program.trace) if rounds and is_ample else None

    def patches(values: Values, here: Tensor) -> Tensor:
        return by_group(patches_at(layer, values[layer.input], here), groups)

    sums, seen, room = RunningSums(layer.has_offset), [], KEPT_PATCH_BYTES
    for ours, theirs, here in zip(student, teacher, positions.split(pruned.program.chunk), strict=True):
        rows = pruned.selection.take(outputs, rows_at(layer, original.advance(aim, theirs), here), 1)
        x, target = patches(ours, here), by_group(rows[:, None], groups)
        shortcut = by_group(rows_at(layer, ours[layer.shortcut], here)[:, None], groups) if layer.shortcut else None
        sums.add(x, target if shortcut is None else target - shortcut)
        if activation:
            room -= x.nbytes
            seen.append((x if room > 0 else partial(patches, ours, here), target, shortcut))

    statistics, start = sums.statistics(), as_matrix(weight, groups)
    factor, damping = damped_cholesky(statistics.gram, statistics.rows)
    matrix, bias = solve(statistics, start, factor)
    mean, centre, plan = statistics.y_mean, statistics.x_mean * layer.has_offset, pruned.plan
    solver: Callable[[Tensor], Tensor] = partial(solve_factored, factor)
    if plan.pattern and layer.name in plan.nonzero:
        matrix, mask = sparsify(statistics.gram, damping, matrix, weight, plan.pattern, plan.nonzero[layer.name])
        solver = masked_solver(statistics.gram, damping, mask)
        bias = (mean * layer.has_offset - centre @ matrix).flatten()
    if activation:
        parts = [Rows(_centred(x, centre), target, shortcut) for x, target, shortcut in seen]
        equations = Equations(solver, damping, start, layer.has_offset)
        matrix, mean = refine(activation, parts, equations, matrix, mean * layer.has_offset, rounds)
        bias = (mean - centre @ matrix).flatten()
    pruned.assign(layer, Affine(as_weight(matrix, weight.shape), bias))
    for values in student:
        pruned.advance(layer, values)
    variance = (matrix * (statistics.gram @ matrix)).sum(1).clamp_min(0)
    return Moments(mean.flatten(), variance.flatten())


def _centred(x: Tensor | Callable[[], Tensor], centre: Tensor) -> Callable[[], Tensor]:
    if isinstance(x, Tensor):
        kept = x.sub_(centre)
        return lambda: kept
    return lambda: x().sub_(centre)
