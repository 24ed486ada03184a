"""Chooses what can be dropped: whole blocks, or else the attention and feed-forward sublayers within them."""

from collections.abc import Sequence

from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.graph.blocks import Block, find_blocks, is_within
from amc_env.graph.groups import Group
from amc_env.graph.operators import LINEARS
from amc_env.surgery.dry_run import DryRun


def find_droppable(dry_run: DryRun, groups: Sequence[Group]) -> tuple[list[Block], dict[str, str]]:
    """The blocks that pass the dry run, in the order of `groups`, and the reasons why other modules do not."""
    trace, with_heads = dry_run.program.trace, {group.name for group in groups if group.has_heads}
    blocks, reasons = find_blocks(trace, groups)
    has_linears = sum(operation.kind in LINEARS for operation in trace.operations) > 1
    sublayers = dry_run.sublayer_finder.sublayers(groups) if trace.version > FIRST_ANALYSIS and has_linears else []

    def passing(candidates: Sequence[Block]) -> list[Block]:
        failures = dry_run.undroppable(candidates)
        reasons.update(failures)
        return [block for block in candidates if block.name not in failures]

    def outside(outer: Sequence[Block]) -> list[Block]:
        return [each for each in sublayers if not any(each.groups[0] in block.groups for block in outer)]

    def is_divided(block: Block) -> bool:
        inner = {each.groups[0] for each in sublayers}.intersection(block.groups)
        return len(inner) > 1 and not with_heads.isdisjoint(inner)

    divided = list(filter(is_divided, blocks))
    whole = passing([block for block in blocks if block not in divided])
    sublayers = passing(outside(whole))
    whole += passing([block for block in divided if not is_divided(block)])
    sublayers = outside(whole)

    order = [group.name for group in groups]
    found = sorted(whole + sublayers, key=lambda block: order.index(block.groups[0])) if sublayers else whole
    modules = [module for block in found for module in block.modules]
    covered = {trace.consumers[block.output][0].module for block in sublayers}
    return found, {
        name: reason
        for name, reason in reasons.items()
        if name not in covered and not any(is_within(name, module) for module in modules)
    }
