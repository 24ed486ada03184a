"""Backward elimination: one order of a group's channels that serves every width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.surgery.plan import interleave

# A group wider than this loses several channels a round, so that the rounds stay this few.
MAX_ROUNDS = 64


@dataclass
class Consumer:
    """A layer that reads the group, as a least-squares problem that `eliminate_` uses up.

    `inverse` is H, the inverse of its inputs' Gram matrix; `matrix` is W, unknowns x outputs; and
    `columns[c]` lists the unknowns that read channel c.
    """

    inverse: Tensor
    matrix: Tensor
    columns: Tensor

    def losses(self, channels: Tensor) -> Tensor:
        """The fit lost by removing each channel alone and refitting: trace(W_c' H_cc^-1 W_c)."""
        columns = self.columns[channels]
        rows = self.matrix[columns]
        blocks = self.inverse[columns[:, :, None], columns[:, None, :]]
        return (rows * torch.linalg.solve(blocks, rows)).sum((1, 2))

    def remove(self, channels: Tensor) -> float:
        """Refit without `channels`, as in Optimal Brain Surgeon (Hassibi and Stork, 1993); return the loss.

        With K = H_:c H_cc^-1, W becomes W - K W_c, and H becomes H - K H_c:.
        """
        columns = self.columns[channels].flatten()
        rows, band = self.matrix[columns], self.inverse[columns]
        correction = torch.linalg.solve(band[:, columns], rows)
        self.matrix.addmm_(band.T, correction, alpha=-1)
        self.inverse.addmm_(band.T, torch.linalg.solve(band[:, columns], band), alpha=-1)
        return float((rows * correction).sum())


@dataclass
class DiagonalConsumer:
    """A reader whose Gram matrix is not at hand, so that no channel is taken to stand in for another."""

    energies: Tensor

    def losses(self, channels: Tensor) -> Tensor:
        return self.energies[channels]

    def remove(self, channels: Tensor) -> float:
        return float(self.energies[channels].sum())


def eliminate_(
    consumers: Sequence[Consumer | DiagonalConsumer],
    width: int,
    scores: Tensor | None = None,
    parts: Tensor | None = None,
    step: int = 1,
) -> tuple[Tensor, Tensor]:
    """The channels from best to worst, and `losses[w]`, the fit lost by keeping only the first w.

    Each round removes what the readers miss least or, given `scores`, what scores lowest.
    At every multiple of `step`, each of the `parts` has lost the same share.
    """
    left = torch.arange(width)
    removed, increments = [], []
    per_round = step * -(-width // (step * MAX_ROUNDS))
    while len(left):
        values = torch.stack([r.losses(left) for r in consumers]).sum(0) if scores is None else scores[left]
        ranked = left[values.argsort(stable=True)]
        if parts is not None:
            ranked = interleave(ranked, parts, len(left) // step)
        going, left = ranked[:per_round], ranked[per_round:]
        loss = sum(consumer.remove(going) for consumer in consumers)
        removed.append(going)
        increments += [loss / len(going)] * len(going)
    losses = torch.tensor([0.0, *increments], dtype=torch.float64).cumsum(0).flip(0)
    return torch.cat(removed).flip(0), losses
