"""Backward elimination: orders a group's channels so that, for every width w, the first w are the ones to keep."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.surgery.plan import interleave

# A wide group loses several channels in each round, so that there are at most this many rounds.
MAX_ROUNDS = 64
# After this many rounds, the removed channels' rows and columns are cut out of the matrices, to speed up the rest.
COMPACT_EVERY = 8


@dataclass
class Consumer:
    """The least-squares problem of a layer that consumes the group. `remove` updates it in place.

    `inverse` is H, the inverse of the Gram matrix X'X of the layer's inputs. `matrix` is its weight W, as fan-in x
    outputs. `columns[c]` lists the columns of X, and so the rows of W, that belong to channel c.
    """

    inverse: Tensor
    matrix: Tensor
    columns: Tensor

    def errors(self, channels: Tensor) -> Tensor:
        """The reconstruction error added by removing each channel c alone and refitting: trace(W_c' H_cc^-1 W_c)."""
        columns = self.columns[channels]
        blocks = self.inverse[columns[:, :, None], columns[:, None, :]]
        if columns.shape[1] == 1:  # thousands of 1 x 1 systems would each be solved by a call of their own
            return torch.linalg.vector_norm(self.matrix, dim=1)[columns[:, 0]].square() / blocks.flatten()
        # `linalg.solve` crashes on a batch of large systems if it has several threads (PyTorch issue 142815).
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(blocks), self.matrix[columns], upper=False)
        return whitened.square_().sum((1, 2))

    def remove(self, channels: Tensor) -> float:
        """Refit without `channels`, as in Optimal Brain Surgeon (Hassibi and Stork, 1993); return the added error.

        With K = H_:c H_cc^-1, W becomes W - K W_c, and H becomes H - K H_c:.
        """
        columns = self.columns[channels].flatten()
        rows, band = self.matrix[columns], self.inverse[columns]
        correction = torch.linalg.solve(band[:, columns], rows)
        self.matrix.addmm_(band.T, correction, alpha=-1)
        self.inverse.addmm_(band.T, torch.linalg.solve(band[:, columns], band), alpha=-1)
        return float((rows * correction).sum())

    def keep(self, channels: Tensor) -> None:
        """Forget the rows of all other channels, so that later rounds cost less."""
        kept = self.columns[channels]
        self.inverse, self.matrix = (
            self.inverse[kept.flatten()].index_select(1, kept.flatten()),
            self.matrix[kept.flatten()],
        )
        self.columns = self.columns.index_copy(0, channels, torch.arange(kept.numel()).view_as(kept))


@dataclass
class DiagonalConsumer:
    """A consumer whose Gram matrix is treated as diagonal, so that no channel can compensate for another.

    `energies[c]` is the error of removing channel c: its variance times its squared weights.
    """

    energies: Tensor

    def errors(self, channels: Tensor) -> Tensor:
        return self.energies[channels]

    def remove(self, channels: Tensor) -> float:
        return float(self.energies[channels].sum())


def eliminate_(
    consumers: Sequence[Consumer | DiagonalConsumer],
    width: int,
    scores: Tensor | None = None,
    parts: Tensor | None = None,
    step: int = 1,
    penalties: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The channels from most to least important, and `errors[w]`, the reconstruction error of keeping the first w.

    Each round removes from the `consumers` the channels that add the least error or, given `scores`, that score lowest.
    `penalties[c]` is added to channel c's error when the channels are compared, but is no part of the result's errors.
    `parts[c]` labels the part that channel c is in, such as one group of a grouped convolution. At every width that is
    a multiple of `step`, all parts keep the same share of their channels.
    """
    remaining, penalties = torch.arange(width), torch.zeros(width) if penalties is None else penalties
    removed, increments = [], []
    per_round = step * -(-width // (step * MAX_ROUNDS))
    while len(remaining):
        values = scores[remaining] if scores is not None else _errors(consumers, remaining) + penalties[remaining]
        ranked = remaining[values.argsort(stable=True)]
        if parts is not None:
            ranked = interleave(ranked, parts, len(remaining) // step)
        batch, remaining = ranked[:per_round], ranked[per_round:]
        error = sum(consumer.remove(batch) for consumer in consumers)
        removed.append(batch)
        if len(removed) % COMPACT_EVERY == 0:
            for consumer in consumers:
                if isinstance(consumer, Consumer):
                    consumer.keep(remaining)
        increments += [error / len(batch)] * len(batch)
    errors = torch.tensor([0.0, *increments], dtype=torch.float64).cumsum(0).flip(0)
    return torch.cat(removed).flip(0), errors


def _errors(consumers: Sequence[Consumer | DiagonalConsumer], channels: Tensor) -> Tensor:
    return torch.stack([consumer.errors(channels) for consumer in consumers]).sum(0)
