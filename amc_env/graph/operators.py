"""The families of ATen operators, by name."""

from typing import Any

import numpy as np


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


TRANSPOSED_CONVOLUTIONS = _names("conv_transpose1d conv_transpose2d conv_transpose3d")
CONVOLUTIONS = (*_names("conv1d conv2d conv3d"), *TRANSPOSED_CONVOLUTIONS)
LINEARS = _names("linear linear_in_out")
# The weights of these have the inputs along axis 0 and the outputs along axis 1.
INPUT_MAJOR = (*TRANSPOSED_CONVOLUTIONS, "linear_in_out")
ATTENTION = "scaled_dot_product_attention"
PRODUCTS = _names("matmul bmm baddbmm einsum")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
CHANNEL_NORMS = _names("batch_norm instance_norm")
NORM_STATE = _names("weight bias running_mean running_var")
ACTIVATIONS = _names("relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish softplus")
ELEMENTWISE = ACTIVATIONS + _names("""
    hardsigmoid sigmoid tanh softsign
    log_sigmoid threshold hardshrink softshrink clamp clamp_min clamp_max clip abs neg sign exp expm1 log log1p erf
    sin cos sqrt rsqrt square pow reciprocal floor ceil round nan_to_num add sub rsub mul div addcmul lerp maximum
    minimum where masked_fill gt ge lt le eq ne dropout feature_dropout alpha_dropout clone contiguous detach alias to
    _to_copy zeros_like ones_like expand_as
""")
POOLING = tuple(
    f"{prefix}{kind}_pool{rank}d" for prefix in ("", "adaptive_") for kind in ("max", "avg") for rank in (1, 2, 3)
)
RESAMPLING = _names("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
# Reshapes whose second argument is the new shape.
SIZED_RESHAPES = _names("view reshape _unsafe_view")
RESHAPES = (*SIZED_RESHAPES, *_names("flatten unflatten squeeze unsqueeze"))
PERMUTATIONS = _names("permute transpose swapaxes movedim t")
# These make a constant tensor of a given size.
FACTORIES = _names("zeros ones full new_zeros new_ones new_full")
SPLITS = _names("chunk split split_with_sizes")
# These reductions do not lock the channels that they reduce over, because their result stays similar when some
# channels are removed. Other reductions, such as `sum`, lock them.
STATISTICS = _names("mean var std amax amin linalg_vector_norm")


def axis_order(permutation: Any, rank: int) -> list[int]:
    """For each axis of the result of an operation among the `PERMUTATIONS`, the axis of its input."""
    # Permute a dummy array whose axis i has length i + 1. Its new shape shows where each axis went.
    probe = np.broadcast_to(0, range(1, rank + 1))
    move = {"permute": np.transpose, "movedim": np.moveaxis}.get(permutation.kind, np.swapaxes)
    arguments = permutation.args[1:] or (max(rank - 2, 0), -1)  # `t` and `mT` take none
    return [length - 1 for length in move(probe, *arguments).shape]  # type: ignore[operator]
