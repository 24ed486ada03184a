"""A layer's linear fit when only some of its weights may stay."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from amc_env.recovery.patches import as_matrix, as_weight
from amc_env.sparsity.admm import SOLVING_STEPS, admm_mask, solve_masked
from amc_env.sparsity.masks import best_blocks
from amc_env.sparsity.pattern import Pattern


def sparsify(
    gram: Tensor, damping: Tensor, dense: Tensor, original: Tensor, pattern: Pattern, most: int
) -> tuple[Tensor, Tensor]:
    """The matrix of `most` weights that is nearest to the `dense` solution, and its mask.

    `original` is the layer's folded weight, whose magnitudes decide unless the pooling is "fit".
    """

    def choose(matrix: Tensor, count: int) -> Tensor:
        return as_matrix(best_blocks(as_weight(matrix, original.shape), pattern, count), len(gram))

    if pattern.pooling == "fit":
        damped = gram + damping * torch.eye(gram.shape[1], device=gram.device)
        mask, matrix = admm_mask(damped, dense, choose, most)
    else:
        mask = as_matrix(best_blocks(original, pattern, most), len(gram))
        matrix = dense * mask
    shortfall = torch.baddbmm(damping * (dense - matrix), gram, dense - matrix)
    return matrix + solve_masked(gram, damping, mask, shortfall, 2 * SOLVING_STEPS), mask


def masked_solver(gram: Tensor, damping: Tensor, mask: Tensor) -> Callable[[Tensor], Tensor]:
    return partial(solve_masked, gram, damping, mask)
