"""Warnings for labels that do not seem to belong to the network."""

import math
import warnings

from amc_env.errors import NearChanceWarning
from amc_env.evaluation.evaluation_set import EvaluationSet


def warn_if_near_chance(validation: EvaluationSet) -> None:
    accuracy = validation.score_predictions(validation.reference).accuracy
    if accuracy is None or validation.classes is None:
        return
    chance = 1 / validation.classes
    sampling_error = 2 * math.sqrt(chance * (1 - chance) / len(validation))
    if accuracy <= min(2 * chance, chance + 0.1) + min(sampling_error, 0.1):
        warnings.warn(
            f"the unpruned network scores {accuracy:.1%}, near chance ({chance:.1%}): check the normalisation "
            "(--mean, --std), that the weights are trained ones, and that the label order is the network's",
            NearChanceWarning,
            stacklevel=2,
        )


def warn_if_classes_are_missing(validation: EvaluationSet) -> None:
    """Catches a subset of the classes: ten ImageNet folders are labelled 0 to 9, but the network predicts 0 to 999."""
    labels, scores = validation.samples.target, validation.reference[0]
    if labels is not None and (beyond := float((scores.argmax(1) > labels.max()).float().mean())) > 0.4:
        warnings.warn(
            f"the labels end at {int(labels.max())}, but for {beyond:.0%} of the samples the network predicts a "
            f"higher one of its {scores.shape[1]} classes: number the classes as the network does (in an image folder, "
            "add an empty folder for each missing class), or use --reward divergence",
            NearChanceWarning,
            stacklevel=2,
        )
