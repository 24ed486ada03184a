"""One pass of the original network over the calibration samples, and what is remembered of it."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.data.batch import Inputs, count, take
from amc_env.graph.layers import Layer
from amc_env.recovery.least_squares import MAX_UNKNOWNS, RunningSums, Statistics
from amc_env.recovery.moments import measure_moments
from amc_env.recovery.patches import by_group, choose_places, patches_at, rows_at
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Moments
from amc_env.surgery.program import Program

# A sweep holds every sample's live activations, and a refit holds two sweeps.
SWEEP_BYTES = 3 * 2**29
MATCHING_SAMPLES = 64
LEAST_SAMPLES = 8
# A layer that reads no group only needs a rough X'X, to steer its one step.
ROUGH_ROWS_PER_UNKNOWN = 24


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


def unknowns(layer: Layer, network: FoldedNetwork) -> int:
    return network.weights[layer.name].weight[0].numel()


@torch.no_grad()
def calibrate(
    program: Program, samples: Inputs, readers: Collection[str], matching: int = MATCHING_SAMPLES
) -> Calibration:
    """`readers` names the layers that can lose inputs."""
    samples = take(samples, slice(max(SWEEP_BYTES // program.peak_sample_bytes(), LEAST_SAMPLES)))
    original = FoldedNetwork(program)
    generator = torch.Generator().manual_seed(0)

    inputs = {}
    chunks = original.chunks(samples)
    for layer in original.sweep(chunks):
        if layer.groups == 1 and unknowns(layer, original) <= MAX_UNKNOWNS:
            sums = RunningSums(layer.has_offset)
            places = choose_places(layer, unknowns(layer, original), count(samples), generator)
            if layer.name not in readers:
                needed = ROUGH_ROWS_PER_UNKNOWN * unknowns(layer, original) // (places.shape[1] * program.chunk) + 1
                places = places[: needed * program.chunk]
            for values, here in zip(chunks, places.split(program.chunk), strict=False):
                x = by_group(patches_at(layer, values[layer.input], here), 1)
                sums.add(x, x[:, :, :0])
            inputs[layer.name] = sums.statistics()
        for values in chunks:
            original.advance(layer, values)

    input_variances, moments, targets = {}, {}, {}
    matching_samples = take(samples, slice(matching))
    chunks = original.chunks(matching_samples)
    for layer in original.sweep(chunks):
        if layer.name in readers:
            input_variances[layer.name] = measure_moments(layer, [values[layer.input] for values in chunks]).variance
        branches = [original.branch(layer, values) for values in chunks]
        moments[layer.name] = measure_moments(layer, branches)
        sums_after = [original.advance(layer, values, branch) for values, branch in zip(chunks, branches, strict=True)]
        if layer.name in inputs:
            places = choose_places(layer, unknowns(layer, original) // 4, count(matching_samples), generator)
            targets[layer.name] = places, rows_at(layer, torch.cat(sums_after), places)
    return Calibration(samples, matching_samples, inputs, input_variances, moments, targets)
