"""Finds the sparse weight matrix whose outputs on a layer's inputs are nearest to those of a dense one.

With G the inputs' damped Gram matrix and W* the dense solution, the reconstruction error of a matrix W is
trace((W - W*)' G (W - W*)). Matrices are groups x fan-in x outputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from amc_env.sparsity.masks import cubic_count

# Maps (matrix, count) to the mask that keeps at most `count` entries, chosen by magnitude.
MaskChooser = Callable[[Tensor, int], Tensor]
# Pairs of (ADMM penalty p, iterations). A small penalty lets the mask change, and a large one makes it converge.
PENALTIES = ((0.1, 8), (0.3, 8), (1.0, 4))
# The number of kept entries falls to its final value over this many iterations.
GROWING_STEPS = 12
SOLVING_STEPS = 12


def admm_mask(gram: Tensor, dense: Tensor, choose: MaskChooser, max_nonzero: int) -> tuple[Tensor, Tensor]:
    """A mask of at most `max_nonzero` entries with a low reconstruction error, and a matrix with that mask.

    This is ADMM (Boža, 2024), on inputs scaled to unit variance. W is `unmasked`, Z is `sparse`, and U is `dual`:

        Z = the largest entries of W + U
        U = U + W - Z
        W = (G + p I)^-1 (G W* + p (Z - U))

    Unlike magnitude pruning, it judges each entry after the others have been adjusted to compensate for those removed.
    """
    scale = gram.diagonal(dim1=1, dim2=2).sqrt()[..., None]
    gram, unmasked = gram / scale / scale.mT, dense * scale
    dense_rhs, dual, step = gram @ unmasked, torch.zeros_like(unmasked), 0
    for penalty, steps in PENALTIES:
        shifted = gram.clone()
        shifted.diagonal(dim1=1, dim2=2).add_(penalty)
        factor = torch.linalg.cholesky_ex(shifted)[0]
        dual /= penalty
        for _ in range(steps):
            step += 1
            proposal = unmasked + dual
            mask = choose(proposal, cubic_count(dense.numel(), max_nonzero, step / GROWING_STEPS))
            sparse = proposal * mask
            dual = proposal - sparse
            half = torch.linalg.solve_triangular(factor, dense_rhs + penalty * (sparse - dual), upper=False)
            unmasked = torch.linalg.solve_triangular(factor.mT, half, upper=True)
        dual *= penalty
    return mask, sparse / scale


def solve_masked(gram: Tensor, damping: Tensor, mask: Tensor, rhs: Tensor, steps: int = SOLVING_STEPS) -> Tensor:
    """Approximately solve (G + d I) W = `rhs` on the entries in `mask`, with W = 0 elsewhere. d is the `damping`.

    It runs `steps` iterations of conjugate gradients, with a Jacobi preconditioner, for each output independently.
    """
    preconditioner = mask / (gram.diagonal(dim1=1, dim2=2)[..., None] + damping)
    solution, residual = torch.zeros_like(rhs), rhs * mask
    direction = residual * preconditioner
    residual_norm = (residual * direction).sum(1, keepdim=True)
    for _ in range(steps):
        product = torch.baddbmm(damping * direction, gram, direction).mul_(mask)
        step_size = residual_norm / (direction * product).sum(1, keepdim=True).clamp_min(1e-30)
        solution.addcmul_(step_size, direction)
        preconditioned = residual.addcmul_(step_size, product, value=-1) * preconditioner
        previous, residual_norm = residual_norm, (residual * preconditioned).sum(1, keepdim=True)
        direction = preconditioned.addcmul_(residual_norm / previous.clamp_min(1e-30), direction)
    return solution
