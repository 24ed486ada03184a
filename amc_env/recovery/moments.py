"""The cheapest repair of a layer: give each output the mean and variance that it had in the original."""

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.recovery.patches import all_rows
from amc_env.surgery.folded import FoldedNetwork, Values
from amc_env.surgery.folding import Affine, Moments, per_output

# An output that has lost nearly all its variance is noise, which rescaling would only amplify.
MAX_GAIN = 4.0


def measure_moments(layer: Layer, outputs: list[Tensor]) -> Moments:
    """Over all samples and places."""
    rows = [all_rows(layer, output) for output in outputs]
    count = sum(map(len, rows))
    mean = torch.stack([part.sum(0) for part in rows]).sum(0) / count
    return Moments(mean, torch.stack([(part - mean).square_().sum(0) for part in rows]).sum(0) / count)


def match_moments(network: FoldedNetwork, layer: Layer, chunks: list[Values], original: Moments) -> Moments:
    """Scale and shift the layer's outputs to the original's moments, run it, and return its new moments."""
    network.mask_by_magnitude(layer)
    branches = [network.branch(layer, values) for values in chunks]
    now = measure_moments(layer, branches)
    mean, variance = (
        network.selection.take(network.program.layer_channels(layer).outputs, t)
        for t in (original.mean, original.variance)
    )
    gain = ((variance + 1e-12) / (now.variance + 1e-12)).sqrt().clamp(max=MAX_GAIN)
    shift = mean - gain * now.mean
    if not layer.has_offset:
        gain, shift = torch.ones_like(gain), torch.zeros_like(shift)
    affine = network.weights[layer.name]
    network.assign(layer, Affine(affine.weight * per_output(gain, affine.weight), affine.bias * gain + shift))
    spatial = (1,) * (affine.weight.ndim - 2)
    for values, branch in zip(chunks, branches, strict=True):
        network.advance(layer, values, branch.mul_(gain.view(-1, *spatial)).add_(shift.view(-1, *spatial)))
    return Moments(gain * now.mean + shift, gain.square() * now.variance)
