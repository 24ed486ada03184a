"""Which of a group's channels to keep first, and what keeping fewer costs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from amc_env.analysis.analyze import Analysis
from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.elimination import Consumer, DiagonalConsumer, eliminate
from amc_env.recovery.least_squares import damped_cholesky, damping_for
from amc_env.recovery.patches import as_matrix, columns_of
from amc_env.recovery.sparse import sparsify
from amc_env.sparsity.masks import best_blocks
from amc_env.surgery.plan import interleave
from amc_env.surgery.program import Program

# A sparse layer's loss of fit is solved for at these shares of its weights, and interpolated between them.
SOLVED_SHARES = (0.03, 0.1, 0.2, 0.35, 0.55, 0.8)


@dataclass(frozen=True)
class Ranking:
    """`order` has the channels from best to worst; `losses[w]` is the share of the fit lost at width w."""

    order: Tensor
    losses: Tensor


def positions_in(program: Program, group: Group, ids: np.ndarray) -> tuple[Tensor, Tensor]:
    """Which of the group's channels are among `ids`, and for each of those a row of its positions.

    A channel that fills fewer positions than another repeats its last.
    """
    span = program.channels.span(group)
    inside = np.flatnonzero((ids >= span.start) & (ids < span.stop))
    inside = inside[ids[inside].argsort(kind="stable")]
    channels, first, counts = np.unique(ids[inside], return_index=True, return_counts=True)
    rows = inside[first[:, None] + np.minimum(np.arange(counts.max(initial=0)), counts[:, None] - 1)]
    return torch.from_numpy(channels - span.start), torch.from_numpy(rows)


def consumers_of(program: Program, group: Group) -> Iterator[Layer]:
    """The layers that mix the group's channels into others. A depthwise layer only passes them on."""
    span = program.channels.span(group)
    for layer in program.layers:
        inputs = program.layer_channels(layer).inputs
        if layer.groups < len(inputs) and ((inputs >= span.start) & (inputs < span.stop)).any():
            yield layer


def magnitudes(program: Program, group: Group, criterion: str) -> Tensor:
    """Each channel's BatchNorm scales for "bn", where it has any; else the L1 norms of its filters."""
    state, cuts = program.trace.state, program.channels.cuts
    norms = [op for op in program.trace.operations if criterion == "bn" and op.kind == "batch_norm"]
    scales = [(ref.name, 0) for op in norms if (ref := op.argument("weight"))]
    filters = [
        (producer.weight, producer.axis)
        for producer in map(program.channels.producers.get, group.producers)
        if producer
    ]
    for tensors in (scales, filters):
        totals = torch.zeros(program.channels.count)
        for name, axis in tensors:
            if name in state and (cut := cuts.get(name, {}).get(axis)):
                blocks = state[name].cpu().abs().unflatten(0, (cut.blocks, -1)).transpose(1, axis + 1)
                totals.index_add_(0, torch.from_numpy(cut.ids), blocks.reshape(len(cut.ids), -1).sum(1))
        if totals[program.channels.span(group)].any():
            break
    return totals[program.channels.span(group)]


def rank_by_magnitude(program: Program, group: Group, criterion: str) -> Ranking:
    scores = magnitudes(program, group, criterion).double()
    order = interleave(scores.argsort(descending=True, stable=True), _parts(program, group), group.width // group.step)
    energies = scores[order].square() + 1e-30
    return Ranking(order, torch.cat([energies.flip(0).cumsum(0).flip(0), scores.new_zeros(1)]) / energies.sum())


class Ranker:
    def __init__(self, program: Program, calibration: Calibration, criterion: str) -> None:
        self._program, self._calibration, self._criterion = program, calibration, criterion
        self._inverses: dict[str, Tensor] = {}

    def __call__(self, group: Group) -> Ranking:
        program = self._program
        consumers = [self._reader(group, layer) for layer in consumers_of(program, group)]
        if not consumers:
            return rank_by_magnitude(program, group, self._criterion)
        scores = None if self._criterion == "elimination" else magnitudes(program, group, self._criterion)
        order, losses = eliminate(consumers, group.width, scores, _parts(program, group), group.step)
        return Ranking(order, losses / len(consumers))

    def _reader(self, group: Group, layer: Layer) -> Consumer | DiagonalConsumer:
        """Each reader counts by the share of its own output that is lost."""
        inputs, weight = self._program.layer_channels(layer).inputs, self._program.folded[layer.name].weight.cpu()
        channels, positions = positions_in(self._program, group, inputs)
        statistics = self._calibration.inputs.get(layer.name)
        if statistics is None or len(channels) < group.width or positions.numel() > len(positions.unique()):
            squares = weight.square().unflatten(0, (layer.groups, -1)).transpose(1, 2).reshape(len(inputs), -1)
            energies = (squares.sum(1) * self._calibration.input_variances[layer.name].cpu()).double()
            totals = energies.new_zeros(self._program.channels.count).index_add_(0, torch.from_numpy(inputs), energies)
            return DiagonalConsumer(totals[self._program.channels.span(group)] / energies.sum().clamp_min(1e-30))

        gram, matrix = statistics.gram[0].cpu(), as_matrix(weight)[0]
        inverse = self._inverses.get(layer.name)
        if inverse is None:
            inverse = torch.cholesky_inverse(damped_cholesky(gram, statistics.rows)[0])
        columns = columns_of(positions, len(inputs), len(gram)).transpose(0, 1).flatten()
        if len(columns) < len(gram):  # other groups will want it too
            self._inverses[layer.name] = inverse
        energy = (matrix * (gram @ matrix)).sum().clamp_min(1e-30)
        own = torch.arange(len(columns)).view(group.width, -1)
        return Consumer(inverse[columns][:, columns], matrix[columns].double() / energy.sqrt(), own)


def sparse_losses(analysis: Analysis, calibration: Calibration) -> list[np.ndarray]:
    """For each layer and width, the share of its fit that the best weights lose."""
    layers, curves = {layer.name: layer for layer in analysis.program.layers}, []
    assert analysis.pattern is not None
    for index, group in enumerate(analysis.groups):
        weight, statistics = analysis.program.folded[group.name].weight, calibration.inputs.get(group.name)
        dense, losses = as_matrix(weight, layers[group.name].groups), []
        widths = sorted({min(max(round(share * group.width), 1), group.width - 1) for share in SOLVED_SHARES})
        for width in widths:
            most = int(
                analysis.costs["params"].shares([width * (i == index) for i in range(len(analysis.groups))])[index]
            )
            if statistics is None:
                lost, whole = (weight * ~best_blocks(weight, analysis.pattern, most)).square(), weight.square()
            else:
                gram = statistics.gram
                error = (
                    dense - sparsify(gram, damping_for(gram, statistics.rows), dense, weight, analysis.pattern, most)[0]
                )
                lost, whole = error * (gram @ error), dense * (gram @ dense)
            losses.append(float(lost.sum() / whole.sum().clamp_min(1e-30)))
        # The loss falls steeply at first, so its root is the smoother curve.
        roots = np.minimum.accumulate(np.array([1.0, *losses, 0.0]).clip(0)) ** (1 / 4)
        curves.append(PchipInterpolator([0, *widths, group.width], roots)(np.arange(group.width + 1)) ** 4)
    return curves


def _parts(program: Program, group: Group) -> Tensor:
    return torch.from_numpy(program.channels.parts[program.channels.span(group)])
