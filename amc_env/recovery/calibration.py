"""One pass of the original network over the calibration samples, and what is remembered of it."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.recovery.least_squares import MAX_UNKNOWNS, RunningSums, Statistics
from amc_env.recovery.moments import measure_moments
from amc_env.recovery.patches import by_group, choose_places, patches_at
from amc_env.surgery.folded import FoldedNetwork, Program
from amc_env.surgery.folding import Moments

# A sweep holds every sample's live activations, and a refit holds two sweeps.
SWEEP_BYTES = 2**30
MATCHING_SAMPLES = 64


@dataclass(frozen=True)
class Calibration:
    """`inputs` describes what each layer that can lose inputs reads; `moments` is over `matching_samples`."""

    samples: Tensor
    matching_samples: Tensor
    inputs: dict[str, Statistics]
    moments: dict[str, Moments]


def unknowns(layer: Layer, network: FoldedNetwork) -> int:
    return network.weights[layer.name].weight[0].numel()


@torch.no_grad()
def calibrate(program: Program, samples: Tensor, readers: Collection[str]) -> Calibration:
    """`readers` names the layers whose inputs are to be described."""
    samples = samples[: max(SWEEP_BYTES // program.peak_sample_bytes(), 8)]
    original = FoldedNetwork(program)
    generator = torch.Generator().manual_seed(0)

    inputs = {}
    chunks = original.chunks(samples)
    for layer in original.sweep(chunks):
        if layer.name in readers and unknowns(layer, original) <= MAX_UNKNOWNS:
            sums = RunningSums(layer.has_offset)
            places = choose_places(layer, unknowns(layer, original), len(samples), generator)
            for values, here in zip(chunks, places.split(program.chunk), strict=True):
                x = by_group(patches_at(layer, values[layer.input], here), 1)
                sums.add(x, x[:, :, :0])
            inputs[layer.name] = sums.statistics()
        for values in chunks:
            original.advance(layer, values)

    moments = {}
    matching_samples = samples[:MATCHING_SAMPLES]
    chunks = original.chunks(matching_samples)
    for layer in original.sweep(chunks):
        branches = [original.branch(layer, values) for values in chunks]
        moments[layer.name] = measure_moments(layer, branches)
        for values, branch in zip(chunks, branches, strict=True):
            original.advance(layer, values, branch)
    return Calibration(samples, matching_samples, inputs, moments)
