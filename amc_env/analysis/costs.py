"""MACs and parameters as exact functions of the groups' widths."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from amc_env.graph.blocks import Block
from amc_env.graph.export import TRACED_BATCH, run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.operators import TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Trace

# In a term, the index of a factor that is always 1.
ONE = -1


@dataclass(frozen=True, eq=False)
class Cost:
    """cost(w) = sum over terms of coefficient * u[left] * u[right], where u = w / steps and u[ONE] = 1.

    A term lies in the block whose first group its entry of `gates` names, and goes when that width is 0.
    """

    coefficients: np.ndarray
    left: np.ndarray
    right: np.ndarray
    gates: np.ndarray
    steps: Sequence[int] | int = 1

    @classmethod
    def from_terms(cls, terms: Mapping[tuple[int, ...], int], steps: Sequence[int] | int = 1) -> "Cost":
        """From coefficients by (left, right, gate), or by (left, right) where there is no gate."""
        left, right, gates = np.array([(*key, ONE)[:3] for key in terms], dtype=np.int64).T
        return cls(np.array(list(terms.values()), dtype=np.int64), left, right, gates, steps)

    def __call__(self, widths: Sequence[int] | np.ndarray) -> Any:
        """The cost of one list of widths, or of each row of a matrix of them."""
        factors = with_one(np.asarray(widths, dtype=np.int64) // np.asarray(self.steps, dtype=np.int64))
        return (factors[..., self.left] * factors[..., self.right] * (factors > 0)[..., self.gates]) @ self.coefficients

    def shares(self, widths: Sequence[int]) -> np.ndarray:
        """For each group, the cost of the layers that it touches."""
        ungated = replace(self, gates=np.full_like(self.gates, ONE))
        return self(widths) - ungated(np.array(widths) * (1 - np.eye(len(widths), dtype=np.int64)))


class Table:
    """cost(w) = rest + sum over groups g of counts[g][w[g]]."""

    def __init__(self, rest: int, counts: Sequence[np.ndarray]) -> None:
        self._rest, self._counts = rest, np.concatenate(counts)
        self._firsts = np.cumsum([0, *map(len, counts[:-1])])

    def __call__(self, widths: Sequence[int] | np.ndarray) -> Any:
        return self._rest + self.shares(widths).sum(-1)

    def shares(self, widths: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.asarray(self._counts[self._firsts + np.asarray(widths, dtype=np.int64)])


def with_one(widths: np.ndarray) -> np.ndarray:
    return np.concatenate([widths, np.ones((*widths.shape[:-1], 1), dtype=np.int64)], axis=-1)


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent_flops(x: Sequence[int], first: Sequence[int], second: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * (math.prod(first) + math.prod(second))


# PyTorch's counter has no formula for these CPU kernels.
UNCOUNTED = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten.mkldnn_rnn_layer: _recurrent_flops,
}


def count_macs(model: nn.Module, arguments: tuple[Any, ...]) -> dict[str, int]:
    """Multiply-accumulates for one sample of a batch of `TRACED_BATCH`, by submodule. The whole is under ""."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # a fused transformer layer would count as nothing
    try:
        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            run_example(model, arguments)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    # The counter's names begin with the network's class.
    flops = {name.partition(".")[2]: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    return {name: count // (2 * TRACED_BATCH) for name, count in (flops | {"": counter.get_total_flops()}).items()}


class GroupIndex:
    """Where channels, tensors and values lie among the groups of an action list."""

    def __init__(self, channels: ChannelMap, groups: Sequence[Group], blocks: Sequence[Block]) -> None:
        self.steps = [group.step for group in groups]
        self._units = {ONE: 1} | {index: group.width // group.step for index, group in enumerate(groups)}
        self._group_of = np.full(channels.count, ONE)
        for index, group in enumerate(groups):
            self._group_of[channels.span(group)] = index
        names = [group.name for group in groups]
        self._gates = {name: names.index(b.groups[0]) for b in blocks for name in (b.name, *b.values)}

    def length(self, ids: np.ndarray, blocks: int = 1) -> dict[int, int]:
        """An axis's length is linear in the widths: by group, what each of its steps adds."""
        return {g: n // (blocks * self._units[g]) for g, n in Counter(self._group_of[ids].tolist()).items()}

    def gate(self, name: str) -> int:
        """The first group of the block that holds this module, tensor or value; else `ONE`."""
        while name and name not in self._gates:
            name = name.rpartition(".")[0]
        return self._gates.get(name, ONE)


def build_costs(
    model: nn.Module,
    macs: Mapping[str, int],
    trace: Trace,
    channels: ChannelMap,
    groups: Sequence[Group],
    blocks: Sequence[Block],
) -> dict[str, Cost | Table]:
    """Both costs over the widths of `groups`. What no width changes is the rest of the measured totals."""
    index = GroupIndex(channels, groups, blocks)

    def polynomial(uses: Mapping[str, int], total_of: Callable[[str], int]) -> Cost:
        terms: Counter[tuple[int, ...]] = Counter({(ONE, ONE, ONE): total_of("")})
        for block in blocks:
            terms[ONE, ONE, ONE] -= total_of(block.name)
            terms[ONE, ONE, index.gate(block.name)] += total_of(block.name)
        for tensor, times in uses.items():
            scale, gate = times * math.prod(trace.shapes[tensor]), index.gate(tensor)
            terms[ONE, ONE, gate] -= scale
            lengths = []
            for axis, cut in channels.cuts[tensor].items():
                if set(length := index.length(cut.ids, cut.blocks)) != {ONE}:
                    lengths.append(length)
                    scale //= trace.shapes[tensor][axis]
            first, second = (*lengths, {ONE: 1}, {ONE: 1})[:2]
            for (left, m), (right, n) in product(first.items(), second.items()):
                terms[left, right, gate] += scale * m * n
        return Cost.from_terms({key: n for key, n in terms.items() if n or key == (ONE, ONE, ONE)}, index.steps)

    positions: Counter[str] = Counter()
    for name, sides in channels.layer_channels.items():
        operation = trace.producers[name]
        if (weight := operation.argument("weight").name) in channels.cuts:
            # A weight is applied once at each place of the output or, if transposed, of the input.
            value, ids = (
                (operation.inputs[0], sides.inputs)
                if operation.kind in TRANSPOSED_CONVOLUTIONS
                else (name, sides.outputs)
            )
            positions[weight] += math.prod(trace.shapes[value]) // (TRACED_BATCH * len(ids))
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {
        "macs": polynomial(positions, lambda name: macs.get(name, 0)),
        "params": polynomial(
            {name: 1 for name in channels.cuts if name in parameters},
            lambda name: sum(p.numel() for p in model.get_submodule(name).parameters()),
        ),
    }
