"""Gradual pruning: narrow the original to a pruned network's widths while it trains (after Mei et al., 2020)."""

import numpy as np
import torch
from torch import nn

from amc_env.analysis.analyze import Analysis, analyze
from amc_env.analysis.costs import ONE, DecisionIndex
from amc_env.data.batch import Batch
from amc_env.data.sizes import at_usual_size
from amc_env.errors import InputError
from amc_env.recovery.pruner import Pruner
from amc_env.surgery.module import cut_module
from amc_env.surgery.origin import state_shapes
from amc_env.surgery.plan import Plan, Selection

CUTS = 4
# The cuts are evenly spaced. The first comes before any training step, and the last after this share of the steps.
LAST_CUT = 0.3


class GradualPruning:
    """`cuts` is the number of cuts made so far. `kept` has each group's remaining channels, as original indices."""

    def __init__(self, original: nn.Module, pruned: nn.Module, samples: Batch) -> None:
        self._samples = at_usual_size(samples)
        self._original = analyze(original, self._samples)
        self._original.require_dynamic_batch()
        self._final_widths = _infer_widths(self._original, state_shapes(pruned))
        self.cuts = 0
        self.kept = {group.name: list(range(group.width)) for group in self._original.groups}

    def is_due(self, progress: float) -> bool:
        return self.cuts < CUTS and progress >= LAST_CUT * self.cuts / (CUTS - 1) - 1e-9

    def cut(self, model: nn.Module, device: torch.device) -> tuple[nn.Module, Selection]:
        """Make the next cut: choose channels by reconstruction error on the current weights, and refit.

        After cut k, a group's width is final + (1 - k / CUTS)^2 * (original - final), rounded up to the group's step.
        """
        self.cuts += 1
        remaining, wanted = (1 - self.cuts / CUTS) ** 2, {}
        for group, final in zip(self._original.groups, self._final_widths, strict=True):
            width = final + group.step * int(np.ceil(remaining * (group.width - final) / group.step))
            # Keep at least two steps of channels until the last cut. The next analysis would not see a single channel
            # as a group, and so could not drop its block.
            wanted[group.name] = max(width, min(2 * group.step, group.width)) if remaining else width
        analysis = analyze(model, self._samples)
        widths = analysis.widen_failing([wanted.get(group.name, group.width) for group in analysis.groups])
        pruner = Pruner(
            analysis.with_program(analysis.program.on(device)),
            analysis.traced_inputs(model, self._samples),
            "elimination",
        )
        plan = pruner.plan(widths)
        recovered, kept = pruner.refit(plan), plan.kept
        self.kept = {name: [old[i] for i in kept[name]] if name in kept else old for name, old in self.kept.items()}
        return recovered.as_module(model), recovered.network.selection

    def restore(self, original: nn.Module, cuts: int, kept: dict[str, list[int]]) -> tuple[nn.Module, Selection]:
        """For resuming: cut `original` to the channels `kept`, without a refit. The caller loads the weights."""
        self.cuts, analysis = cuts, self._original
        self.kept = kept = self.kept | kept  # a checkpoint of an older analysis has fewer groups
        dropped = analysis.dropped([len(kept[group.name]) for group in analysis.groups])
        selection = analysis.program.select(Plan({name: tuple(channels) for name, channels in kept.items()}, dropped))
        return cut_module(original, analysis.program, selection), selection


def _infer_widths(analysis: Analysis, shapes: dict[str, list[int]]) -> list[int]:
    """The width of each group in a pruned network, given its tensors' `shapes`.

    Every axis's length is linear in the widths, so this solves a linear system. A group with no tensors left, as in a
    dropped block, gets width 0.
    """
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
            "the network was not pruned from this teacher: give its original as the teacher, or leave gradual out"
        )
    return widths
