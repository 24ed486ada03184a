"""`Setup`: a search's inputs once they are checked, before calibration and the search."""

from dataclasses import dataclass

import torch
from torch import nn

from amc_env.analysis.analyze import Analysis, analyze
from amc_env.base.copying import check_module, copy_module
from amc_env.base.devices import CPU, find_device
from amc_env.data.batch import Batch
from amc_env.data.fingerprints import digest_samples
from amc_env.data.reading import Data
from amc_env.data.samples import check_shapes, draw_split
from amc_env.data.training_set import TrainingSet
from amc_env.errors import InputError
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.label_checks import warn_if_classes_are_missing, warn_if_near_chance
from amc_env.evaluation.metrics import Metric, call_user_metric_
from amc_env.evaluation.splits import Splits
from amc_env.latency.profiler import Profiler, Timer, UserTimerProfiler
from amc_env.problem.build_wall import Constraints
from amc_env.problem.defaults import Defaults
from amc_env.settings import ProblemSettings
from amc_env.sparsity.record import record_of
from amc_env.surgery.dry_run import check_runs_on
from amc_env.surgery.folded import FoldedNetwork


@dataclass(frozen=True)
class Setup:
    """`model` is the user's own module, which is never changed.

    `training_set` is what a distillation draws from: `data` without the validation samples, or only the calibration
    samples if `data` cannot be read by index.

    `constraints` are those of `settings.budget`, without the latency limit. `has_validation_data` is false if the
    validation samples were drawn from the training data. `original_metric` is the user's metric of `model`.
    """

    model: nn.Module
    settings: ProblemSettings
    device: torch.device
    analysis: Analysis
    calibration: Batch
    training_set: TrainingSet
    splits: Splits
    constraints: Constraints
    profiler: Profiler
    defaults: Defaults
    data_digest: str
    has_validation_data: bool
    original_metric: float | None

    @property
    def user_metric(self) -> Metric | None:
        return self.splits.validation.task.user_metric


def check_inputs(
    model: nn.Module,
    data: Data,
    settings: ProblemSettings,
    validation: Data | None = None,
    evaluate: Metric | None = None,
    timer: Timer | None = None,
) -> Setup:
    """Draw the samples, analyse the network and run it once on the validation samples. Bad input raises InputError."""
    check_module(model)
    if settings.pattern and record_of(model):
        raise InputError("the network has sparse weights already: search its original, at the smaller budget")
    device, counts = find_device(settings.device), (settings.calibration_images, settings.validation_images)
    calibration, samples, validation_indices = draw_split(
        data, validation, *counts, settings.seed, settings.is_balanced
    )

    analysis = analyze(model, calibration).with_granularity(settings.pattern)
    analysis = analysis.with_program(analysis.program.on(device))
    analysis.require_dynamic_batch()
    constraints = Constraints.of(analysis, settings, settings.budget)
    if timer is None:
        profiler = Profiler(model, calibration, settings, device)
    else:
        profiler = UserTimerProfiler(model, calibration, settings, timer)

    check_shapes(samples, calibration, "validation")
    if device != CPU:
        check_runs_on(device, model, calibration)
    defaults = Defaults.for_network(analysis.macs, len(analysis.decisions))
    splits = _build_splits(analysis, samples, settings, defaults, evaluate)
    return Setup(
        model=model,
        settings=settings,
        device=device,
        analysis=analysis,
        calibration=calibration,
        training_set=TrainingSet(calibration, torch.arange(len(calibration)))
        if validation_indices is None
        else TrainingSet.without(data, validation_indices),
        splits=splits,
        constraints=constraints,
        profiler=profiler,
        defaults=defaults,
        data_digest=digest_samples(calibration, samples),
        has_validation_data=validation is not None,
        original_metric=None if evaluate is None else _check_metric(evaluate, model, settings.reward),
    )


def _build_splits(
    analysis: Analysis, samples: Batch, settings: ProblemSettings, defaults: Defaults, evaluate: Metric | None
) -> Splits:
    program, needs_accuracy = analysis.program, evaluate is None and settings.reward != "divergence"
    original, by_channel = FoldedNetwork(program).outputs, settings.divergence == "channel"
    whole = EvaluationSet.build(original, samples, program.chunk, evaluate, needs_accuracy, by_channel)
    size = settings.search_samples(len(whole))
    episode_size = max(min(settings.episode_images or min(defaults.episode_samples, size // 2), size), 1)
    splits = Splits.of(whole.to(program.device), size, episode_size, defaults.probe_samples)
    if needs_accuracy:
        warn_if_classes_are_missing(splits.validation)
    if evaluate is None:
        warn_if_near_chance(splits.validation)
    return splits


def _check_metric(evaluate: Metric, model: nn.Module, reward: str) -> float:
    value = call_user_metric_(evaluate, copy_module(model))
    if reward == "flops" and not 0 <= value <= 1:
        raise InputError(
            f"the flops reward uses 1 - metric as the error rate, but your metric is {value:.4g}: "
            "scale it to [0, 1], or use the default reward"
        )
    return value
