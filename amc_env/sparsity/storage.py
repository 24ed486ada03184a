"""Sparse weights in files: a bit for each weight beside the non-zero values, or PyTorch's CSR and BSR tensors."""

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
    packed = {name: tensor for name, tensor in state.items() if name not in names}
    for name in names:
        kept = state[name].flatten() != 0
        packed |= {name + VALUES: state[name].flatten()[kept], name + BITS: torch.from_numpy(np.packbits(kept.numpy()))}
    return packed


def unpack(packed: Mapping[str, Tensor], shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    state = dict(packed)
    for name, shape in shapes.items():
        values, bits = state.pop(name + VALUES), np.unpackbits(state.pop(name + BITS).numpy())
        kept = torch.from_numpy(bits[: math.prod(shape)]).bool().view(shape)
        if len(values) != kept.sum():
            raise ValueError(f"{name} has another number of values than of bits")
        state[name] = values.new_zeros(shape).masked_scatter_(kept, values)
    return state


def as_compressed(weight: Tensor, blocks: Pattern | None) -> Tensor:
    """The weight as outputs x the rest: in CSR or, padded with zeros to whole `blocks`, in BSR."""
    matrix = weight.flatten(1)
    with warnings.catch_warnings(action="ignore"):  # that they are in beta
        if blocks is None:
            return matrix.to_sparse_csr()
        size = min(blocks.rows, matrix.shape[0]), min(blocks.columns, matrix.shape[1])
        return F.pad(matrix, (0, -matrix.shape[1] % size[1], 0, -matrix.shape[0] % size[0])).to_sparse_bsr(size)
