"""File formats for sparse weights: the non-zero values with a bit mask, or PyTorch's CSR and BSR tensors."""

import math
import warnings
from collections.abc import Collection, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.sparsity.pattern import Pattern

VALUES, BITS = ":values", ":bits"


def pack(state: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """`state` with each tensor in `names` replaced by two: its non-zero values, and its bit mask."""
    packed = {name: tensor for name, tensor in state.items() if name not in names}
    for name in names:
        kept = state[name].flatten() != 0
        packed |= {name + VALUES: state[name].flatten()[kept], name + BITS: torch.from_numpy(np.packbits(kept.numpy()))}
    return packed


def unpack(packed: Mapping[str, Tensor], shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """The inverse of `pack`. `shapes` has the shape of each packed tensor."""
    state = dict(packed)
    for name, shape in shapes.items():
        values, bits = state.pop(name + VALUES), np.unpackbits(state.pop(name + BITS).numpy())
        kept = torch.from_numpy(bits[: math.prod(shape)]).bool().view(shape)
        if len(values) != kept.sum():
            raise ValueError(f"the number of values stored for {name} does not match its bit mask")
        state[name] = values.new_zeros(shape).masked_scatter_(kept, values)
    return state


def as_compressed(weight: Tensor, blocks: Pattern | None) -> Tensor:
    """The weight as an outputs x fan-in matrix: CSR or, with `blocks`, BSR that is zero-padded to whole blocks."""
    matrix = weight.flatten(1)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that these layouts are in beta
        if blocks is None:
            return matrix.to_sparse_csr()
        size = min(blocks.rows, matrix.shape[0]), min(blocks.columns, matrix.shape[1])
        return F.pad(matrix, (0, -matrix.shape[1] % size[1], 0, -matrix.shape[0] % size[0])).to_sparse_bsr(size)
