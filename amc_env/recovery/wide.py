"""Least squares for a layer whose fan-in is too large for X'X. It is solved in the dual, with the smaller XX'."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from amc_env.recovery.least_squares import damped_cholesky, solve_factored

# The rows are taken in blocks, each of which is fitted with the result of the earlier ones as its start.
BLOCK_ROWS = 4096
MAX_BLOCKS = 4


def wide_positions(positions: Tensor) -> Tensor:
    """As many of each sample's `positions` as the blocks have room for, and at least one."""
    return positions[:, : math.ceil(BLOCK_ROWS * MAX_BLOCKS / len(positions))]


def solve_wide(
    parts: Iterable[tuple[Tensor, Tensor]], start: Tensor, has_offset: bool, boost: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The weights W and bias of a ridge regression on `parts`, which are (x, y) as in `RunningSums.add`.

    For each block of n centred rows, W += X' (XX' + n d I)^-1 (Y - XW), where d is about `boost` times `damping_for`.
    """
    matrix, rows, x_sum, y_sum = start, 0, start.new_zeros(()), start.new_zeros(())
    for x, y in _blocks(parts):
        rows, x_sum, y_sum = rows + x.shape[1], x_sum + x.sum(1, keepdim=True), y_sum + y.sum(1, keepdim=True)
        x -= x.mean(1, keepdim=True) * has_offset
        residual = y - y.mean(1, keepdim=True) * has_offset - x @ matrix
        factor, _ = damped_cholesky(x @ x.mT, x.shape[1], torch.float32, boost)
        matrix = torch.baddbmm(matrix, x.mT, solve_factored(factor, residual))
    return matrix, ((y_sum - x_sum @ matrix) * has_offset / rows).flatten()


def _blocks(parts: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    xs, ys = list[Tensor](), list[Tensor]()
    for x, y in parts:
        for x_rows, y_rows in zip(x.split(BLOCK_ROWS, 1), y.split(BLOCK_ROWS, 1), strict=True):
            if sum(each.shape[1] for each in (*xs, x_rows)) > BLOCK_ROWS:
                yield torch.cat(xs, 1), torch.cat(ys, 1)
                xs, ys = [], []
            xs.append(x_rows)
            ys.append(y_rows)
    yield torch.cat(xs, 1), torch.cat(ys, 1)
