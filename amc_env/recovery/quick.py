"""An episode's recovery: solve from remembered statistics, then restore each layer's mean and variance."""

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.plan import Plan
from amc_env.recovery.calibration import Calibration
from amc_env.recovery.least_squares import solve
from amc_env.recovery.moments import match_moments
from amc_env.recovery.patches import as_matrix, as_weight, columns_of
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Affine
from amc_env.surgery.program import Program

CACHE_BYTES = 256 * 2**20


class QuickRecovery:
    def __init__(self, program: Program, calibration: Calibration) -> None:
        self._program, self._calibration = program, calibration
        self._solved: OrderedDict[tuple[str, bytes], Affine] = OrderedDict()
        self._cached_bytes = 0

    @torch.no_grad()
    def __call__(self, plan: Plan) -> Recovered:
        network = FoldedNetwork(self._program, plan)
        moments = {}
        changed = network.changed_layers()
        chunks = network.chunks(self._calibration.matching_samples)
        for layer in network.sweep(chunks):
            sides = self._program.sides(layer)
            kept = network.selection.positions(sides.inputs)
            if kept is not None and layer.name in self._calibration.inputs:
                whole = self._solution(layer, kept)
                narrowed = (network.selection.take(sides.outputs, part) for part in (whole.weight, whole.bias))
                network.assign(layer, Affine(*narrowed))
            if layer.name in changed:
                moments[layer.name] = match_moments(network, layer, chunks, self._calibration.moments[layer.name])
            else:
                for values in chunks:
                    network.advance(layer, values)
        return Recovered(network, moments)

    def _solution(self, layer: Layer, kept: Tensor) -> Affine:
        key = (layer.name, kept.numpy().tobytes())
        if key not in self._solved:
            self._solved[key] = self._solve(layer, kept)
            self._cached_bytes += self._solved[key].weight.nbytes
        self._solved.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._solved) > 1:
            self._cached_bytes -= self._solved.popitem(last=False)[1].weight.nbytes
        return self._solved[key]

    def _solve(self, layer: Layer, kept: Tensor) -> Affine:
        """The layer that best gives the original's outputs from only the `kept` of the original's inputs."""
        original, statistics = self._program.folded[layer.name], self._calibration.inputs[layer.name]
        whole = as_matrix(original.weight)
        columns = columns_of(kept, original.weight.shape[1], whole.shape[1]).flatten()
        band = statistics.gram[:, columns]
        reduced = replace(
            statistics,
            gram=band[:, :, columns],
            cross=band @ whole,
            x_mean=statistics.x_mean[:, :, columns],
            y_mean=statistics.x_mean @ whole + original.bias,
        )
        matrix, bias = solve(reduced, whole[:, columns])
        return Affine(as_weight(matrix, original.weight[:, : len(kept)].shape), bias)
