"""From the original's widths to a pruned network's in a few cuts, while it trains (after Mei et al., 2020)."""

import numpy as np
import torch
from torch import nn

from amc_env.analysis.analyze import Analysis, analyze
from amc_env.analysis.costs import ONE, DecisionIndex
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.recovery.pruner import Pruner
from amc_env.surgery.module import cut_module
from amc_env.surgery.origin import state_shapes
from amc_env.surgery.plan import Plan, Selection

CUTS = 4
# The first cut comes before any step, and the last after this share of them.
LAST_CUT = 0.3


class GradualPruning:
    """`cuts` counts those made, and `kept` has each group's channels among the original's."""

    def __init__(self, original: nn.Module, pruned: nn.Module, samples: Batch) -> None:
        self._first, self._samples = analyze(original, samples), samples
        self._first.require_dynamic_batch()
        self._last = _widths_of(self._first, state_shapes(pruned))
        self.cuts = 0
        self.kept = {group.name: list(range(group.width)) for group in self._first.groups}

    def is_due(self, progress: float) -> bool:
        return self.cuts < CUTS and progress >= LAST_CUT * self.cuts / (CUTS - 1) - 1e-9

    def cut(self, model: nn.Module, device: torch.device) -> tuple[nn.Module, Selection]:
        """The next cut, by the present weights' loss of fit, and refitted."""
        self.cuts += 1
        left, wanted = (1 - self.cuts / CUTS) ** 2, {}
        for group, last in zip(self._first.groups, self._last, strict=True):
            width = last + group.step * int(np.ceil(left * (group.width - last) / group.step))
            # A group of one channel is no group to the next analysis, and its block could not be dropped.
            wanted[group.name] = max(width, min(2 * group.step, group.width)) if left else width
        analysis = analyze(model, self._samples)
        widths = analysis.widen_failing([wanted.get(group.name, group.width) for group in analysis.groups])
        pruner = Pruner(analysis.with_program(analysis.program.on(device)), self._samples, "elimination")
        plan = pruner.plan(widths)
        recovered, now = pruner.refit(plan), plan.kept
        self.kept = {name: [old[i] for i in now[name]] if name in now else old for name, old in self.kept.items()}
        return recovered.as_module(model), recovered.network.selection

    def restore(self, original: nn.Module, cuts: int, kept: dict[str, list[int]]) -> tuple[nn.Module, Selection]:
        """The shape that those cuts led to."""
        self.cuts, self.kept, analysis = cuts, kept, self._first
        dropped = analysis.dropped([len(kept[group.name]) for group in analysis.groups])
        selection = analysis.program.select(Plan({name: tuple(some) for name, some in kept.items()}, dropped))
        return cut_module(original, analysis.program, selection), selection


def _widths_of(analysis: Analysis, shapes: dict[str, list[int]]) -> list[int]:
    """Every axis's length is linear in the widths. A group that no tensor is left of has the width 0."""
    channels, columns = analysis.program.channels, [*range(len(analysis.groups)), ONE]
    index, rows = DecisionIndex(channels, analysis.decisions, analysis.blocks), []
    for name, cuts in channels.cuts.items():
        for axis, cut in cuts.items():
            if axis < len(shapes.get(name, ())):
                length = index.length(cut.ids, cut.blocks)
                rows.append([length.get(column, 0) for column in columns] + [shapes[name][axis]])
    table = np.array(rows, dtype=np.float64).reshape(-1, len(columns) + 1)
    units = np.linalg.lstsq(table[:, :-2], table[:, -1] - table[:, -2])[0].round()
    widths = [int(np.clip(n * group.step, 0, group.width)) for n, group in zip(units, analysis.groups, strict=True)]
    if not analysis.groups or state_shapes(analysis.dummy_model(widths)) != shapes:
        raise InputError(
            "the network is no cut of this teacher: give its original as the teacher, or leave gradual out"
        )
    return widths
