"""Chooses sparsity masks by magnitude. Weights are given in their own shape, and treated as outputs x fan-in."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.sparsity.pattern import Pattern

# The decay of the moving average that `gradual_mask` keeps of its threshold.
THRESHOLD_DECAY = 0.5


def block_scores(weight: Tensor, pattern: Pattern) -> Tensor:
    """A score for each block: the mean or maximum of its magnitudes or, for "fit", their root mean square.

    Under 2:4 each weight is its own block, and the two largest of every four get an infinite score.
    """
    magnitudes = weight.detach().flatten(1).abs()
    if pattern.is_two_of_four:
        fours = F.pad(magnitudes, (0, -magnitudes.shape[1] % 4), value=-1).unflatten(1, (-1, 4))
        return fours.scatter(2, fours.topk(2).indices, math.inf).flatten(1)[:, : magnitudes.shape[1]]
    if pattern.rows == pattern.columns == 1:
        return magnitudes
    if pattern.pooling == "max":
        return _in_blocks(magnitudes, pattern).amax(3).amax(1)
    power = 2 if pattern.pooling == "fit" else 1
    return (_in_blocks(magnitudes**power, pattern).sum(3).sum(1) / _block_sizes(weight, pattern)) ** (1 / power)


def best_blocks(weight: Tensor, pattern: Pattern, max_nonzero: int) -> Tensor:
    """A mask of the highest-scoring blocks, with at most `max_nonzero` weights in total."""
    scores, size = block_scores(weight, pattern), pattern.rows * pattern.columns
    flat, kept = scores.flatten(), torch.zeros_like(scores, dtype=torch.bool).flatten()
    if scores.numel() * size == weight.numel():
        kept.index_fill_(0, flat.topk(min(max_nonzero // size, len(flat)), sorted=False).indices, True)
    else:
        order = flat.argsort(descending=True, stable=True)
        kept.scatter_(0, order, _block_sizes(weight, pattern).flatten()[order].cumsum(0) <= max_nonzero)
    return _expand_blocks(kept.view(scores.shape), weight, pattern)


def cubic_count(initial: int, final: int, progress: float) -> int:
    """The weights kept on the schedule of Zhu and Gupta (2017): final + (initial - final) (1 - progress)^3."""
    return final + round((initial - final) * (1 - min(progress, 1)) ** 3)


def gradual_mask(weight: Tensor, pattern: Pattern, count: int, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """One update of gradual pruning: the mask of the blocks that score above the new threshold, and that threshold.

    new threshold = d * `threshold` + (1 - d) * s, where s is the cut-off score that would keep `count` weights, and d
    is `THRESHOLD_DECAY`.
    """
    scores = block_scores(weight, pattern)
    removed = max(scores.numel() - math.ceil(scores.numel() * count / weight.numel()), 1)
    # Under 2:4 half the scores are infinite. A layer with a dead filter keeps fewer than half its weights, so infinite
    # scores must be ignored here, or the threshold would become infinite.
    threshold = torch.lerp(
        scores.flatten().sort().values[:removed].nan_to_num(posinf=0).max(), threshold, THRESHOLD_DECAY
    )
    return _expand_blocks(scores > threshold, weight, pattern), threshold


def _in_blocks(matrix: Tensor, pattern: Pattern) -> Tensor:
    """The matrix, zero-padded to whole blocks, as block rows x rows x block columns x columns."""
    rows, columns = min(pattern.rows, matrix.shape[0]), min(pattern.columns, matrix.shape[1])
    padded = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _block_sizes(weight: Tensor, pattern: Pattern) -> Tensor:
    """The number of weights in each block. Blocks at the edges may be smaller."""
    return _in_blocks(torch.ones_like(weight, dtype=torch.long).flatten(1), pattern).sum((1, 3))


def _expand_blocks(kept: Tensor, weight: Tensor, pattern: Pattern) -> Tensor:
    """A mask with one entry for each block, expanded to the shape of `weight`."""
    if pattern.rows > 1:
        kept = kept.index_select(0, torch.arange(len(weight), device=kept.device) // pattern.rows)
    if pattern.columns > 1:
        kept = kept.index_select(1, torch.arange(weight[0].numel(), device=kept.device) // pattern.columns)
    return kept.reshape(weight.shape)
