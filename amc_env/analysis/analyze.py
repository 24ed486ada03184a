"""`analyze`: what can be pruned in a network, what cannot, and what each part costs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from torch import nn

from amc_env.analysis.costs import build_costs
from amc_env.analysis.counting import Counts, count, warn_of_uncounted
from amc_env.analysis.decisions import Decision, HeadsDecision, SparsityDecision, WidthDecision
from amc_env.analysis.droppable import find_droppable
from amc_env.analysis.group_count import least_groups
from amc_env.analysis.search_space import SearchSpace
from amc_env.base.copying import without_masks, working_copy
from amc_env.base.formatting import short_count, table
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.constraints.bounds import as_patterns
from amc_env.data.batch import Batch
from amc_env.data.reading import read_example
from amc_env.data.sizes import resized
from amc_env.errors import InputError
from amc_env.graph.blocks import Block, is_within
from amc_env.graph.export import Example, example_batch
from amc_env.graph.groups import Group, find_groups
from amc_env.graph.rules import follow_channels
from amc_env.parts.choosing import Traced, trace_whole_or_parts, without_parts
from amc_env.parts.scope import Scope
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.dry_run import DryRun
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

# For scale, ResNet-1202 has 600 groups. Layers are counted first, because tracing so many would take minutes.
MAX_GROUPS = 2000
MAX_LAYERS = 4000


class Analysis(SearchSpace):
    """The search space of one network. Printing it gives a table.

    Public: `groups` can be cut, and are in the order of an action list. `locked` are the groups that cannot, each with
    its reason in `lock`. `blocks` can be dropped whole. `macs` and `params` are those of the unpruned network.
    `parts` names the submodules that are pruned, and is empty if the whole network is.

    Internal: what `SearchSpace` has, and `gates`, which is as in `Wall`.
    """

    def __init__(
        self,
        decisions: Sequence[Decision],
        blocks: Sequence[Block],
        counts: Counts,
        program: Program,
        dry_run: DryRun,
        not_droppable: Mapping[str, str] | None = None,
    ) -> None:
        free = [decision for decision in decisions if decision.lock is None]
        super().__init__(free, blocks, build_costs(counts, program, free, blocks))
        self.locked_decisions = tuple(decision for decision in decisions if decision.lock is not None)
        self.groups = tuple(decision.group for decision in self.decisions if decision.group)
        locked = (decision.group for decision in self.locked_decisions if decision.group)
        self.locked = tuple(replace(group, width=program.channels.layer_width(group)) for group in locked)
        self.scope, self.parts, self._not_droppable = dry_run.scope, tuple(dry_run.scope.parts), not_droppable
        self.counts, self.program, self.dry_run = counts, program, dry_run
        self.macs, self.params = counts.macs[""], counts.params[""]
        index = {decision.name: number for number, decision in enumerate(self.decisions)}
        gate_of = {name: index[block.groups[0]] for block in blocks for name in block.groups}
        self.gates = np.array([gate_of.get(name, number) for name, number in index.items()], dtype=np.int64)

    @property
    def widths(self) -> list[int]:
        return [group.width for group in self.groups]

    @property
    def space(self) -> SearchSpace:
        """The part that can be sent to a worker."""
        return SearchSpace(self.decisions, self.blocks, self.costs)

    def with_program(self, program: Program) -> "Analysis":
        """The same analysis for a copy of the program, such as one on another device."""
        if program is self.program:
            return self
        decisions = self.decisions + self.locked_decisions
        return Analysis(decisions, self.blocks, self.counts, program, self.dry_run, self._not_droppable)

    def with_granularity(self, pattern: Pattern | None) -> "Analysis":
        """With a `pattern`, one sparsity decision for each layer takes the place of the width decisions."""
        if pattern is None:
            return self
        shapes, layers = self.program.trace.shapes, [layer for layer in self.program.layers if layer.is_plain]
        decisions = [SparsityDecision.of(layer, shapes[layer.weight], pattern) for layer in layers]
        if all(decision.lock for decision in decisions):
            why = f" ({decisions[0].name}: {decisions[0].lock})" if decisions else ""
            raise InputError(f"the granularity {pattern} is impossible in every layer{why}: give a smaller block")
        return Analysis(decisions, (), self.counts, self.program, self.dry_run)

    def with_whole_layers(self) -> "Analysis":
        """With the layers of a transformer as blocks, in place of their sublayers."""
        sublayers = [block for block in self.blocks if block.is_sublayer]
        layers = self.dry_run.sublayer_finder.whole_layers(self.groups, sublayers)
        failing = self.dry_run.undroppable(layers)
        blocks = [block for block in (*self.blocks, *layers) if not block.is_sublayer and block.name not in failing]
        return Analysis(
            self.decisions + self.locked_decisions, blocks, self.counts, self.program, self.dry_run, failing
        )

    def describe(self, levels: Sequence[int], plan: Plan) -> list[dict[str, Any]]:
        """The "groups" entry of `best.json` and `pruned.safetensors`. The stored keys call every level a width."""
        return [
            {"name": d.name, "producers": list(d.producers), "original_width": d.size, "width": level}
            | ({"kept": list(plan.kept[d.name])} if d.name in plan.kept else {})
            | ({"kind": d.kind} if isinstance(d, HeadsDecision) else {})
            for d, level in zip(self.decisions, levels, strict=True)
        ]

    def dummy_model(self, levels: Sequence[int]) -> nn.Module:
        """A module with the shapes that `levels` gives, but with arbitrary channels and no refit."""
        return self.dry_run.dummy_model(self._group_widths(levels), self.dropped(levels))

    def failing_groups(self, levels: Sequence[int]) -> dict[str, str]:
        """The groups whose widths break the user's `forward`, with the reasons. One cause is `squeeze()` at width 1."""
        return self.dry_run.failing_groups(self._group_widths(levels), self.dropped(levels))

    def widen_failing(self, levels: Sequence[int]) -> list[int]:
        """`levels` with each failing group widened by one step, then by another, and at last to its full width."""
        levels, attempts = list(levels), 0
        while failing := self.failing_groups(levels):
            attempts += 1
            for index, decision in enumerate(self.decisions):
                if decision.name in failing:
                    levels[index] = levels[index] + decision.step if attempts <= 2 else decision.size
            # If a gate was raised above 0, its block is kept again, so the block's other decisions get their full size.
            for index, gate in enumerate(self.gates):
                levels[index] = levels[index] or (self.decisions[index].size if levels[gate] else 0)
        return levels

    def require_dynamic_batch(self) -> None:
        if not self.program.trace.batched:
            where = f" at {source}" if (source := self.program.trace.fixed_batch_source) else ""
            raise InputError(
                f"the network fixes its batch size{where}: let forward read it as x.shape[0], not len(x), and not loop "
                "over the samples; or prune a part of it, with --submodule"
            )

    def traced_inputs(self, model: nn.Module, samples: Batch) -> Batch:
        """Samples of the user's data as the trace takes them."""
        return resized(self.scope.inputs(model, samples), self.dry_run.example.sample_shapes)

    def locks(self) -> list[dict[str, Any]]:
        """The "locked" entry of `best.json`."""
        widths = {group.name: group.width for group in self.locked}
        return [{"name": d.name, "width": widths.get(d.name, d.size), "reason": d.lock} for d in self.locked_decisions]

    def describe_parts(self) -> str | None:
        names, reason = ", ".join(self.parts), self.scope.reason
        if not names:
            return None
        return f"{names}, because {reason}" if reason else f"{names}; the costs and the budget leave out the rest"

    def _group_widths(self, levels: Sequence[int]) -> dict[Group, int]:
        return {d.group: level for d, level in zip(self.decisions, levels, strict=True) if d.group}

    def __repr__(self) -> str:
        shares = [self.costs[name].shares(self.sizes) / max(getattr(self, name), 1) for name in ("macs", "params")]
        rows = [
            [
                decision.name,
                f"{decision.size}{' heads' * (decision.kind == 'heads')}",
                f"{macs:.1%}",
                f"{params:.1%}",
                _abbreviate(decision.layers),
            ]
            for decision, macs, params in zip(self.decisions, *shares, strict=True)
        ]
        parts = [
            f"{short_count(self.macs)} MACs, {short_count(self.params)} parameters; "
            f"groups: {len(self.decisions)} to cut, {len(self.locked_decisions)} locked"
        ]
        if self.parts:
            parts.append(f"Parts: {self.describe_parts()}")
        if rows:
            parts.append(table([["group", "width", "MACs", "parameters", "layers"], *rows], "<>>><"))
        if self.blocks:
            blocks = [[block.name, block.groups[0]] for block in self.blocks]
            parts.append(table([["block", "dropped by a preserve ratio of 0 for"], *blocks], "<<"))
        if self._not_droppable:
            parts.append(table([["cannot be dropped", "reason"], *map(list, self._not_droppable.items())], "<<"))
        if self.locked_decisions:
            locks = [list(map(str, lock.values())) for lock in self.locks()]
            parts.append(table([["locked", "width", "reason"], *locks], "<><"))
        return "\n\n".join(parts)


def analyze(model: nn.Module, example: Example, *, submodule: str | Sequence[str] = ()) -> Analysis:
    """Find the groups and blocks of `model`, or only of its parts `submodule`.

    `example` is an input batch, a tuple of forward's arguments, or a mapping.
    """
    return analyze_within(Scope(), model, read_example(model, example), as_patterns(submodule))


def analyze_within(scope: Scope, model: nn.Module, example: Example, submodules: Sequence[str] = ()) -> Analysis:
    """`analyze`, with the version and the output of `scope`."""
    layers = sum(parameter.ndim > 1 for parameter in without_masks(model).parameters())
    if layers > MAX_LAYERS:
        raise InputError(f"the network has {layers:,} layers, and at most {MAX_LAYERS:,} are traced: prune it in parts")
    working = working_copy(model)
    samples = example if isinstance(example, Batch) and example.sizes is None else example_batch(example)
    if layers > MAX_GROUPS and not submodules:
        _check_group_count(least_groups(working, example_batch(samples)))
    traced = trace_whole_or_parts(working, samples, scope, submodules)
    analysis = _analyze_trace(traced, model, working)
    if traced.scope.reason and not analysis.groups:
        return _analyze_trace(without_parts(working, traced.example, scope, traced.failure), model, working)
    return analysis


def _analyze_trace(traced: Traced, model: nn.Module, working: nn.Module) -> Analysis:
    scope = traced.scope
    counts = count(working, traced.example)
    trace = replace(traced.trace, repeats=_repeats(traced, working, counts), frozen=_frozen(model, scope))
    warn_of_uncounted(trace)
    tracker = (
        follow_channels(trace, "code outside the parts reads it") if traced.scope.wiring else follow_channels(trace)
    )
    groups, channels = find_groups(tracker)
    _check_group_count(len(groups))
    dry_run = DryRun(working, traced, Program(trace, groups, channels))
    dry_run, failures = _repaired(dry_run, [group for group in groups if group.lock is None])
    groups = tuple(replace(group, lock=failures.get(group.name, group.lock)) for group in groups)
    blocks, reasons = find_droppable(dry_run, [group for group in groups if group.lock is None])
    return Analysis(
        [(HeadsDecision if group.has_heads else WidthDecision).of(group) for group in groups],
        blocks,
        counts.of_parts(traced.scope.parts) if traced.scope.costs_parts_only else counts,
        dry_run.program,
        dry_run,
        reasons,
    )


def _check_group_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise InputError(
            f"the network has {count:,} groups or more, and at most {MAX_GROUPS:,} can be searched: prune it in parts"
        )


def _repaired(dry_run: DryRun, groups: Sequence[Group]) -> tuple[DryRun, dict[str, str]]:
    """The dry run with the size attributes that `groups` need, and the reasons why some of them still fail it."""
    if dry_run.scope.version == FIRST_ANALYSIS:
        return dry_run, dry_run.locks()
    dry_run = dry_run.repaired([group for group in groups if group.has_heads])
    if not groups or dry_run.passes():
        return dry_run, dry_run.known_failures
    dry_run = dry_run.repaired([group for group in groups if not group.has_heads])
    failures = dry_run.locks()
    # The group that was tried for its kind may have needed no attribute, while others do.
    repaired = dry_run.repaired([group for group in groups if group.name in failures and not group.has_heads])
    return (dry_run, failures) if repaired is dry_run else (repaired, repaired.locks())


def _repeats(traced: Traced, working: nn.Module, counts: Counts) -> dict[str, Fraction]:
    """A part is traced on a few of its rows, so its MACs are scaled up to those that it has in the whole network."""
    trace, scope = traced.trace, traced.scope
    in_trace = count(scope.only_parts(working), traced.inputs).macs if scope.wiring else {}
    scales = {name: Fraction(counts.macs.get(name, 0), in_trace[name]) for name in scope.parts if in_trace.get(name)}
    scaled = {
        op.output: scale for op in trace.operations for part, scale in scales.items() if is_within(op.module, part)
    }
    return scaled | dict(trace.repeats)


def _frozen(model: nn.Module, scope: Scope) -> frozenset[str]:
    names = frozenset(name for name, weight in without_masks(model).named_parameters() if not weight.requires_grad)
    is_mixed = any(weight.requires_grad for weight in model.parameters())
    return names if is_mixed and scope.version > FIRST_ANALYSIS else frozenset()


def _abbreviate(names: tuple[str, ...], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
