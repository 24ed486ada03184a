"""Signs that the validation samples were part of the network's training data."""

import math

from amc_env.data.batch import Batch
from amc_env.data.fingerprints import digest_tensors
from amc_env.data.sizes import by_size
from amc_env.problem.setup import Setup

# A network with a lower error rate than this on some samples was probably trained on them.
SUSPICIOUS_ERROR = 0.015


def find_leakage(setup: Setup) -> str | None:
    """The evidence, as a clause for a warning, or None if there is none."""
    held_out, calibration = setup.splits.held_out, setup.example
    training, validation = _digests(calibration), _digests(setup.splits.validation.samples) | _digests(held_out.samples)
    if setup.has_validation_data and len(training & validation) > 0.02 * min(len(training), len(validation)):
        return f"{len(training & validation)} of them are among the training images drawn"
    error = 1 - (held_out.score_predictions(held_out.reference).accuracy or 0)
    if error >= SUSPICIOUS_ERROR:
        return None
    if setup.has_validation_data and calibration.target is not None:
        training_error = 1 - held_out.accuracy_on(calibration, setup.original_network())
        # If the training error is significantly lower still, the task is just easy.
        if error > training_error + 2 * math.sqrt(error / len(held_out) + training_error / len(calibration)):
            return None
    return f"it gets {1 - error:.1%} of them right"


def _digests(samples: Batch) -> set[str]:
    parts = (part for _, part in by_size(samples, len(samples)))
    return {digest_tensors(sample) for part in parts for sample in zip(*part.tensors, strict=True)}
