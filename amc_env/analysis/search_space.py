"""`SearchSpace`: the decisions, and what a vector of their levels means. It holds nothing of the user's module."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from amc_env.analysis.costs import Cost
from amc_env.analysis.decisions import Decision
from amc_env.graph.blocks import Block
from amc_env.surgery.plan import Plan


class SearchSpace:
    """`decisions` are the steps of an episode, and `sizes` their levels in the unpruned network.

    `costs` maps "macs" and "params" to functions of the levels.
    """

    def __init__(self, decisions: Sequence[Decision], blocks: Sequence[Block], costs: Mapping[str, Cost]) -> None:
        self.decisions, self.blocks, self.costs = tuple(decisions), tuple(blocks), dict(costs)

    @property
    def sizes(self) -> list[int]:
        return [decision.size for decision in self.decisions]

    def action_list(self, levels: Sequence[int]) -> list[float]:
        return [level / decision.size for level, decision in zip(levels, self.decisions, strict=True)]

    def dropped(self, levels: Sequence[int]) -> tuple[Block, ...]:
        at_zero = {decision.name for decision, level in zip(self.decisions, levels, strict=True) if not level}
        return tuple(block for block in self.blocks if block.groups[0] in at_zero)

    def plan(self, levels: Sequence[int], orders: Mapping[str, Tensor | None]) -> Plan:
        """The plan for `levels`. `orders` has each decision's `Ranking.order`, by name."""
        parts = (d.plan(level, orders[d.name]) for d, level in zip(self.decisions, levels, strict=True))
        return Plan.combine([*parts, Plan(dropped=self.dropped(levels))])
