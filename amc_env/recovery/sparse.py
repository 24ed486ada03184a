"""A layer's least-squares fit under a limit on its non-zero weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from amc_env.recovery.patches import as_matrix, as_weight
from amc_env.sparsity.admm import SOLVING_STEPS, admm_mask, solve_masked
from amc_env.sparsity.masks import best_blocks
from amc_env.sparsity.pattern import Pattern


def sparsify(
    gram: Tensor, damping: Tensor, dense: Tensor, original: Tensor, pattern: Pattern, nonzero: int
) -> tuple[Tensor, Tensor]:
    """A matrix W with at most `nonzero` weights in `pattern`, and its mask.

    W approximately minimises trace((W - dense)' (G + d I) (W - dense)), where G is `gram` and d is `damping`. With the
    pooling "fit", ADMM chooses the mask. Otherwise the magnitudes of `original`, the layer's folded weight, choose it.
    """

    def choose(matrix: Tensor, count: int) -> Tensor:
        return as_matrix(best_blocks(as_weight(matrix, original.shape), pattern, count), len(gram))

    if pattern.pooling == "fit":
        damped = gram + damping * torch.eye(gram.shape[1], device=gram.device)
        mask, matrix = admm_mask(damped, dense, choose, nonzero)
    else:
        mask = as_matrix(best_blocks(original, pattern, nonzero), len(gram))
        matrix = dense * mask
    residual = torch.baddbmm(damping * (dense - matrix), gram, dense - matrix)
    return matrix + solve_masked(gram, damping, mask, residual, 2 * SOLVING_STEPS), mask


def masked_solver(gram: Tensor, damping: Tensor, mask: Tensor) -> Callable[[Tensor], Tensor]:
    return partial(solve_masked, gram, damping, mask)
