"""MACs and parameters as exact functions of the groups' widths."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from amc_env.graph.export import TRACED_BATCH, run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.rules import CONVOLUTIONS
from amc_env.graph.trace import Trace

# In a term, the index of a factor that is always 1.
ONE = -1


@dataclass(frozen=True, eq=False)
class Cost:
    """cost(w) = sum over terms of coefficient * w[left] * w[right], where w[ONE] = 1."""

    coefficients: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_terms(cls, terms: Mapping[tuple[int, int], int]) -> "Cost":
        left, right = np.array(list(terms), dtype=np.int64).T
        return cls(np.array(list(terms.values()), dtype=np.int64), left, right)

    def __call__(self, widths: Sequence[int] | np.ndarray) -> Any:
        """The cost of one list of widths, or of each row of a matrix of them."""
        widths = np.asarray(widths, dtype=np.int64)
        factors = np.concatenate([widths, np.ones((*widths.shape[:-1], 1), dtype=np.int64)], axis=-1)
        return (factors[..., self.left] * factors[..., self.right]) @ self.coefficients

    def shares(self, widths: Sequence[int]) -> np.ndarray:
        """For each group, the cost of the layers that it touches."""
        return self(widths) - self(np.array(widths) * (1 - np.eye(len(widths), dtype=np.int64)))


def count_macs(model: nn.Module, arguments: tuple[Any, ...]) -> int:
    """Multiply-accumulates for one sample of a batch of `TRACED_BATCH`."""
    with FlopCounterMode(display=False) as counter:
        run_example(model, arguments)
    return counter.get_total_flops() // (2 * TRACED_BATCH)


def build_costs(
    model: nn.Module, total_macs: int, trace: Trace, channels: ChannelMap, groups: Sequence[Group]
) -> dict[str, Cost]:
    """Both costs over the widths of `groups`. What no width changes is the rest of the measured total."""
    group_of = np.full(channels.count, ONE)
    for index, group in enumerate(groups):
        group_of[channels.starts[group.name] :][: group.width] = index

    def polynomial(uses: Mapping[str, int], total: int) -> Cost:
        terms: Counter[tuple[int, int]] = Counter({(ONE, ONE): total})
        for tensor, times in uses.items():
            # Each cut axis has a length that is linear in the widths.
            lengths = [{ONE: 1}, {ONE: 1}]
            scale = times * trace.state[tensor].numel()
            terms[ONE, ONE] -= scale
            for slot, cut in enumerate(channels.cuts.get(tensor, ())):
                counts = Counter(group_of[cut.ids].tolist())
                lengths[slot] = {g: n if g == ONE else n // groups[g].width for g, n in counts.items()}
                scale //= len(cut.ids)
            for (left, m), (right, n) in product(lengths[0].items(), lengths[1].items()):
                terms[left, right] += scale * m * n
        return Cost.from_terms(terms)

    places: Counter[str] = Counter()
    for operation in trace.operations:
        if operation.kind in (*CONVOLUTIONS, "linear") and operation.argument("weight").name in channels.cuts:
            weight = operation.argument("weight").name
            places[weight] += math.prod(trace.shapes[operation.output]) // (TRACED_BATCH * trace.shapes[weight][0])
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {
        "macs": polynomial(places, total_macs),
        "params": polynomial(
            {name: 1 for name in channels.cuts if name in parameters},
            sum(p.numel() for p in model.parameters()),
        ),
    }
