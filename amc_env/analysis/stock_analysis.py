"""`StockAnalysis`: the decisions of a transformers model that its own config can describe."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import nn

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.decisions import Decision
from amc_env.errors import InputError
from amc_env.surgery.stock import as_stock, find_config, is_pretrained

Item = TypeVar("Item")


@dataclass(frozen=True)
class Tie:
    """Decisions that one key of the config sets, so that they take one level. `levels` is None if any will do."""

    members: tuple[int, ...]
    levels: frozenset[int] | None


class StockAnalysis(Analysis):
    """The same decisions, of which only the `ties` may be cut. Its blocks are the whole layers that may be dropped.

    Each of these is proved by building the stock model and comparing its outputs.
    """

    def __init__(self, analysis: Analysis, model: nn.Module) -> None:
        if not is_pretrained(model) or analysis.parts:
            cause = "only parts of it are pruned" if is_pretrained(model) else f"it is a {type(model).__name__}"
            raise InputError(f"--stock-config needs a whole transformers model, and {cause}: leave --stock-config out")
        self._adopt(analysis.with_whole_layers())
        if not self.is_describable(self.sizes):
            raise InputError(
                "the model already differs from what its config describes: start from the original, or leave "
                "--stock-config out"
            )
        self._adopt(self, self._droppable())
        self.ties = self._find_ties()

    def _adopt(self, analysis: Analysis, names: Sequence[str] | None = None) -> None:
        blocks = [block for block in analysis.blocks if names is None or block.name in names]
        decisions = analysis.decisions + analysis.locked_decisions
        super().__init__(decisions, blocks, analysis.counts, analysis.program, analysis.dry_run)

    def is_describable(self, levels: Sequence[int]) -> bool:
        return as_stock(self.dummy_model(levels), self.dry_run.example) is not None

    def restrict(self, choices: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Of each decision's `choices`, the levels that its whole tie can take, and 0 for a layer's gate."""
        tie_of = {index: tie for tie in self.ties for index in tie.members}
        restricted = []
        for index, (decision, options) in enumerate(zip(self.decisions, choices, strict=True)):
            tie = tie_of.get(index, Tie((index,), frozenset([decision.size])))
            shared = set(tie.levels or options).intersection(*(choices[member] for member in tie.members)) - {0}
            if not shared:
                raise InputError(
                    f"the config can describe no {decision.kind} of {decision.name} within the bounds: "
                    "give all layers the same bounds, or leave --stock-config out"
                )
            restricted.append(np.array([0] * (0 in options) + sorted(shared)))
        return restricted

    def _droppable(self) -> list[str]:
        """In each list of layers, those from the first one whose removal leaves the later ones working as before.

        The very first layer stays. Some families keep in it what all layers use, and a model needs at least one.
        """
        index, names = {decision.name: number for number, decision in enumerate(self.decisions)}, list[str]()
        for blocks in _grouped(self.blocks, lambda block: block.name.rpartition(".")[0]):
            blocks = [block for block in blocks if not block.name.endswith(".0")]
            for position, block in enumerate(blocks):
                if self.is_describable(self._with([index[name] for name in block.groups], 0)):
                    names += [later.name for later in blocks[position:]]
                    break
        return names

    def _find_ties(self) -> list[Tie]:
        """A key usually sets the same place in each layer. Failing that it may set several places, as T5's do."""

        def role(index: int) -> str:
            return re.sub(r"\d+", "", self.decisions[index].name, count=1)

        ties, inner = [], [i for i, each in enumerate(self.decisions) if each.kind == "heads" or _is_in_one_layer(each)]
        for alike in _grouped(inner, lambda index: (self.decisions[index].kind, self.decisions[index].size)):
            roles = _grouped(alike, role)
            found = list(filter(None, map(self._tie, roles)))
            rest = [index for index in alike if not any(index in tie.members for tie in found)]
            ties += found + list(filter(None, [self._tie(rest)] if len(_grouped(rest, role)) > 1 else []))
        return ties

    def _tie(self, members: list[int]) -> Tie | None:
        """Most configs take any width. Each count of heads is tried, and so are eighths of a width given as a ratio."""
        first = self.decisions[members[0]]
        counts = range(first.step, first.size, first.step)
        if first.kind != "heads":
            if counts and self.is_describable(self._with(members, counts[-1])):
                return Tie(tuple(members), None)
            counts = counts[len(counts) // 8 :: len(counts) // 8 + 1]
        levels = [count for count in counts if find_config(self.dummy_model(self._with(members, count)))]
        is_proved = bool(levels) and self.is_describable(self._with(members, levels[-1]))
        return Tie(tuple(members), frozenset([*levels, first.size])) if is_proved else None

    def _with(self, indices: Sequence[int], level: int) -> list[int]:
        return [level if index in indices else size for index, size in enumerate(self.sizes)]


def _is_in_one_layer(decision: Decision) -> bool:
    owners = {match[0] if (match := re.match(r".*?\.\d+\.", f".{name}")) else None for name in decision.layers}
    return len(owners) == 1 and None not in owners


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
