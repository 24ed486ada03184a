"""A layer and its BatchNorm as one weight and one bias, and the way back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.graph.layers import Layer, Norm

# Weights this far below a layer's largest are leftovers of weight decay. Their products are subnormal,
# which some processors compute a hundred times more slowly.
NEGLIGIBLE_WEIGHT = 1e-12
# A norm's scale this far below its largest cannot be divided by.
NEGLIGIBLE_SCALE = 1e-3


@dataclass(frozen=True)
class Affine:
    """`weight` is outputs x inputs x kernel, as in a plain convolution; `bias` has one value an output."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Moments:
    """The mean and variance of each of a layer's outputs."""

    mean: Tensor
    variance: Tensor


def per_output(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def swap_layout(layer: Layer, weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight as that of the plain one that it equals, and back. Others stay as they are."""
    if not (layer.window and layer.window.transposed):
        return weight
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))


def fold(layer: Layer, state: Mapping[str, Tensor], groups: int) -> Affine:
    """W' = s W and b' = s (b - mean) + beta, where s = gamma / sqrt(variance + eps)."""
    weight = swap_layout(layer, state[layer.weight], groups)
    bias = state[layer.bias] if layer.bias else weight.new_zeros(len(weight))
    if norm := layer.norm:
        scale = _scale(norm, state)
        weight = weight * per_output(scale, weight)
        bias = scale * (bias - state[norm.running_mean]) + (state[norm.bias] if norm.bias else 0)
    return Affine(_flush(weight), _flush(bias))


def unfold(layer: Layer, affine: Affine, moments: Moments, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The layer's new state, which folds to `affine` once its weight has been through `swap_layout`.

    A BatchNorm's statistics become the true ones, so that the first training step sees the same network.
    """
    norm = layer.norm
    if norm is None:
        return {layer.weight: _flush(affine.weight)} | ({layer.bias: affine.bias} if layer.bias else {})
    scale = _scale(norm, state)
    bias = state[layer.bias] if layer.bias else 0
    if norm.weight is None or norm.bias is None:
        shift = affine.bias - (state[norm.bias] if norm.bias else 0)
        weight = affine.weight / per_output(scale, affine.weight)
        return {
            layer.weight: _flush(weight.nan_to_num(0, 0, 0)),
            norm.running_mean: (bias - shift / scale).nan_to_num(0, 0, 0),
        }
    largest = float(scale.abs().max()) or 1.0
    scale = torch.where(scale.abs() > NEGLIGIBLE_SCALE * largest, scale, largest)
    variance = moments.variance / scale.square()
    return {
        layer.weight: _flush(affine.weight / per_output(scale, affine.weight)),
        norm.running_mean: (moments.mean - affine.bias) / scale + bias,
        norm.running_var: variance,
        norm.weight: scale * (variance + norm.eps).sqrt(),
        norm.bias: moments.mean,
    }


def _scale(norm: Norm, state: Mapping[str, Tensor]) -> Tensor:
    scale = (state[norm.running_var] + norm.eps).rsqrt()
    return scale * state[norm.weight] if norm.weight else scale


def _flush(values: Tensor) -> Tensor:
    return values.masked_fill(values.abs() < NEGLIGIBLE_WEIGHT * values.abs().max(), 0)
