"""From a weight to a mask. Each function takes the weight in its own shape, and flattens it to outputs x the rest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.sparsity.pattern import Pattern

# How much of its last value a growing mask's threshold keeps at each update.
THRESHOLD_DECAY = 0.5


def block_scores(weight: Tensor, pattern: Pattern) -> Tensor:
    """A score for each block: the mean or maximum of its magnitudes or, for "fit", their root mean square.

    Under 2:4 each weight is its own block, and the two largest of every four score infinitely.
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
    return (_in_blocks(magnitudes**power, pattern).sum(3).sum(1) / _sizes(weight, pattern)) ** (1 / power)


def best_blocks(weight: Tensor, pattern: Pattern, most: int) -> Tensor:
    """A mask of the best blocks that hold no more than `most` weights together."""
    scores, size = block_scores(weight, pattern), pattern.rows * pattern.columns
    flat, kept = scores.flatten(), torch.zeros_like(scores, dtype=torch.bool).flatten()
    if scores.numel() * size == weight.numel():
        kept.index_fill_(0, flat.topk(min(most // size, len(flat)), sorted=False).indices, True)
    else:
        order = flat.argsort(descending=True, stable=True)
        kept.scatter_(0, order, _sizes(weight, pattern).flatten()[order].cumsum(0) <= most)
    return _spread(kept.view(scores.shape), weight, pattern)


def cubic_count(whole: int, last: int, progress: float) -> int:
    """The weights left on the schedule of Zhu and Gupta (2017): last + (whole - last) (1 - progress)^3."""
    return last + round((whole - last) * (1 - min(progress, 1)) ** 3)


def grown_mask(weight: Tensor, pattern: Pattern, most: int, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks above a threshold, and that threshold: a moving average of the score that would leave `most`."""
    scores = block_scores(weight, pattern)
    going = max(scores.numel() - math.ceil(scores.numel() * most / weight.numel()), 1)
    # Under 2:4 half the scores are infinite, and a layer with a dead filter ends with fewer than half.
    threshold = torch.lerp(
        scores.flatten().sort().values[:going].nan_to_num(posinf=0).max(), threshold, THRESHOLD_DECAY
    )
    return _spread(scores > threshold, weight, pattern), threshold


def _in_blocks(matrix: Tensor, pattern: Pattern) -> Tensor:
    """As blocks down x rows x blocks across x columns, with zeros beyond the edges."""
    rows, columns = min(pattern.rows, matrix.shape[0]), min(pattern.columns, matrix.shape[1])
    padded = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _sizes(weight: Tensor, pattern: Pattern) -> Tensor:
    return _in_blocks(torch.ones_like(weight, dtype=torch.long).flatten(1), pattern).sum((1, 3))


def _spread(kept: Tensor, weight: Tensor, pattern: Pattern) -> Tensor:
    if pattern.rows > 1:
        kept = kept.index_select(0, torch.arange(len(weight), device=kept.device) // pattern.rows)
    if pattern.columns > 1:
        kept = kept.index_select(1, torch.arange(weight[0].numel(), device=kept.device) // pattern.columns)
    return kept.reshape(weight.shape)
