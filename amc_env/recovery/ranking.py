"""Which of a group's channels to keep first, and what keeping fewer costs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.elimination import Reader, eliminate
from amc_env.recovery.least_squares import damped_cholesky
from amc_env.recovery.patches import as_matrix, columns_of
from amc_env.surgery.folded import Program

CRITERIA = ("elimination", "l1", "bn")


@dataclass(frozen=True)
class Ranking:
    """`order` has the channels from best to worst; `losses[w]` is the share of the fit lost at width w."""

    order: Tensor
    losses: Tensor


def positions_in(program: Program, group: Group, tensor: str, axis: int) -> Tensor | None:
    """Where the group lies along a tensor's axis: a row of positions for each channel."""
    start = program.channels.starts[group.name]
    for cut in program.channels.cuts.get(tensor, ()):
        if cut.axis == axis and (inside := np.flatnonzero((cut.ids >= start) & (cut.ids < start + group.width))).size:
            return torch.from_numpy(inside[cut.ids[inside].argsort(kind="stable")]).view(group.width, -1)
    return None


def reading_layers(program: Program, group: Group) -> Iterator[tuple[Layer, Tensor]]:
    for layer in program.layers:
        if layer.name in group.layers and (positions := positions_in(program, group, layer.weight, 1)) is not None:
            yield layer, positions


def magnitudes(program: Program, group: Group, criterion: str) -> Tensor:
    """Each channel's BatchNorm scales for "bn", where it has any; else the L1 norms of its filters."""
    trace = program.trace
    norms = [op.argument("weight") for op in trace.operations if criterion == "bn" and op.kind == "batch_norm"]
    scales = [ref.name for ref in norms if ref is not None]
    filters = [name if name in trace.state else f"{name}.weight" for name in group.producers]
    for tensors in (scales, filters):
        found = [
            trace.state[name].abs().reshape(len(trace.state[name]), -1).sum(1)[positions].sum(1)
            for name in tensors
            if (positions := positions_in(program, group, name, 0)) is not None
        ]
        if found:
            break
    return torch.stack(found).sum(0)


def rank_by_magnitude(program: Program, group: Group, criterion: str) -> Ranking:
    scores, order = magnitudes(program, group, criterion).double().sort(descending=True, stable=True)
    lost = torch.cat([scores.square().flip(0).cumsum(0).flip(0), scores.new_zeros(1)])
    return Ranking(order, lost / lost[0].clamp_min(1e-30))


def rank(program: Program, group: Group, criterion: str, calibration: Calibration) -> Ranking:
    readers = []
    for layer, positions in reading_layers(program, group):
        if statistics := calibration.inputs.get(layer.name):
            weight = program.folded[layer.name].weight
            gram, matrix = statistics.gram[0], as_matrix(weight)[0]
            # Each reader counts by the share of its own output that is lost.
            energy = (matrix * (gram @ matrix)).sum().clamp_min(1e-30)
            columns = columns_of(positions, weight.shape[1], len(gram)).transpose(0, 1).flatten(1)
            inverse = torch.cholesky_inverse(damped_cholesky(gram, statistics.rows))
            readers.append(Reader(inverse, matrix.double() / energy.sqrt(), columns))
    if not readers:
        return rank_by_magnitude(program, group, criterion)
    scores = None if criterion == "elimination" else magnitudes(program, group, criterion)
    order, losses = eliminate(readers, group.width, scores)
    return Ranking(order, losses / len(readers))
