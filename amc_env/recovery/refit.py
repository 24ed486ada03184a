"""The full refit: every layer in turn is fitted to the original's output, from what the pruned network feeds it."""

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.inputs import Inputs, count
from amc_env.plan import Plan
from amc_env.recovery.calibration import unknowns
from amc_env.recovery.least_squares import MAX_UNKNOWNS, RunningSums, solve
from amc_env.recovery.moments import match_moments, measure_moments
from amc_env.recovery.patches import as_matrix, as_weight, by_group, choose_places, patches_at, rows_at
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork, Values
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.program import Program


@torch.no_grad()
def refit(program: Program, plan: Plan, samples: Inputs) -> Recovered:
    original, pruned = FoldedNetwork(program), FoldedNetwork(program, plan)
    moments = {}
    changed = pruned.changed_layers()
    generator = torch.Generator().manual_seed(0)
    teacher, student = original.chunks(samples), pruned.chunks(samples)
    for layer, _ in zip(original.sweep(teacher), pruned.sweep(student), strict=True):
        if layer.name not in changed:
            for ours, theirs in zip(student, teacher, strict=True):
                original.advance(layer, theirs)
                pruned.advance(layer, ours)
            continue
        if unknowns(layer, pruned) > MAX_UNKNOWNS:
            branches = [original.branch(layer, values) for values in teacher]
            moments[layer.name] = match_moments(pruned, layer, student, measure_moments(layer, branches))
            for values, branch in zip(teacher, branches, strict=True):
                original.advance(layer, values, branch)
        else:
            places = choose_places(layer, unknowns(layer, pruned), count(samples), generator)
            moments[layer.name] = _fit(layer, original, pruned, teacher, student, places)
    return Recovered(pruned, moments)


def _fit(
    layer: Layer,
    original: FoldedNetwork,
    pruned: FoldedNetwork,
    teacher: list[Values],
    student: list[Values],
    places: Tensor,
) -> Moments:
    """Fit the layer and run it in both networks.

    The target is the original's value after the residual sum, less the pruned network's shortcut,
    so that a block also repairs the errors made before it.
    """
    weight = pruned.weights[layer.name].weight
    groups = pruned.groups(layer)
    outputs = pruned.program.sides(layer).outputs
    sums = RunningSums(layer.has_offset)
    for ours, theirs, here in zip(student, teacher, places.split(pruned.program.chunk), strict=True):
        target = pruned.selection.take(outputs, rows_at(layer, original.advance(layer, theirs), here), 1)
        if layer.shortcut:
            target -= rows_at(layer, ours[layer.shortcut], here)
        sums.add(by_group(patches_at(layer, ours[layer.input], here), groups), by_group(target[:, None], groups))
    statistics = sums.statistics()
    matrix, bias = solve(statistics, as_matrix(weight, groups))
    pruned.assign(layer, Affine(as_weight(matrix, weight.shape), bias))
    for values in student:
        pruned.advance(layer, values)
    variance = (matrix * (statistics.gram @ matrix)).sum(1).clamp_min(0)
    return Moments(statistics.y_mean.flatten(), variance.flatten())
