"""MACs and parameters as exact functions of the decisions' levels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from amc_env.analysis.counting import Counts
from amc_env.analysis.decisions import Decision
from amc_env.graph.blocks import Block
from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.groups import ChannelMap
from amc_env.graph.operators import TRANSPOSED_CONVOLUTIONS
from amc_env.surgery.program import Program

# Stands in for a decision's index where a term has the constant factor 1, or no gate.
ONE = -1


class CostTable:
    """The sum over some decisions i of table[i][level of i]."""

    def __init__(self, tables: Mapping[int, np.ndarray]) -> None:
        self._decisions, self._values = np.array(list(tables)), np.concatenate(list(tables.values()))
        self._starts = np.cumsum([0, *map(len, tables.values())])[:-1]

    def __call__(self, levels: np.ndarray) -> Any:
        return self._values[self._starts + levels[..., self._decisions]].sum(-1)


@dataclass(frozen=True, eq=False)
class Cost:
    """cost(levels) = table(levels) + sum over terms t of coefficient[t] * u[left[t]] * u[right[t]] * (u[gate[t]] > 0).

    Here u = levels / steps, and u[ONE] = 1. A layer's cost is its inputs times its outputs, so the sum is quadratic. A
    term inside a block has that block's gate, and vanishes when the block is dropped.
    """

    coefficients: np.ndarray
    left: np.ndarray
    right: np.ndarray
    gates: np.ndarray
    steps: Sequence[int] | int = 1
    table: CostTable | None = None

    @classmethod
    def from_terms(cls, terms: Mapping[tuple[int, ...], int], steps: Sequence[int] | int = 1) -> Self:
        """`terms` maps (left, right, gate), or (left, right) for a term with no gate, to its coefficient."""
        left, right, gates = np.array([(*key, ONE)[:3] for key in terms], dtype=np.int64).T
        return cls(np.array(list(terms.values()), dtype=np.int64), left, right, gates, steps)

    def __call__(self, levels: Sequence[int] | np.ndarray) -> Any:
        """The cost of one vector of levels, or of each row of a matrix."""
        levels = np.asarray(levels, dtype=np.int64)
        u = with_one(levels // np.asarray(self.steps, dtype=np.int64))
        total = (u[..., self.left] * u[..., self.right] * (u > 0)[..., self.gates]) @ self.coefficients
        return total + self.table(levels) if self.table else total

    def shares(self, levels: Sequence[int]) -> np.ndarray:
        """For each decision, the cost of the layers that it touches: what level 0 would save, ignoring gates."""
        ungated = replace(self, gates=np.full_like(self.gates, ONE))
        return self(levels) - ungated(np.array(levels) * (1 - np.eye(len(levels), dtype=np.int64)))


def with_one(levels: np.ndarray) -> np.ndarray:
    """Append a 1 to the last axis, so that the index `ONE` reads it."""
    return np.concatenate([levels, np.ones((*levels.shape[:-1], 1), dtype=np.int64)], axis=-1)


class DecisionIndex:
    """Looks up which decisions control a tensor's axis, and which gate controls a module."""

    def __init__(self, channels: ChannelMap, decisions: Sequence[Decision], blocks: Sequence[Block]) -> None:
        self.steps = [decision.step for decision in decisions]
        self._units = {ONE: 1} | {index: decision.size // decision.step for index, decision in enumerate(decisions)}
        self._decision_of = np.full(channels.count, ONE)
        for index, decision in enumerate(decisions):
            if decision.group:
                self._decision_of[channels.span(decision.group)] = index
        names = [decision.name for decision in decisions]
        self._gates = {name: names.index(b.groups[0]) for b in blocks for name in (*b.modules, *b.values)}

    def length(self, ids: np.ndarray, blocks: int = 1) -> dict[int, int]:
        """The length of an axis that holds the channels `ids`, as {i: n} such that length = sum of n * u[i]."""
        return {i: n // (blocks * self._units[i]) for i, n in Counter(self._decision_of[ids].tolist()).items()}

    def gate(self, name: str) -> int:
        """The gate of the block that holds this module, tensor or value, or `ONE` if no block does."""
        while name and name not in self._gates:
            name = name.rpartition(".")[0]
        return self._gates.get(name, ONE)


def build_costs(
    counts: Counts, program: Program, decisions: Sequence[Decision], blocks: Sequence[Block]
) -> dict[str, Cost]:
    """The "macs" and "params" functions. Whatever no decision changes stays in the constant term."""
    shapes, cuts = program.trace.shapes, program.channels.cuts
    index = DecisionIndex(program.channels, decisions, blocks)

    def build(cost: str, totals: Mapping[str, int], per_element: Mapping[str, int]) -> Cost:
        """`per_element` gives, for each tensor that can be narrowed, the cost of one of its elements."""
        terms: Counter[tuple[int, ...]] = Counter({(ONE, ONE, ONE): totals[""]})
        for block in blocks:
            total = sum(totals.get(module, 0) for module in block.modules)
            terms[ONE, ONE, ONE] -= total
            terms[ONE, ONE, index.gate(block.name)] += total
        for name, heads in program.channels.products.items() if cost == "macs" else ():
            per_head = round(heads.macs * program.trace.repeats.get(name, 1) / len(heads.ids))
            terms[ONE, ONE, index.gate(name)] -= per_head * len(heads.ids)
            for decision, count in index.length(heads.ids).items():
                terms[decision, ONE, index.gate(name)] += per_head * count
        for tensor, element_cost in per_element.items():
            scale, gate = element_cost * math.prod(shapes[tensor]), index.gate(tensor)
            terms[ONE, ONE, gate] -= scale
            lengths = []
            for axis, cut in cuts[tensor].items():
                if set(length := index.length(cut.ids, cut.blocks)) != {ONE}:
                    lengths.append(length)
                    scale //= shapes[tensor][axis]
            first, second = (*lengths, {ONE: 1}, {ONE: 1})[:2]
            for (left, m), (right, n) in product(first.items(), second.items()):
                terms[left, right, gate] += scale * m * n
        quadratic = Cost.from_terms({key: n for key, n in terms.items() if n or key == (ONE, ONE, ONE)}, index.steps)
        tables = {i: table for i, decision in enumerate(decisions) if (table := decision.cost_change(cost)) is not None}
        return replace(quadratic, table=CostTable(tables) if tables else None)

    return {
        "macs": build("macs", counts.macs, _macs_per_weight(program)),
        "params": build("params", counts.params, {name: 1 for name in cuts if name in counts.parameter_names}),
    }


def _macs_per_weight(program: Program) -> Counter[str]:
    """A weight is applied once at each output position or, in a transposed convolution, at each input position."""
    positions: Counter[str] = Counter()
    for name, channels in program.channels.layer_channels.items():
        operation = program.trace.producers[name]
        if (weight := operation.argument("weight").name) in program.channels.cuts:
            is_transposed = operation.kind in TRANSPOSED_CONVOLUTIONS
            value, ids = (operation.inputs[0], channels.inputs) if is_transposed else (name, channels.outputs)
            count = math.prod(program.trace.shapes[value]) // (TRACED_BATCH * len(ids))
            positions[weight] += round(count * program.trace.repeats.get(name, 1))
    return positions
