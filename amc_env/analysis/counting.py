"""Counting the MACs and parameters of the unpruned network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from amc_env.data.batch import Batch
from amc_env.graph.export import TRACED_BATCH, run_example


@dataclass(frozen=True)
class Counts:
    """`macs` (for one sample) and `params` by submodule name. The whole network is under ""."""

    macs: dict[str, int]
    params: dict[str, int]
    parameter_names: frozenset[str]


def count(model: nn.Module, example: Batch) -> Counts:
    """`example` must hold `TRACED_BATCH` samples."""
    modules = model.named_modules(remove_duplicate=False)
    params = {name: sum(parameter.numel() for parameter in module.parameters()) for name, module in modules}
    names = frozenset(name for name, _ in model.named_parameters(remove_duplicate=False))
    return Counts(_count_macs(model, example), params, names)


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent_flops(x: Sequence[int], first: Sequence[int], second: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * (math.prod(first) + math.prod(second))


# PyTorch's counter has no formula for these CPU kernels.
EXTRA_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten.mkldnn_rnn_layer: _recurrent_flops,
}


def _count_macs(model: nn.Module, example: Batch) -> dict[str, int]:
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the counter would give a fused transformer layer 0
    try:
        with FlopCounterMode(display=False, custom_mapping=EXTRA_FORMULAS) as counter:
            run_example(model, example)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    # The counter prefixes each submodule's name with the network's class.
    flops = {name.partition(".")[2]: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    return {name: total // (2 * TRACED_BATCH) for name, total in (flops | {"": counter.get_total_flops()}).items()}
