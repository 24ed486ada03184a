"""One pass of the original network over the calibration samples, and what is remembered of it."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.data.batch import Inputs, count, take
from amc_env.graph.layers import Layer
from amc_env.recovery.least_squares import MAX_FAN_IN, RunningSums, Statistics
from amc_env.recovery.moments import measure_moments
from amc_env.recovery.patches import by_group, patches_at, rows_at, sample_positions
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Moments
from amc_env.surgery.program import Program

# A sweep holds every sample's live activations, and a refit holds two sweeps.
SWEEP_BYTES = 3 * 2**29
MATCHING_SAMPLES = 64
MIN_SAMPLES = 8
# A layer that reads no group only needs a rough X'X, to steer its one step.
ROUGH_ROWS_PER_WEIGHT = 24


@dataclass(frozen=True)
class Calibration:
    """`inputs` describes what each layer reads, if it is ungrouped and small enough.

    `input_variances`, the outputs' `moments` and the `targets` are over `matching_samples`. A target is some of a
    layer's places, and its values there after the residual sum.
    """

    samples: Inputs
    matching_samples: Inputs
    inputs: dict[str, Statistics]
    input_variances: dict[str, Tensor]
    moments: dict[str, Moments]
    targets: dict[str, tuple[Tensor, Tensor]]


def fan_in(layer: Layer, network: FoldedNetwork) -> int:
    return network.weights[layer.name].weight[0].numel()


@torch.no_grad()
def calibrate(
    program: Program, samples: Inputs, consumers: Collection[str], matching: int = MATCHING_SAMPLES
) -> Calibration:
    """`consumers` names the layers that can lose inputs."""
    samples = take(samples, slice(max(SWEEP_BYTES // program.peak_sample_bytes(), MIN_SAMPLES)))
    original = FoldedNetwork(program)
    generator = torch.Generator().manual_seed(0)

    inputs = {}
    chunks = original.chunks(samples)
    for layer in original.sweep(chunks):
        if layer.groups == 1 and fan_in(layer, original) <= MAX_FAN_IN:
            sums = RunningSums(layer.has_offset)
            positions = sample_positions(layer, fan_in(layer, original), count(samples), generator)
            if layer.name not in consumers:
                needed = ROUGH_ROWS_PER_WEIGHT * fan_in(layer, original) // (positions.shape[1] * program.chunk) + 1
                positions = positions[: needed * program.chunk]
            for values, here in zip(chunks, positions.split(program.chunk), strict=False):
                x = by_group(patches_at(layer, values[layer.input], here), 1)
                sums.add(x, x[:, :, :0])
            inputs[layer.name] = sums.statistics()
        for values in chunks:
            original.advance(layer, values)

    input_variances, moments, targets = {}, {}, {}
    matching_samples = take(samples, slice(matching))
    chunks = original.chunks(matching_samples)
    for layer in original.sweep(chunks):
        if layer.name in consumers:
            input_variances[layer.name] = measure_moments(layer, [values[layer.input] for values in chunks]).variance
        branches = [original.branch(layer, values) for values in chunks]
        moments[layer.name] = measure_moments(layer, branches)
        sums_after = [original.advance(layer, values, branch) for values, branch in zip(chunks, branches, strict=True)]
        if layer.name in inputs:
            positions = sample_positions(layer, fan_in(layer, original) // 4, count(matching_samples), generator)
            targets[layer.name] = positions, rows_at(layer, torch.cat(sums_after), positions)
    return Calibration(samples, matching_samples, inputs, input_variances, moments, targets)
