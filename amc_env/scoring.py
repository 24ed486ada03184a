"""How good a pruned network is: its accuracy, and how far its outputs are from the original's."""

import math
import warnings
from dataclasses import dataclass

from torch import Tensor

from amc_env.data import Samples
from amc_env.errors import InputError, NearChanceWarning


@dataclass(frozen=True)
class Score:
    accuracy: float
    divergence: float


@dataclass(frozen=True)
class Exam:
    """Validation samples, with the original network's class scores for them."""

    samples: Samples
    reference: Tensor

    def __getitem__(self, part: slice) -> "Exam":
        return Exam(self.samples[part], self.reference[part])

    def __len__(self) -> int:
        return len(self.samples)

    def score(self, outputs: Tensor) -> Score:
        correct = int((outputs.argmax(1) == self.samples.y).sum())
        return Score(correct / len(self), divergence(outputs, self.reference))


def divergence(outputs: Tensor, reference: Tensor) -> float:
    """The squared error of the class scores, as a share of the original's variance.

    A constant added to all of a sample's scores changes no probability, so it is left out. On images that the
    network was trained on this ranks plans better than the Kullback-Leibler divergence, which few images rule.
    """
    error, whole = ((scores.double()).var(1).sum() for scores in (outputs - reference, reference))
    return float(error / whole.clamp_min(1e-30))


def reward_of(kind: str, score: Score, macs: int) -> float:
    """`flops` is He et al.'s (2018) reward for accuracy-guaranteed compression: -error * log(MACs)."""
    if kind == "flops":
        return -(1 - score.accuracy) * math.log(macs)
    return score.accuracy if kind == "accuracy" else -score.divergence


def check_labels(labels: Tensor, classes: int) -> None:
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        raise InputError(
            f"the labels run from {low} to {high} but the network has {classes} classes: "
            f"give class indices from 0 to {classes - 1}, and the data that it was trained for"
        )


def warn_if_near_chance(exam: Exam) -> None:
    accuracy, chance = exam.score(exam.reference).accuracy, 1 / exam.reference.shape[1]
    sampling_error = 2 * math.sqrt(chance * (1 - chance) / len(exam))
    if accuracy <= min(2 * chance, chance + 0.1) + min(sampling_error, 0.1):
        warnings.warn(
            f"the unpruned network scores {accuracy:.1%}, near chance ({chance:.1%}): check the normalisation "
            "(--mean, --std), that the weights are trained ones, and that the label order is the network's",
            NearChanceWarning,
            stacklevel=2,
        )
