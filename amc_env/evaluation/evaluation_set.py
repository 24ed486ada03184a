"""How good a pruned network is: its accuracy, and how far its outputs are from the original's."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from amc_env.base.devices import retry_on_oom, to_device, to_device_of
from amc_env.data.batch import at_least_two, split
from amc_env.data.samples import Data, Samples, batches, check_shapes, known_labels
from amc_env.errors import InputError, NearChanceWarning
from amc_env.graph.export import output_tensors

# Of a larger output, such as a segmentation map, a fixed sample of this many values is compared.
COMPARED_VALUES = 4096
NO_LABELS = "use --reward divergence, which needs none, or a metric of your own (--metric, evaluate=)"


@dataclass(frozen=True)
class Score:
    """Without class labels there is no `accuracy`."""

    accuracy: float | None
    divergence: float


@dataclass(frozen=True)
class Exam:
    """Validation samples, and the original's outputs for them, each as samples x values.

    The samples have labels only if the first output is their class scores.
    """

    samples: Samples
    reference: list[Tensor]
    batch: int

    @classmethod
    def set_by(cls, original: Callable[..., Any], samples: Samples, batch: int, needs_accuracy: bool) -> "Exam":
        first = output_tensors(original(*split(samples.x, 2)[0]))[0]
        try:
            _check_classifier(samples.y, first)
        except InputError:
            if needs_accuracy:
                raise
            samples = replace(samples, y=None)
        reference = _answers(original, samples, batch)
        if not all(output.isfinite().all() for output in reference):
            raise InputError("the network's outputs are not finite: check the data and the weights for NaN")
        return cls(samples, reference, batch)

    def __getitem__(self, part: slice) -> "Exam":
        return Exam(self.samples[part], [output[part] for output in self.reference], self.batch)

    def __len__(self) -> int:
        return len(self.samples)

    def on(self, device: torch.device) -> "Exam":
        """Only the inputs move: a network's outputs come back in one transfer."""
        return replace(self, samples=replace(self.samples, x=to_device(self.samples.x, device)))

    def copy(self) -> "Exam":
        """A slice holds on to the whole, and would be sent with it."""
        return Exam(self.samples[torch.arange(len(self))], [output.clone() for output in self.reference], self.batch)

    def check_test(self, test: Data) -> None:
        """Refuse now what would otherwise fail after the work. Only shapes and the labels' range are looked at."""
        with torch.random.fork_rng(devices=[]):
            batch = next(batches(test), None)
        if batch is None or (batch.y is None and self.samples.y is not None):
            raise InputError("the test data is empty or has no class labels: give them, or leave the test data out")
        check_shapes(batch, self.samples, "test")
        if batch.y is not None and self.samples.y is not None:
            labels = known_labels(test)
            check_labels(batch.y if labels is None else labels, self.reference[0].shape[1])

    def answers(self, network: Callable[..., Any]) -> list[Tensor]:
        return _answers(network, self.samples, self.batch)

    def score(self, network: Callable[..., Any] | None = None) -> Score:
        """Of `network`, or of the original."""
        outputs = self.reference if network is None else self.answers(network)
        labels = self.samples.y
        divergences = [
            divergence(ours, theirs, class_scores=index == 0 and labels is not None)
            for index, (ours, theirs) in enumerate(zip(outputs, self.reference, strict=True))
        ]
        accuracy = None if labels is None else int((outputs[0].argmax(1) == labels).sum()) / len(self)
        return Score(accuracy, sum(divergences) / len(divergences))


def divergence(outputs: Tensor, reference: Tensor, class_scores: bool) -> float:
    """The squared error, as a share of the original's variance.

    A constant added to all of a sample's class scores changes no probability, so it is left out. On images that the
    network was trained on this ranks plans better than the Kullback-Leibler divergence, which few images rule.
    """
    error, reference = (outputs - reference).double(), reference.double()
    if class_scores:
        lost, whole = error.var(1).sum(), reference.var(1).sum()
    else:
        lost, whole = error.square().sum(), (reference - reference.mean()).square().sum()
    return float((lost / whole.clamp_min(1e-30)).nan_to_num(1e30, 1e30))


def reward_of(kind: str, score: Score, macs: int) -> float:
    """`flops` is He et al.'s (2018) reward for accuracy-guaranteed compression: -error * log(MACs)."""
    if kind == "divergence" or score.accuracy is None:
        return -score.divergence
    return score.accuracy if kind == "accuracy" else -(1 - score.accuracy) * math.log(macs)


def check_labels(labels: Tensor, classes: int) -> None:
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes:
        raise InputError(
            f"the labels run from {low} to {high} but the network has {classes} classes: "
            f"give class indices from 0 to {classes - 1}, and the data that it was trained for"
        )


def warn_if_near_chance(exam: Exam) -> None:
    accuracy, chance = exam.score().accuracy, 1 / exam.reference[0].shape[1]
    sampling_error = 2 * math.sqrt(chance * (1 - chance) / len(exam))
    if accuracy is not None and accuracy <= min(2 * chance, chance + 0.1) + min(sampling_error, 0.1):
        warnings.warn(
            f"the unpruned network scores {accuracy:.1%}, near chance ({chance:.1%}): check the normalisation "
            "(--mean, --std), that the weights are trained ones, and that the label order is the network's",
            NearChanceWarning,
            stacklevel=2,
        )


def warn_if_classes_are_missing(exam: Exam) -> None:
    """Ten folders of ImageNet's classes are numbered 0 to 9, and the network answers with ImageNet's numbers."""
    labels, scores = exam.samples.y, exam.reference[0]
    if labels is not None and (beyond := float((scores.argmax(1) > labels.max()).float().mean())) > 0.4:
        warnings.warn(
            f"the labels end at {int(labels.max())}, but for {beyond:.0%} of the samples the network answers with a "
            f"later one of its {scores.shape[1]} classes: number them as it does (in an image folder, add an empty "
            "folder for each missing class), or use --reward divergence",
            NearChanceWarning,
            stacklevel=2,
        )


def _check_classifier(labels: Tensor | None, output: Tensor) -> None:
    if labels is None:
        raise InputError(f"accuracy needs one class index for each sample, and the data has none: {NO_LABELS}")
    if output.ndim != 2 or output.shape[1] < 2:
        raise InputError(
            f"accuracy needs class scores, and one sample's output is {tuple(output.shape[1:])}: {NO_LABELS}"
        )
    check_labels(labels, output.shape[1])


def _answers(network: Callable[..., Any], samples: Samples, batch: int) -> list[Tensor]:
    return retry_on_oom(lambda size: _answers_in_batches(network, samples, size), batch)


@torch.no_grad()
def _answers_in_batches(network: Callable[..., Any], samples: Samples, batch: int) -> list[Tensor]:
    answers, picks = [], {}
    for arguments in split(samples.x, batch):
        given = at_least_two(arguments)
        size, outputs = len(given[0]), output_tensors(network(*given))
        floats = [out for out in outputs if out.is_floating_point() and out.shape[:1] == (size,)]
        rows = [out.reshape(size, -1)[: len(arguments[0])] for out in floats]
        if not rows:
            raise InputError("no output of the network is a batch of floats: return scores, not only decisions")
        for index, output in enumerate(rows):
            if output.shape[1] > COMPARED_VALUES and (index or samples.y is None):
                if index not in picks:
                    picks[index] = torch.randperm(output.shape[1], generator=torch.Generator().manual_seed(0))
                rows[index] = output[:, to_device_of(picks[index][:COMPARED_VALUES], output)]
        answers.append(rows)
    return [torch.cat(parts).cpu() for parts in zip(*answers, strict=True)]
