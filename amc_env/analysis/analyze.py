"""`analyze`: what can be pruned in a network, what cannot, and what each part costs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from amc_env.analysis.costs import build_costs
from amc_env.analysis.counting import Counts, count
from amc_env.analysis.decisions import Decision, SparsityDecision, WidthDecision
from amc_env.base.copying import without_masks, working_copy
from amc_env.base.formatting import short_count, table
from amc_env.errors import InputError, first_line
from amc_env.graph.blocks import Block, find_blocks
from amc_env.graph.export import Example, example_batch, failing_line
from amc_env.graph.groups import Group, find_groups
from amc_env.graph.rules import follow_channels
from amc_env.graph.trace import trace_network
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.dry_run import DryRun
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

# For scale, ResNet-1202 has 600 groups. Layers are counted first, because tracing so many would take minutes.
MAX_GROUPS = 2000
MAX_LAYERS = 4000


class Analysis:
    """The search space of one network. Printing it gives a table.

    Public: `groups` can be cut, and are in the order of an action list. `locked` are the groups that cannot, each with
    its reason in `lock`. `blocks` can be dropped whole. `macs` and `params` are those of the unpruned network.

    Internal: `decisions` are the steps of an episode, and `sizes` their levels in the unpruned network. `costs` maps
    "macs" and "params" to functions of the levels. `gates` is as in `Wall`.
    """

    def __init__(
        self, decisions: Sequence[Decision], blocks: Sequence[Block], counts: Counts, program: Program, dry_run: DryRun
    ) -> None:
        self.decisions = tuple(decision for decision in decisions if decision.lock is None)
        self.locked_decisions = tuple(decision for decision in decisions if decision.lock is not None)
        self.groups = tuple(decision.group for decision in self.decisions if decision.group)
        self.locked = tuple(decision.group for decision in self.locked_decisions if decision.group)
        self.blocks, self.counts, self.program, self.dry_run = tuple(blocks), counts, program, dry_run
        self.macs, self.params = counts.macs[""], counts.params[""]
        self.costs = build_costs(counts, program, self.decisions, blocks)
        index = {decision.name: number for number, decision in enumerate(self.decisions)}
        gate_of = {name: index[block.groups[0]] for block in blocks for name in block.groups}
        self.gates = np.array([gate_of.get(name, number) for name, number in index.items()], dtype=np.int64)

    @property
    def widths(self) -> list[int]:
        return [group.width for group in self.groups]

    @property
    def sizes(self) -> list[int]:
        return [decision.size for decision in self.decisions]

    def with_program(self, program: Program) -> "Analysis":
        """The same analysis for a copy of the program, such as one on another device."""
        if program is self.program:
            return self
        return Analysis(self.decisions + self.locked_decisions, self.blocks, self.counts, program, self.dry_run)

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

    def action_list(self, levels: Sequence[int]) -> list[float]:
        return [level / decision.size for level, decision in zip(levels, self.decisions, strict=True)]

    def dropped(self, levels: Sequence[int]) -> tuple[Block, ...]:
        at_zero = {decision.name for decision, level in zip(self.decisions, levels, strict=True) if not level}
        return tuple(block for block in self.blocks if block.groups[0] in at_zero)

    def plan(self, levels: Sequence[int], orders: Mapping[str, Tensor | None]) -> Plan:
        """The plan for `levels`. `orders` has each decision's `Ranking.order`, by name."""
        parts = (d.plan(level, orders[d.name]) for d, level in zip(self.decisions, levels, strict=True))
        return Plan.combine([*parts, Plan(dropped=self.dropped(levels))])

    def describe(self, levels: Sequence[int], plan: Plan) -> list[dict[str, Any]]:
        """The "groups" entry of `best.json` and `pruned.safetensors`. The stored keys call every level a width."""
        return [
            {"name": d.name, "producers": list(d.producers), "original_width": d.size, "width": level}
            | ({"kept": list(plan.kept[d.name])} if d.name in plan.kept else {})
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
            raise InputError("the network fixes its batch size: let forward read it as x.shape[0], not len(x)")

    def _group_widths(self, levels: Sequence[int]) -> dict[Group, int]:
        return {d.group: level for d, level in zip(self.decisions, levels, strict=True) if d.group}

    def __repr__(self) -> str:
        shares = [self.costs[name].shares(self.sizes) / max(getattr(self, name), 1) for name in ("macs", "params")]
        rows = [
            [decision.name, str(decision.size), f"{macs:.1%}", f"{params:.1%}", _abbreviate(decision.layers)]
            for decision, macs, params in zip(self.decisions, *shares, strict=True)
        ]
        parts = [
            f"{short_count(self.macs)} MACs, {short_count(self.params)} parameters; "
            f"groups: {len(self.decisions)} to cut, {len(self.locked_decisions)} locked"
        ]
        if rows:
            parts.append(table([["group", "width", "MACs", "parameters", "layers"], *rows], "<>>><"))
        if self.blocks:
            blocks = [[block.name, block.groups[0]] for block in self.blocks]
            parts.append(table([["block", "dropped by a preserve ratio of 0 for"], *blocks], "<<"))
        if self.locked_decisions:
            locks = [[decision.name, str(decision.size), str(decision.lock)] for decision in self.locked_decisions]
            parts.append(table([["locked", "width", "reason"], *locks], "<><"))
        return "\n\n".join(parts)


def analyze(model: nn.Module, example: Example) -> Analysis:
    """Find the groups and blocks of `model`. `example` is an input batch, or a tuple of forward's arguments."""
    layers = sum(parameter.ndim > 1 for parameter in without_masks(model).parameters())
    if layers > MAX_LAYERS:
        raise InputError(f"the network has {layers:,} layers, and at most {MAX_LAYERS:,} are traced: prune it in parts")
    model, batch = working_copy(model), example_batch(example)
    try:
        counts = count(model, batch)
    except Exception as error:  # the user's forward can raise anything
        raise InputError(
            f"the network fails on its input{failing_line(error)} ({first_line(error)[:160]}): "
            "give a batch with the shape and type that it was trained on"
        ) from error
    trace = trace_network(model, batch)
    groups, channels = find_groups(follow_channels(trace))
    if len(groups) > MAX_GROUPS:
        raise InputError(
            f"the network has {len(groups):,} groups, and at most {MAX_GROUPS:,} can be searched: prune it in parts"
        )
    program = Program(trace, groups, channels)
    dry_run = DryRun(model, batch, program)
    failures = dry_run.locks()
    groups = tuple(replace(group, lock=failures.get(group.name, group.lock)) for group in groups)
    blocks = dry_run.droppable(find_blocks(trace, [group for group in groups if group.lock is None]))
    return Analysis([WidthDecision.of(group) for group in groups], blocks, counts, program, dry_run)


def _abbreviate(names: tuple[str, ...], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
