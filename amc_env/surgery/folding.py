"""Folds a BatchNorm into the weight and bias of the layer before it, and unfolds it again."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.graph.layers import Layer, Norm

# Weight decay leaves tiny weights, whose products are subnormal floats, which some processors compute a hundred times
# more slowly. So folding zeroes the weights below this share of a layer's largest. Timing and fine-tuning zero those
# whose absolute value is below it.
NEGLIGIBLE_WEIGHT = 1e-12
# A BatchNorm scale below this share of the largest is too small to divide by, so `unfold` uses the largest instead.
NEGLIGIBLE_SCALE = 1e-3


@dataclass(frozen=True)
class Affine:
    """`weight` is outputs x inputs x kernel, as in a plain convolution. `bias` has one value for each output.

    Both may be the trace's own tensors, so they are never changed in place.
    """

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Moments:
    """The mean and variance of each of a layer's outputs."""

    mean: Tensor
    variance: Tensor


def per_output(values: Tensor, weight: Tensor) -> Tensor:
    """`values`, one for each output channel, shaped to broadcast against `weight`."""
    return values.view(-1, *[1] * (weight.ndim - 1))


def swap_layout(layer: Layer, weight: Tensor, groups: int) -> Tensor:
    """Convert a transposed convolution's weight to that of the equivalent plain convolution, or back.

    A Linear's weight that is stored as inputs x outputs is transposed. Any other is returned unchanged.
    """
    if layer.operation.kind == "linear_in_out":
        return weight.T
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
    return Affine(_zero_negligible(weight), _zero_negligible(bias))


def unfold(layer: Layer, affine: Affine, moments: Moments | None, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `fold`: the layer's tensors by name. The caller must still apply `swap_layout` to the weight.

    A BatchNorm with a weight and a bias gets running statistics that match `moments`, if they are given. The layer then
    computes the same in training mode, so fine-tuning starts from the refitted network.
    """
    norm = layer.norm
    if norm is None:
        return {layer.weight: _zero_negligible(affine.weight)} | ({layer.bias: affine.bias} if layer.bias else {})
    scale = _scale(norm, state)
    bias = state[layer.bias] if layer.bias else 0
    if norm.weight is None or norm.bias is None or moments is None:
        shift = affine.bias - (state[norm.bias] if norm.bias else 0)
        weight = affine.weight / per_output(scale, affine.weight)
        return {
            layer.weight: _zero_negligible(weight.nan_to_num(0, 0, 0)),
            norm.running_mean: (bias - shift / scale).nan_to_num(0, 0, 0),
        }
    largest = float(scale.abs().max()) or 1.0
    scale = torch.where(scale.abs() > NEGLIGIBLE_SCALE * largest, scale, largest)
    variance = moments.variance / scale.square()
    return {
        layer.weight: _zero_negligible(affine.weight / per_output(scale, affine.weight)),
        norm.running_mean: (moments.mean - affine.bias) / scale + bias,
        norm.running_var: variance,
        norm.weight: scale * (variance + norm.eps).sqrt(),
        norm.bias: moments.mean,
    }


def _scale(norm: Norm, state: Mapping[str, Tensor]) -> Tensor:
    scale = (state[norm.running_var] + norm.eps).rsqrt()
    return scale * state[norm.weight] if norm.weight else scale


def _zero_negligible(values: Tensor) -> Tensor:
    """Where there is nothing to zero, the result shares its memory with `values`. A copy would double a transformer."""
    sizes = values.abs()
    is_negligible = (sizes < NEGLIGIBLE_WEIGHT * sizes.max()) & (sizes > 0)
    if values.is_cpu and not is_negligible.any():  # on another device, asking would stall its queue
        return values.contiguous()
    return values.masked_fill(is_negligible, 0)
