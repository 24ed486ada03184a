"""The sparse matrix that is nearest to a dense one, as a layer's inputs see it.

With G the inputs' damped Gram matrix and W* the dense solution, a matrix W loses trace((W - W*)' G (W - W*)) of the
fit. Matrices are groups x unknowns x outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from amc_env.sparsity.masks import cubic_count

# The mask that keeps so many of a matrix's entries, by their magnitudes.
Choice = Callable[[Tensor, int], Tensor]
# For each penalty of the splitting, its steps. A weak one lets the mask move, and a strong one settles it.
PENALTIES = ((0.1, 8), (0.3, 8), (1.0, 4))
GROWING_STEPS = 12
SOLVING_STEPS = 12


def admm_mask(gram: Tensor, dense: Tensor, choose: Choice, most: int) -> tuple[Tensor, Tensor]:
    """A mask of `most` entries that loses little fit, and a matrix within it, by ADMM (Boža, 2024).

    With the inputs scaled to one variance, each step sets Z to the largest entries of W + U, U to U + W - Z, and W to
    (G + p I)^-1 (G W* + p (Z - U)). So an entry is judged after the others have had the chance to stand in for it.
    """
    scale = gram.diagonal(dim1=1, dim2=2).sqrt()[..., None]
    gram, free = gram / scale / scale.mT, dense * scale
    pull, debt, step = gram @ free, torch.zeros_like(free), 0
    for penalty, steps in PENALTIES:
        shifted = gram.clone()
        shifted.diagonal(dim1=1, dim2=2).add_(penalty)
        factor = torch.linalg.cholesky_ex(shifted)[0]
        debt /= penalty
        for _ in range(steps):
            step += 1
            wanted = free + debt
            mask = choose(wanted, cubic_count(dense.numel(), most, step / GROWING_STEPS))
            sparse = wanted * mask
            debt = wanted - sparse
            half = torch.linalg.solve_triangular(factor, pull + penalty * (sparse - debt), upper=False)
            free = torch.linalg.solve_triangular(factor.mT, half, upper=True)
        debt *= penalty
    return mask, sparse / scale


def solve_masked(gram: Tensor, damping: Tensor, mask: Tensor, right: Tensor, steps: int = SOLVING_STEPS) -> Tensor:
    """Nearly the W within `mask` for which (G + d I) W = `right` there, by conjugate gradients on each output."""
    scale = mask / (gram.diagonal(dim1=1, dim2=2)[..., None] + damping)
    solution, left = torch.zeros_like(right), right * mask
    direction = left * scale
    gain = (left * direction).sum(1, keepdim=True)
    for _ in range(steps):
        image = torch.baddbmm(damping * direction, gram, direction).mul_(mask)
        length = gain / (direction * image).sum(1, keepdim=True).clamp_min(1e-30)
        solution.addcmul_(length, direction)
        scaled = left.addcmul_(length, image, value=-1) * scale
        previous, gain = gain, (left * scaled).sum(1, keepdim=True)
        direction = scaled.addcmul_(gain / previous.clamp_min(1e-30), direction)
    return solution
