"""Damped least squares (ridge regression) from running sums.

G is the Gram matrix E[x x'], C is E[x y'] and d is the damping. Every matrix has a leading axis for a convolution's
groups.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Above this fan-in, X'X takes too much memory and time, and a layer is solved by `solve_wide` instead.
MAX_FAN_IN = 4608
MIN_DAMPING = 1e-4
# The damping grows by this times fan-in / rows, so that a fit on few samples stays near the original weights.
SCARCITY_DAMPING = 0.5
# With rows / fan-in below this, `refine` would overfit. The full refit then skips it, and the proxy refit damps it.
AMPLE_ROWS_PER_WEIGHT = 4
# A layer with one row for each sample, such as a classifier, has few rows. If it has at most `MAX_VALIDATED_ROWS`, its
# damping is multiplied by the best of `BOOSTS`.
MAX_VALIDATED_ROWS = 2560
BOOSTS = (1, 3, 10, 30, 100, 300, 1000, 10_000)
GRAM_BLOCK = 192
CHOLESKY_ATTEMPTS = 3


@dataclass(frozen=True)
class Statistics:
    """`gram` is E[x x'] and `cross` is E[x y'], about the means if `centred`, else about zero."""

    gram: Tensor
    cross: Tensor
    x_mean: Tensor
    y_mean: Tensor
    rows: int
    centred: bool


class RunningSums:
    """Accumulates `Statistics` in float32. x is shifted by the first chunk's mean, to avoid cancellation errors."""

    def __init__(self, centred: bool) -> None:
        self._centred = centred
        self._rows = 0
        self._weight: Tensor | int = 0

    def add(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        """`x` is groups x rows x fan-in; `y` is groups x rows x outputs; `weights` is a column for the rows."""
        groups, rows, fan_in = x.shape
        if not self._rows:
            self._origin = x.mean(1, keepdim=True) * self._centred
            self._xx = x.new_zeros(groups, fan_in, fan_in)
            self._xy = x.new_zeros(groups, fan_in, y.shape[2])
            self._x, self._y = x.new_zeros(groups, 1, fan_in), x.new_zeros(groups, 1, y.shape[2])
        x = x - self._origin
        weighted = x if weights is None else x * weights
        # X'X is symmetric, so only the blocks on and above the diagonal are computed.
        for start in range(0, fan_in, GRAM_BLOCK):
            stop = start + GRAM_BLOCK
            self._xx[:, start:stop, start:] += weighted[:, :, start:stop].mT @ x[:, :, start:]
        self._xy += weighted.mT @ y
        self._x += weighted.sum(1, keepdim=True)
        self._y += (y if weights is None else y * weights).sum(1, keepdim=True)
        self._rows += rows
        self._weight = self._weight + (rows if weights is None else weights.sum())

    def merge_(self, other: "RunningSums") -> None:
        """Add the sums of other rows, which were shifted by another origin."""
        shift = other._origin - self._origin
        x = other._x + other._weight * shift
        self._xx += other._xx + shift.mT @ x + other._x.mT @ shift
        self._xy += other._xy + shift.mT @ other._y
        self._x += x
        self._y += other._y
        self._rows, self._weight = self._rows + other._rows, self._weight + other._weight

    def statistics(self) -> Statistics:
        x_mean, y_mean = self._x / self._weight, self._y / self._weight
        gram = (self._xx.triu() + self._xx.triu(1).mT) / self._weight
        cross = self._xy / self._weight
        if self._centred:
            gram -= x_mean.mT @ x_mean
            cross -= x_mean.mT @ y_mean
        return Statistics(gram, cross, x_mean + self._origin, y_mean, self._rows, self._centred)


def damping_for(gram: Tensor, rows: int) -> Tensor:
    """For each group, d = (MIN_DAMPING + SCARCITY_DAMPING * fan-in / rows) * mean(diag(G))."""
    scale = gram.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)[..., None]
    scale = torch.where(scale > 1e-20, scale, 1.0)  # a constant input: any damping keeps the old weights
    return (MIN_DAMPING + SCARCITY_DAMPING * gram.shape[-1] / rows) * scale


def cross_validated_boost(x: Tensor, residual: Tensor) -> float:
    """The one of `BOOSTS` by which to multiply the damping, for a ridge regression of `residual` on `x`.

    Both are centred. Generalised cross-validation (Golub et al., 1979) minimises |r - Hr|^2 / (n - 1 - trace(H))^2,
    where H = X (X'X + n d I)^-1 X' and X has n rows.
    """
    rows, fan_in = x.shape[1:]
    x, residual = x[0], residual[0]
    eigenvalues, vectors = torch.linalg.eigh((x @ x.T if rows <= fan_in else x.T @ x).cpu().double() / rows)
    eigenvalues = eigenvalues.clamp_min(1e-7 * eigenvalues[-1] + 1e-30)
    projected = (vectors.T @ (residual if rows <= fan_in else x.T @ residual).cpu().double()).square().sum(1)
    energies = projected if rows <= fan_in else projected / (rows * eigenvalues)
    usual = (MIN_DAMPING + SCARCITY_DAMPING * fan_in / rows) * eigenvalues.sum() / fan_in
    damping = torch.tensor(BOOSTS)[:, None] * usual
    fitted = eigenvalues / (eigenvalues + damping)
    errors = residual.square().sum().cpu() - (energies * fitted * (2 - fitted)).sum(1)
    return BOOSTS[int((errors / (rows - 1 - fitted.sum(1)).clamp_min(1e-3).square()).argmin())]


def damped_cholesky(
    gram: Tensor, rows: int, dtype: torch.dtype = torch.float64, boost: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of G + d I, and d, which is `boost` times `damping_for`.

    Where the factorisation fails, it is tried again with 100 d.
    """
    dtype = torch.float32 if gram.is_mps else dtype  # MPS has no float64
    damping = boost * damping_for(gram, rows)[..., 0]
    for attempt in range(CHOLESKY_ATTEMPTS):  # float32 sums can leave G slightly indefinite
        damped = gram.to(dtype, copy=True)
        damped.diagonal(dim1=-2, dim2=-1).add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        # Reading `failed` on a GPU would force a synchronisation, so a GPU always makes every attempt.
        if not failed.any() if gram.is_cpu else attempt == CHOLESKY_ATTEMPTS - 1:
            return factor, damping[..., None]
        damping = torch.where(failed[..., None] > 0, 100 * damping, damping)
    raise FloatingPointError("a layer's input statistics are not finite")


def solve_factored(factor: Tensor, right: Tensor) -> Tensor:
    """Equivalent to `torch.cholesky_solve`, but faster, because it does not copy the factor."""
    half = torch.linalg.solve_triangular(factor, right.to(factor.dtype), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).float()


def solve(statistics: Statistics, start: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The W and b that minimise E|y - W'x - b|^2 + d |W - start|^2, given the `factor` of G + d I.

    W = start + (G + d I)^-1 (C - G start), and b = E[y] - W' E[x].
    """
    matrix = start + solve_factored(factor, statistics.cross - statistics.gram @ start)
    bias = (statistics.y_mean - statistics.x_mean @ matrix) * statistics.centred
    return matrix, bias.flatten()
