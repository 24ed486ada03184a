"""`prune`: cut a network to given preserve ratios, with no search."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from amc_env.analysis.analyze import Analysis, analyze
from amc_env.analysis.decisions import by_layer
from amc_env.base.copying import Module
from amc_env.data.batch import sample_shapes
from amc_env.data.samples import Data, draw
from amc_env.errors import InputError, check_choice, suggest
from amc_env.graph.export import Example
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.ranking import rank_by_magnitude
from amc_env.settings import CRITERIA, RecoverySettings
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.module import cut_module

Keep = float | Sequence[float] | Mapping[str, float]


def prune(
    model: Module,
    example: Example,
    keep: Keep,
    *,
    data: Data | None = None,
    criterion: str | None = None,
    calibration_images: int = RecoverySettings.calibration_images,
    seed: int = 0,
    granularity: str = "channel",
    pooling: str = "fit",
) -> Module:
    """A narrower copy of `model`.

    `keep` is one preserve ratio for every group, an action list, or ratios by group name; 0 for a block's first
    inner group drops the block. Given `data`, channels go by backward elimination and the rest is refitted; without,
    they go by their L1 norm. With another `granularity`, the ratios are each layer's share of non-zero weights.
    """
    criterion = criterion or ("l1" if data is None else "elimination")
    check_choice("criterion", criterion, CRITERIA)
    if data is None and criterion == "elimination":
        raise InputError("backward elimination needs samples: give data=, or use criterion='l1' or 'bn'")
    pattern = Pattern.parse(granularity, pooling)
    if pattern and data is None:
        raise InputError("sparse weights are chosen and refitted on samples: give data=")
    analysis = by_layer(analyze(model, example), pattern)
    widths, program = analysis.workable(widths_for(analysis, keep)), analysis.program
    if data is not None:
        analysis.require_dynamic_batch()
        samples = draw(data, calibration_images, seed).x
        if sample_shapes(samples) != [program.trace.shapes.get(name, ())[1:] for name in program.trace.inputs]:
            raise InputError("the data's inputs have another shape than the example: give both at one size")
        return Pruner(analysis, samples, criterion).refit(widths).as_module(model)
    orders = {group.name: rank_by_magnitude(program, group, criterion).order for group in analysis.groups}
    return cut_module(model, program, program.select(analysis.plan(widths, orders)))


def widths_for(analysis: Analysis, keep: Any) -> list[int]:
    """Each group's width: the nearest that it can take, and nothing only in a dropped block."""
    names = [group.name for group in analysis.groups]
    keep = keep.tolist() if hasattr(keep, "tolist") else keep
    if isinstance(keep, Mapping):
        ratios = _ratios_by_name(analysis, keep)
    else:
        ratios = list(keep) if isinstance(keep, list | tuple) else [keep] * len(names)
    if len(ratios) != len(names):
        raise InputError(
            f"the action list has {len(ratios)} ratios but the network has {len(names)} groups: "
            "give one for each, or name them; `amc inspect` or analyze() lists them"
        )
    in_blocks = {name for block in analysis.blocks for name in block.groups}
    for name, ratio, gate in zip(names, ratios, analysis.gates, strict=True):
        if not isinstance(ratio, Real) or not 0 <= float(ratio) <= 1 or (ratio == 0 and name not in in_blocks):
            raise InputError(
                f"the preserve ratio of {name} is {ratio!r}: give the share to keep, above 0 and at most 1"
            )
        if ratio == 0 and ratios[gate] != 0:
            raise InputError(f"the preserve ratio of {name} is 0: to drop its block, give 0 for {names[gate]}")
    return [
        group.step * max(int(ratio * group.width / group.step + 0.5), 1) * (ratios[gate] != 0)
        for ratio, group, gate in zip(ratios, analysis.groups, analysis.gates, strict=True)
    ]


def _ratios_by_name(analysis: Analysis, keep: Mapping[str, Any]) -> list[Any]:
    names, locks = (
        [group.name for group in analysis.groups],
        {group.name: group.lock for group in analysis.locked},
    )
    for name, ratio in keep.items():
        if name in locks and ratio != 1:
            raise InputError(f"{name} is locked ({locks[name]}): leave it out of the action list")
        if name not in locks and name not in names:
            raise InputError(
                f"the network has no group {name!r}{suggest(str(name), names)}: check that the action list "
                "is for this model; `amc inspect` or analyze() lists its groups"
            )
    return [keep.get(name, 1.0) for name in names]
