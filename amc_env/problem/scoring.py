"""Builds the evaluation set of a search: which outputs are scored, and whether on the trace or on the user's module."""

from dataclasses import replace

from torch import nn

from amc_env.analysis.analyze import Analysis
from amc_env.base.quantisation import quantisers
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.language import vocabulary_sizes
from amc_env.evaluation.metrics import Metric
from amc_env.evaluation.output_layout import find_outputs
from amc_env.settings import ProblemSettings
from amc_env.surgery.folded import FoldedNetwork


def build_validation(
    model: nn.Module,
    analysis: Analysis,
    samples: Batch,
    example: Batch,
    settings: ProblemSettings,
    metric: Metric | None,
) -> EvaluationSet:
    """The trace is faster, but runs only the size of `example`, in floats, and only the parts that were traced.

    Where the search chose the parts, their outputs are scored unless the whole network is a classifier. A detector's
    own outputs are sorted and filtered boxes, which cannot be compared value by value.
    """
    scope, program = analysis.scope, analysis.program
    if scope.version == FIRST_ANALYSIS:
        layout = None
    else:
        layout = find_outputs(scope.whole(model), samples, scope.output is not None)
    prepare, shapes = scope.whole, example.sample_shapes
    if scope.output is not None and layout == ():
        raise InputError("the chosen output has no row for each sample: choose another, or leave output out")
    prefers_parts = scope.reason is not None and samples.target is None and scope.output is None
    scores_parts = scope.wiring is not None and (not layout or prefers_parts)
    if scores_parts:
        prepare, samples = scope.only_parts, scope.inputs(model, samples).without_target()
        layout, shapes = find_outputs(prepare(model), samples), analysis.dry_run.example.sample_shapes
    is_traced = samples.sizes is None and samples.sample_shapes == shapes and scores_parts == bool(scope.wiring)
    needs_module = not is_traced or (scope.version > FIRST_ANALYSIS and any(quantisers(model)))
    original = prepare(model, program.device) if needs_module else FoldedNetwork(program).outputs
    wants_accuracy = settings.reward != "divergence" if isinstance(settings.reward, str) else samples.target is not None
    given = metric, metric is None and wants_accuracy, settings.divergence == "channel", layout
    built = EvaluationSet.build(original, samples, program.chunk, *given, vocabulary_sizes(model))
    return replace(built, prepare=prepare, needs_module=needs_module)


def on_trace(
    validation: EvaluationSet, model: nn.Module, analysis: Analysis, inputs: Batch, by_channel: bool
) -> EvaluationSet:
    """An evaluation set for the trace's own outputs, as a distillation needs. `inputs` are a few of its inputs."""
    if not validation.needs_module:
        return validation
    scope, program = analysis.scope, analysis.program
    network = scope.only_parts(model) if scope.wiring else scope.whole(model)
    layout = find_outputs(network, inputs, scope.output is not None and not scope.wiring)
    given = None, False, by_channel, layout, vocabulary_sizes(model)
    built = EvaluationSet.build(FoldedNetwork(program).outputs, inputs, program.chunk, *given)
    return built.to(program.device)
