"""`prune`: cut a network to given preserve ratios, with no search."""

from collections.abc import Callable, Mapping, Sequence

import torch

from amc_env.analysis.action_list import in_newest_version, levels_for
from amc_env.analysis.analyze import Analysis, analyze_within
from amc_env.base.copying import Module, working_copy
from amc_env.constraints.bounds import as_patterns
from amc_env.data.reading import Data, read, read_example
from amc_env.data.samples import draw
from amc_env.data.sizes import check_structure
from amc_env.errors import InputError, check_choice
from amc_env.graph.export import Example, example_batch, run_checked
from amc_env.parts.scope import Scope
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.ranking import rank_by_magnitude
from amc_env.settings import CRITERIA, RecoverySettings
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.module import cut_module

Keep = float | Sequence[float] | Mapping[str, float]


class _Default(int):
    """A default that can be told from the same number given by the caller."""


CALIBRATION_SAMPLES = _Default(RecoverySettings.calibration_images)


@torch.inference_mode(False)  # the weights of a transformer's rows need gradients
def prune(
    model: Module,
    example: Example,
    keep: Keep,
    *,
    data: Data | None = None,
    criterion: str | None = None,
    calibration_samples: int | None = None,
    calibration_images: int = CALIBRATION_SAMPLES,
    seed: int = 0,
    granularity: str = "channel",
    pooling: str = "fit",
    submodule: str | Sequence[str] = (),
) -> Module:
    """A narrower copy of `model`.

    `keep` is one preserve ratio for all groups, an action list, or a mapping from group names to ratios. A ratio of 0
    for a block's first inner group drops the block.

    With `data`, channels are ranked by backward elimination, and the remaining weights are refitted. Without it,
    channels are ranked by their filters' L1 norm. `criterion` overrides the ranking. With a `granularity` other than
    "channel", the ratios are each layer's share of non-zero weights. With `submodule`, only those parts are cut.
    `calibration_samples`, or `calibration_images`, is how many samples of `data` are used.
    """
    if calibration_samples is not None:
        other = {} if calibration_images is CALIBRATION_SAMPLES else {"calibration_images": calibration_images}
        given = RecoverySettings.from_keywords(calibration_samples=calibration_samples, **other)
        calibration_images = given.calibration_images
    criterion = criterion or ("l1" if data is None else "elimination")
    check_choice("criterion", criterion, CRITERIA)
    if data is None and criterion == "elimination":
        raise InputError("backward elimination needs samples: give data=, or use criterion='l1' or 'bn'")
    pattern = Pattern.parse(granularity, pooling)
    if pattern and data is None:
        raise InputError("sparse weights are chosen and refitted on samples: give data=")
    example = read_example(model, example)

    def levels_in(version: int) -> tuple[Analysis, Callable[[], list[int]]]:
        analysis = analyze_within(Scope(version), model, example, as_patterns(submodule)).with_granularity(pattern)
        return analysis, lambda: levels_for(analysis, keep)

    analysis, levels = in_newest_version(levels_in)
    levels, program = analysis.widen_failing(levels), analysis.program
    if data is not None:
        analysis.require_dynamic_batch()
        samples = draw(read(data, model, analysis.scope.version), calibration_images, seed)
        if not analysis.parts:
            check_structure(samples, example_batch(example), "the data's")
        run_checked(working_copy(model), example_batch(samples))
        pruner = Pruner(analysis, analysis.traced_inputs(model, samples), criterion)
        return pruner.refit(pruner.plan(levels)).as_module(model)
    orders = {group.name: rank_by_magnitude(program, group, criterion).order for group in analysis.groups}
    return cut_module(model, program, program.select(analysis.plan(levels, orders)))
