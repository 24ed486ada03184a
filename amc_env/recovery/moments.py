"""Moment matching, for a layer that least squares cannot refit: restore each output's mean and variance."""

import torch
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.graph.layers import Layer
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.patches import all_rows
from amc_env.surgery.folding import Affine, Moments, per_output

# The cap on an output's gain. One that has lost nearly all its variance is noise, which more gain would only amplify.
MAX_GAIN = 4.0


def measure_moments(forward: LayerwisePass, layer: Layer, values: list[Tensor]) -> Moments:
    """Each channel's mean and variance over all samples and real positions. `values` has a tensor for each chunk."""
    rows, valid = [all_rows(layer, each) for each in values], forward.valid(layer)
    if valid is not None and valid.numel() == sum(map(len, rows)):  # a strided layer's input has other positions
        masks = to_device_of(valid.flatten(), rows[0]).split(list(map(len, rows)))
        rows = [part[mask] for part, mask in zip(rows, masks, strict=True)]
    count = sum(map(len, rows))
    mean = torch.stack([part.sum(0) for part in rows]).sum(0) / count
    return Moments(mean, torch.stack([(part - mean).square_().sum(0) for part in rows]).sum(0) / count)


def advance_and_measure_(forward: LayerwisePass, layer: Layer) -> Moments:
    """Advance `forward` past the layer, and return the moments of its outputs before the residual sum."""
    branches = [chunk.branch(layer) for chunk in forward.chunks]
    moments = measure_moments(forward, layer, branches)
    for chunk, branch in zip(forward.chunks, branches, strict=True):
        chunk.finish_(layer, branch)
    return moments


def match_moments_(forward: LayerwisePass, layer: Layer, original: Moments) -> Moments:
    """Rescale the layer in `forward`'s network, advance `forward` past it, and return the layer's new moments.

    Each output y becomes g y + s, with g = min(sqrt(original variance / variance), MAX_GAIN) and
    s = original mean - g mean. A layer with neither a bias nor a BatchNorm cannot store s, and is not rescaled.
    """
    network = forward.network
    network.mask_by_magnitude(layer)
    branches = [chunk.branch(layer) for chunk in forward.chunks]
    now, outputs = measure_moments(forward, layer, branches), network.program.layer_channels(layer).outputs
    mean, variance = (network.selection.take(outputs, values) for values in (original.mean, original.variance))
    gain = ((variance + 1e-12) / (now.variance + 1e-12)).sqrt().clamp(max=MAX_GAIN)
    shift = mean - gain * now.mean
    if not layer.has_offset:
        gain, shift = torch.ones_like(gain), torch.zeros_like(shift)
    affine = network.weights[layer.name]
    network.assign(layer, Affine(affine.weight * per_output(gain, affine.weight), affine.bias * gain + shift))
    spatial = (1,) * (affine.weight.ndim - 2)
    for chunk, branch in zip(forward.chunks, branches, strict=True):
        chunk.finish_(layer, branch.mul_(gain.view(-1, *spatial)).add_(shift.view(-1, *spatial)))
    return Moments(gain * now.mean + shift, gain.square() * now.variance)
