"""MACs and parameters as exact functions of the groups' widths."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from amc_env.graph.export import TRACED_BATCH, run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.operators import TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Trace

# In a term, the index of a factor that is always 1.
ONE = -1


@dataclass(frozen=True, eq=False)
class Cost:
    """cost(w) = sum over terms of coefficient * u[left] * u[right], where u = w / steps and u[ONE] = 1."""

    coefficients: np.ndarray
    left: np.ndarray
    right: np.ndarray
    steps: Sequence[int] | int = 1

    @classmethod
    def from_terms(cls, terms: Mapping[tuple[int, int], int], steps: Sequence[int] | int = 1) -> "Cost":
        left, right = np.array(list(terms), dtype=np.int64).T
        return cls(np.array(list(terms.values()), dtype=np.int64), left, right, steps)

    def __call__(self, widths: Sequence[int] | np.ndarray) -> Any:
        """The cost of one list of widths, or of each row of a matrix of them."""
        widths = np.asarray(widths, dtype=np.int64) // np.asarray(self.steps, dtype=np.int64)
        factors = np.concatenate([widths, np.ones((*widths.shape[:-1], 1), dtype=np.int64)], axis=-1)
        return (factors[..., self.left] * factors[..., self.right]) @ self.coefficients

    def shares(self, widths: Sequence[int]) -> np.ndarray:
        """For each group, the cost of the layers that it touches."""
        return self(widths) - self(np.array(widths) * (1 - np.eye(len(widths), dtype=np.int64)))


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent_flops(x: Sequence[int], first: Sequence[int], second: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * (math.prod(first) + math.prod(second))


# PyTorch's counter has no formula for these CPU kernels.
UNCOUNTED = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten.mkldnn_rnn_layer: _recurrent_flops,
}


def count_macs(model: nn.Module, arguments: tuple[Any, ...]) -> int:
    """Multiply-accumulates for one sample of a batch of `TRACED_BATCH`."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # a fused transformer layer would count as nothing
    try:
        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            run_example(model, arguments)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    return counter.get_total_flops() // (2 * TRACED_BATCH)


def build_costs(
    model: nn.Module, total_macs: int, trace: Trace, channels: ChannelMap, groups: Sequence[Group]
) -> dict[str, Cost]:
    """Both costs over the widths of `groups`. What no width changes is the rest of the measured total."""
    group_of = np.full(channels.count, ONE)
    for index, group in enumerate(groups):
        group_of[channels.span(group)] = index

    units = {ONE: 1} | {index: group.width // group.step for index, group in enumerate(groups)}

    def polynomial(uses: Mapping[str, int], total: int) -> Cost:
        terms: Counter[tuple[int, int]] = Counter({(ONE, ONE): total})
        for tensor, times in uses.items():
            scale = times * math.prod(trace.shapes[tensor])
            terms[ONE, ONE] -= scale
            # Each cut axis has a length that is linear in the widths.
            lengths = []
            for axis, cut in channels.cuts[tensor].items():
                counts = Counter(group_of[cut.ids].tolist())
                if set(counts) != {ONE}:
                    lengths.append({g: n // (cut.blocks * units[g]) for g, n in counts.items()})
                    scale //= trace.shapes[tensor][axis]
            first, second = (*lengths, {ONE: 1}, {ONE: 1})[:2]
            for (left, m), (right, n) in product(first.items(), second.items()):
                terms[left, right] += scale * m * n
        return Cost.from_terms(terms, [group.step for group in groups])

    places: Counter[str] = Counter()
    for name, sides in channels.sides.items():
        operation = trace.writers[name]
        if (weight := operation.argument("weight").name) in channels.cuts:
            # A weight is applied once at each place of the output or, if transposed, of the input.
            value, ids = (
                (operation.inputs[0], sides.inputs)
                if operation.kind in TRANSPOSED_CONVOLUTIONS
                else (name, sides.outputs)
            )
            places[weight] += math.prod(trace.shapes[value]) // (TRACED_BATCH * len(ids))
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {
        "macs": polynomial(places, total_macs),
        "params": polynomial(
            {name: 1 for name in channels.cuts if name in parameters},
            sum(p.numel() for p in model.parameters()),
        ),
    }
