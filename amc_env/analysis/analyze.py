"""`analyze`: what can be cut in a network, what cannot, and what each part costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from amc_env.analysis.costs import Cost, Table, build_costs, count_macs
from amc_env.base.copying import without_masks, working_copy
from amc_env.base.formatting import short_count, table
from amc_env.errors import InputError, first_line
from amc_env.graph.blocks import Block, find_blocks
from amc_env.graph.export import Example, as_arguments, failing_line
from amc_env.graph.groups import Group, find_groups
from amc_env.graph.rules import follow_channels
from amc_env.graph.trace import trace_network
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.dry_run import DryRun
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

# ResNet-1202 has 600 groups. The count of layers is known before the trace, which would take many minutes.
MAX_GROUPS = 2000
MAX_LAYERS = 4000


@dataclass(frozen=True, eq=False)
class Analysis:
    """`groups` can be cut, and are in the order of an action list. Each of `locked` has its reason in `lock`.

    `blocks` can be dropped whole. With a `pattern`, the groups are layers whose weights become sparse.
    """

    groups: tuple[Group, ...]
    locked: tuple[Group, ...]
    blocks: tuple[Block, ...]
    macs: int
    params: int
    costs: dict[str, Cost | Table] = field(repr=False)
    program: Program = field(repr=False)
    trial: DryRun = field(repr=False)
    pattern: Pattern | None = None

    @property
    def widths(self) -> list[int]:
        return [group.width for group in self.groups]

    @cached_property
    def gates(self) -> np.ndarray:
        """For each group, the index of the first group of its block; for one in no block, its own."""
        index = {group.name: number for number, group in enumerate(self.groups)}
        first = {name: index[block.groups[0]] for block in self.blocks for name in block.groups}
        return np.array([first.get(name, number) for name, number in index.items()], dtype=np.int64)

    def dropped(self, widths: Sequence[int]) -> tuple[Block, ...]:
        empty = {group.name for group, width in zip(self.groups, widths, strict=True) if not width}
        return tuple(block for block in self.blocks if block.groups[0] in empty)

    def plan(self, widths: Sequence[int], orders: Mapping[str, Tensor]) -> Plan:
        """`orders` ranks each group's channels, if it is channels that go."""
        if self.pattern is None:
            return Plan.from_orders(orders, widths, self.dropped(widths))
        rows = zip(self.groups, widths, self.costs["params"].shares(widths).tolist(), strict=True)
        return Plan({}, (), self.pattern, {group.name: most for group, width, most in rows if width < group.width})

    def dummy_model(self, widths: Sequence[int]) -> nn.Module:
        return self.trial.dummy_model(dict(zip(self.groups, widths, strict=True)), self.dropped(widths))

    def failing(self, widths: Sequence[int]) -> dict[str, str]:
        """The groups at whose widths `forward` goes wrong, as when `squeeze` meets one channel, with the reasons."""
        if self.pattern:
            return {}
        return self.trial.failing(dict(zip(self.groups, widths, strict=True)), self.dropped(widths))

    def workable(self, widths: Sequence[int]) -> list[int]:
        """`widths`, with each culprit a step or two wider or, if that does not help, whole."""
        widths, rounds = list(widths), 0
        while failing := self.failing(widths):
            rounds += 1
            for index, group in enumerate(self.groups):
                if group.name in failing:
                    widths[index] = widths[index] + group.step if rounds <= 2 else group.width
            for index, gate in enumerate(self.gates):  # a block that cannot go after all stays as a whole
                widths[index] = widths[index] or (self.groups[index].width if widths[gate] else 0)
        return widths

    def require_dynamic_batch(self) -> None:
        if not self.program.trace.batched:
            raise InputError("the network fixes its batch size: let forward read it as x.shape[0], not len(x)")

    def __repr__(self) -> str:
        shares = [self.costs[name].shares(self.widths) / max(getattr(self, name), 1) for name in ("macs", "params")]
        rows = [
            [group.name, str(group.width), f"{macs:.1%}", f"{params:.1%}", _some(group.layers)]
            for group, macs, params in zip(self.groups, *shares, strict=True)
        ]
        parts = [
            f"{short_count(self.macs)} MACs, {short_count(self.params)} parameters; "
            f"groups: {len(self.groups)} to cut, {len(self.locked)} locked"
        ]
        if self.groups:
            parts.append(table([["group", "width", "MACs", "parameters", "layers"], *rows], "<>>><"))
        if self.blocks:
            blocks = [[block.name, block.groups[0]] for block in self.blocks]
            parts.append(table([["block", "dropped by a preserve ratio of 0 for"], *blocks], "<<"))
        if self.locked:
            locks = [[group.name, str(group.width), str(group.lock)] for group in self.locked]
            parts.append(table([["locked", "width", "reason"], *locks], "<><"))
        return "\n\n".join(parts)


def analyze(model: nn.Module, example: Example) -> Analysis:
    """Find the groups of `model`. `example` is an input batch, or a tuple of forward's arguments."""
    layers = sum(parameter.ndim > 1 for parameter in without_masks(model).parameters())
    if layers > MAX_LAYERS:
        raise InputError(f"the network has {layers:,} layers, and at most {MAX_LAYERS:,} are traced: prune it in parts")
    model, arguments = working_copy(model), as_arguments(example)
    try:
        macs = count_macs(model, arguments)
    except Exception as error:  # the user's forward can raise anything
        raise InputError(
            f"the network fails on its input{failing_line(error)} ({first_line(error)[:160]}): "
            "give a batch with the shape and type that it was trained on"
        ) from error
    trace = trace_network(model, arguments)
    found, channels = find_groups(follow_channels(trace))
    if len(found) > MAX_GROUPS:
        raise InputError(
            f"the network has {len(found):,} groups, and at most {MAX_GROUPS:,} can be searched: prune it in parts"
        )
    program = Program(trace, found, channels)
    trial = DryRun(model, arguments, program)
    failures = trial.locks()
    found = tuple(replace(group, lock=failures.get(group.name, group.lock)) for group in found)
    groups = tuple(group for group in found if group.lock is None)
    blocks = trial.droppable(find_blocks(trace, groups))
    return Analysis(
        groups,
        tuple(group for group in found if group.lock is not None),
        blocks,
        macs[""],
        sum(parameter.numel() for parameter in model.parameters()),
        build_costs(model, macs, trace, channels, groups, blocks),
        program,
        trial,
    )


def _some(names: tuple[str, ...], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
