"""For each decision: what to remove first, and the reconstruction error at each level."""

from dataclasses import dataclass
from functools import singledispatchmethod

import numpy as np
import torch
import torch.nn.functional as F
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from amc_env.analysis.decisions import Decision, SparsityDecision, WidthDecision
from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.elimination import Consumer, DiagonalConsumer, eliminate_
from amc_env.recovery.least_squares import damped_cholesky, damping_for
from amc_env.recovery.patches import as_matrix, columns_of
from amc_env.recovery.sparse import sparsify
from amc_env.sparsity.masks import best_blocks
from amc_env.surgery.plan import interleave
from amc_env.surgery.program import Program

# A sparse layer's error is computed at these preserve ratios, and interpolated between them.
SOLVED_RATIOS = (0.03, 0.1, 0.2, 0.35, 0.55, 0.8)
# The weight of `Ranker._norm_penalties` against the consumers' relative errors. DistilGPT2 does better with more,
# and DistilBERT with less.
NORM_WEIGHT = 30


@dataclass(frozen=True)
class Ranking:
    """`order` lists the channels from most to least important. It is None where the refit chooses what to remove.

    `errors[level]` is the relative reconstruction error |Y - Y_fit|^2 / |Y|^2, averaged over the affected layers. Y is
    a layer's original output, and Y_fit is its least-squares fit from the inputs or weights that the level keeps.
    """

    order: Tensor | None
    errors: np.ndarray


class Ranker:
    """Ranks decisions from the calibration statistics. Each kind of decision registers one method with `rank`."""

    def __init__(self, program: Program, calibration: Calibration, criterion: str) -> None:
        self._program, self._calibration, self._criterion = program, calibration, criterion
        self._inverses: dict[str, Tensor] = {}

    @singledispatchmethod
    def rank(self, decision: Decision) -> Ranking:
        raise TypeError(f"no ranking is registered for {decision.kind} decisions")

    @rank.register
    def _rank_channels(self, decision: WidthDecision) -> Ranking:
        program, group = self._program, decision.group
        consumers = [self._consumer(group, layer) for layer in program.consumers(group)]
        if not consumers:
            return rank_by_magnitude(program, group, self._criterion)
        scores = None if self._criterion == "elimination" else magnitudes(program, group, self._criterion)
        penalties = self._norm_penalties(group)
        order, errors = eliminate_(consumers, group.width, scores, _parts(program, group), group.step, penalties)
        return Ranking(order, (errors / len(consumers)).numpy())

    @rank.register
    def _rank_weights(self, decision: SparsityDecision) -> Ranking:
        weight, statistics = self._program.folded(decision.name).weight, self._calibration.inputs.get(decision.name)
        dense, errors = as_matrix(weight, self._program.layer_named[decision.name].groups), []
        levels = sorted({min(max(round(ratio * decision.size), 1), decision.size - 1) for ratio in SOLVED_RATIOS})
        for nonzero in decision.nonzero[levels].tolist():
            if statistics is None:
                lost, whole = (weight * ~best_blocks(weight, decision.pattern, nonzero)).square(), weight.square()
            else:
                gram, damping = statistics.gram, damping_for(statistics.gram, statistics.rows)
                change = dense - sparsify(gram, damping, dense, weight, decision.pattern, nonzero)[0]
                lost, whole = change * (gram @ change), dense * (gram @ dense)
            errors.append(float(lost.sum() / whole.sum().clamp_min(1e-30)))
        # The error falls steeply at first, so its fourth root interpolates better.
        roots = np.minimum.accumulate(np.array([1.0, *errors, 0.0]).clip(0)) ** (1 / 4)
        return Ranking(None, PchipInterpolator([0, *levels, decision.size], roots)(np.arange(decision.size + 1)) ** 4)

    def _norm_penalties(self, group: Group) -> Tensor:
        """For each channel, the mean of its squared share of a token's energy, summed over a transformer's norms.

        A few residual channels are far larger than the rest. They predict each other, so a linear fit does not miss
        them. But they set the norm's scale for each token, which no refit restores.
        """
        program, totals = self._program, torch.zeros(self._program.channels.count)
        for name, (_, target) in self._calibration.targets.items():
            layer = program.layer_named[name]
            if self._calibration.row_weights.is_normalised(layer):
                shares, outputs = F.normalize(target, dim=1).square(), program.layer_channels(layer).outputs
                totals.index_add_(0, torch.from_numpy(outputs), shares.square().mean(0).cpu())
        return NORM_WEIGHT * totals[program.channels.span(group)]

    def _consumer(self, group: Group, layer: Layer) -> Consumer | DiagonalConsumer:
        """The layer's least-squares problem, scaled so that its error is relative to its own output."""
        inputs, weight = self._program.layer_channels(layer).inputs, self._program.folded(layer.name).weight.cpu()
        channels, positions = _positions_in(self._program, group, inputs)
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
        if len(columns) < len(gram):  # the layer also consumes other groups, which will need the same inverse
            self._inverses[layer.name] = inverse
        energy = (matrix * (gram @ matrix)).sum().clamp_min(1e-30)
        own = torch.arange(len(columns)).view(group.width, -1)
        return Consumer(inverse[columns][:, columns], matrix[columns].double() / energy.sqrt(), own)


def rank_by_magnitude(program: Program, group: Group, criterion: str) -> Ranking:
    """A ranking that needs no data. The error is the removed channels' share of the squared magnitudes."""
    scores = magnitudes(program, group, criterion).double()
    order = interleave(scores.argsort(descending=True, stable=True), _parts(program, group), group.width // group.step)
    energies = scores[order].square() + 1e-30
    errors = torch.cat([energies.flip(0).cumsum(0).flip(0), scores.new_zeros(1)]) / energies.sum()
    return Ranking(order, errors.numpy())


def magnitudes(program: Program, group: Group, criterion: str) -> Tensor:
    """For each channel, the L1 norm of its filters. For "bn", the sum of its BatchNorm scales if it has any."""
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


def _positions_in(program: Program, group: Group, ids: np.ndarray) -> tuple[Tensor, Tensor]:
    """The group's channels that occur in `ids`, and a matrix with a row of positions in `ids` for each.

    The row of a channel that occurs less often than another is padded by repeating its last position.
    """
    span = program.channels.span(group)
    inside = np.flatnonzero((ids >= span.start) & (ids < span.stop))
    inside = inside[ids[inside].argsort(kind="stable")]
    channels, first, counts = np.unique(ids[inside], return_index=True, return_counts=True)
    rows = inside[first[:, None] + np.minimum(np.arange(counts.max(initial=0)), counts[:, None] - 1)]
    return torch.from_numpy(channels - span.start), torch.from_numpy(rows)


def _parts(program: Program, group: Group) -> Tensor:
    return torch.from_numpy(program.channels.parts[program.channels.span(group)])
