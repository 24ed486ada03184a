"""`Setup`: a search's inputs once they are checked, before calibration and the search."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from amc_env.analysis.analyze import Analysis, analyze_within
from amc_env.analysis.stock_analysis import StockAnalysis
from amc_env.base.copying import check_module, copy_module, working_copy
from amc_env.base.devices import CPU, find_device
from amc_env.base.formatting import format_shape
from amc_env.base.versions import NEWEST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.fingerprints import digest_samples
from amc_env.data.loaders import repeatable
from amc_env.data.reading import Data, Reader, read
from amc_env.data.samples import draw_split
from amc_env.data.sizes import at_usual_size, check_structure, concatenate, resized
from amc_env.data.training_set import TrainingSet
from amc_env.data.value_checks import check_finite, warn_if_nearly_constant
from amc_env.errors import InputError
from amc_env.evaluation.evaluation_set import EvaluationSet, Network
from amc_env.evaluation.label_checks import warn_if_classes_are_missing, warn_if_near_chance
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.metrics import Metric, call_user_metric_
from amc_env.evaluation.splits import Splits
from amc_env.latency.profiler import Prepare, Profiler, Timer, UserTimerProfiler
from amc_env.parts.scope import Scope
from amc_env.problem.build_wall import Constraints
from amc_env.problem.defaults import MIN_LABELLED, Defaults, sample_limits
from amc_env.problem.outcomes import Outcomes
from amc_env.problem.scoring import build_validation
from amc_env.reward import Reward
from amc_env.settings import ProblemSettings
from amc_env.sparsity.record import record_of
from amc_env.surgery.dry_run import check_runs_on
from amc_env.surgery.folded import FoldedNetwork


@dataclass(frozen=True)
class Setup:
    """`model` is the user's own module, which is never changed.

    `example` is the calibration samples at the one size for which costs are stated. `calibration` is the same samples
    as the trace takes them, which differs if only parts are traced.

    `training_set` is what a distillation draws from: `data` without the validation samples, or only the calibration
    samples if `data` cannot be read by index, or if only parts are traced.

    `constraints` are those of `settings.budget`, without the latency limit. `has_validation_data` is false if the
    validation samples were drawn from the training data. `original_metric` is the user's metric of `model`.
    """

    model: nn.Module
    settings: ProblemSettings
    device: torch.device
    analysis: Analysis
    example: Batch
    calibration: Batch
    training_set: TrainingSet
    splits: Splits
    constraints: Constraints
    profiler: Profiler
    defaults: Defaults
    data_digest: str
    has_validation_data: bool
    sizes_vary: bool
    reading: str | None
    original_metric: float | None

    @property
    def user_metric(self) -> Metric | None:
        return self.splits.validation.task.user_metric

    @property
    def reward(self) -> Reward:
        assert self.settings.reward is not None
        return Reward(self.settings.reward, self.user_metric is not None, is_as_published=self.settings.prior == "none")

    def checked_test(self, test: Data | None) -> Reader | None:
        """The test data, ready to be read. Raises InputError if it would fail after the search."""
        if test is None:
            return None
        reader = read(test if isinstance(test, Reader) else repeatable(test), self.model, self.analysis.scope.version)
        self.splits.validation.check_test(reader, self.model)
        return reader

    def original_network(self) -> Network:
        """The unpruned network for the user's data. Where it can, it runs the trace, whose folded norms are faster."""
        validation = self.splits.validation
        module, folded = validation.prepare(self.model, self.device), FoldedNetwork(self.analysis.program)

        def run(*args: Any, **kwargs: Any) -> Any:
            is_traced = Batch(args, kwargs).sample_shapes == self.example.sample_shapes and not validation.needs_module
            return (folded.outputs if is_traced else module)(*args, **kwargs)

        return run

    def notices(self) -> list[tuple[str, str]]:
        """A label and a line for each choice that the user should know of before the search."""
        shapes = " and ".join(map(format_shape, dict.fromkeys(self.example.sample_shapes)))
        size = f"the samples differ in size, so costs are stated for the shape {shapes}" if self.sizes_vary else None
        lines = {"Data": self.reading, "Size": size, "Parts": self.analysis.describe_parts()}
        return [(label, line) for label, line in lines.items() if line]


def check_inputs(
    model: nn.Module,
    data: Data,
    settings: ProblemSettings,
    validation: Data | None = None,
    evaluate: Metric | None = None,
    timer: Timer | None = None,
    version: int = NEWEST_ANALYSIS,
) -> Setup:
    """Draw the samples, analyse the network and run it once on the validation samples. Bad input raises InputError."""
    check_module(model)
    if settings.pattern and record_of(model):
        raise InputError("the network has sparse weights already: search its original, at the smaller budget")
    device, counts = find_device(settings.device), (settings.calibration_images, settings.validation_images)
    reader, validation_reader = (each if each is None else read(each, model, version) for each in (data, validation))
    assert reader is not None
    drawn, samples, validation_indices = draw_split(
        reader, validation_reader, *counts, settings.seed, settings.is_balanced
    )
    check_structure(samples, drawn, "the validation data's")
    check_finite(drawn, "the data")
    check_finite(samples, "the data" if validation is None else "the validation data")
    warn_if_nearly_constant(drawn)
    example = at_usual_size(drawn)

    analysis = analyze_within(Scope(version, settings.output), model, example, settings.submodule)
    analysis = analysis.with_granularity(settings.pattern)
    analysis = analysis.with_program(analysis.program.on(device))
    analysis.require_dynamic_batch()
    analysis = StockAnalysis(analysis, model) if settings.stock_config else analysis
    constraints = Constraints.of(analysis, settings, settings.budget)
    if limits := sample_limits(analysis, samples.target is not None):
        example, samples = _within_limits(example, samples, *limits, settings, may_move=validation is None)
        validation_indices = None if validation_indices is None else validation_indices[: len(samples)]
    calibration = analysis.traced_inputs(model, example)
    timed, timed_inputs = timed_part(analysis, example, calibration)
    if timer is None:
        profiler = Profiler(model, timed_inputs, settings, device, timed)
    else:
        profiler = UserTimerProfiler(model, timed_inputs, settings, timer, timed)

    if device != CPU:
        check_runs_on(device, model, example)
    whole = build_validation(model, analysis, samples, example, settings, evaluate)
    defaults = Defaults.of(analysis, isinstance(whole.task, LanguageModel))
    settings = replace(settings, reward=settings.reward or ("accuracy" if whole.classes or evaluate else "divergence"))
    setup = Setup(
        model=model,
        settings=settings,
        device=device,
        analysis=analysis,
        example=example,
        calibration=calibration,
        training_set=TrainingSet(calibration, torch.arange(len(calibration)))
        if validation_indices is None or analysis.parts
        else TrainingSet.without(reader, validation_indices),
        splits=_build_splits(whole.to(device), settings, defaults),
        constraints=constraints,
        profiler=profiler,
        defaults=defaults,
        data_digest=digest_samples(drawn, samples),
        has_validation_data=validation is not None,
        sizes_vary=drawn.sizes is not None or samples.sample_shapes != example.sample_shapes,
        reading=reader.describe(),
        original_metric=None if evaluate is None else _check_metric(evaluate, model, settings.reward),
    )
    if callable(settings.reward):
        _check_reward(setup)
    return setup


def timed_part(analysis: Analysis, example: Batch, calibration: Batch) -> tuple[Prepare, Batch]:
    """What a latency is measured on, and its inputs: the whole network, or the parts that the user named."""
    scope = analysis.scope
    return (scope.only_parts, calibration) if scope.costs_parts_only else (working_copy, example)


def _within_limits(
    calibration: Batch, validation: Batch, limit: int, validation_limit: int, settings: ProblemSettings, may_move: bool
) -> tuple[Batch, Batch]:
    """A transformer's samples, cut to its `sample_limits` where the user gave no count.

    Where data is scarce, the refit needs samples more than the validation does. With `may_move`, it gets some of those.
    """
    is_default = settings.calibration_images == ProblemSettings.calibration_images
    calibration = calibration[:limit] if is_default else calibration
    if settings.validation_images != ProblemSettings.validation_images or not settings.is_balanced:
        return calibration, validation
    if not (is_default and may_move):
        return calibration, validation[:validation_limit]
    count = min(validation_limit, max(len(validation) + len(calibration) - limit, MIN_LABELLED))
    return _topped_up(calibration, validation[count:], limit), validation[:count]


def _topped_up(calibration: Batch, spare: Batch, limit: int) -> Batch:
    if len(calibration) >= limit or not len(spare):
        return calibration
    count = min(len(calibration) + len(spare), limit)
    return concatenate([calibration, resized(spare, calibration.sample_shapes)], lambda _: count) or calibration


def _build_splits(whole: EvaluationSet, settings: ProblemSettings, defaults: Defaults) -> Splits:
    size = settings.search_samples(len(whole))
    episode_size = max(min(settings.episode_images or min(defaults.episode_samples, size // 2), size), 1)
    splits = Splits.of(whole, size, episode_size, defaults.probe_samples)
    if whole.task.user_metric is None:
        if settings.reward != "divergence":
            warn_if_classes_are_missing(splits.validation)
        warn_if_near_chance(splits.validation)
    return splits


def _check_reward(setup: Setup) -> None:
    """Call the user's reward function on the unpruned network's outcome, so that it fails before the long work."""
    validation, latency = setup.splits.validation, setup.constraints.budget.latency and (lambda levels: 1.0)
    score = validation.score_predictions(validation.reference)
    score = replace(score, accuracy=setup.original_metric) if setup.user_metric else score
    try:
        Outcomes(setup.analysis, setup.reward, latency or None)(setup.analysis.sizes, score, len(validation))
    except (KeyError, TypeError) as error:
        keys = "action_list, widths, accuracy (None without labels), divergence, macs, params and pruning_ratio"
        raise InputError(f"the reward function fails ({error!r:.100}): let it take one dict, with {keys}") from error


def _check_metric(evaluate: Metric, model: nn.Module, reward: object) -> float:
    value = call_user_metric_(evaluate, copy_module(model))
    if reward == "flops" and not 0 <= value <= 1:
        raise InputError(
            f"the flops reward uses 1 - metric as the error rate, but your metric is {value:.4g}: "
            "scale it to [0, 1], or use the default reward"
        )
    return value
