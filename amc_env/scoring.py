"""How good a pruned network is: its accuracy, and how far its outputs are from the original's."""

import math
import warnings
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from amc_env.data import Samples
from amc_env.errors import InputError, NearChanceWarning

# Softened scores say how near a wrong answer was, also on images that the network was trained on.
TEMPERATURE = 4.0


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
    """The mean Kullback-Leibler divergence between softened class scores."""
    ours, theirs = ((scores.double() / TEMPERATURE).log_softmax(1) for scores in (outputs, reference))
    return max(float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True)), 0.0)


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
