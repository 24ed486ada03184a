"""Counting the MACs and parameters of the unpruned network."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from amc_env.data.batch import Batch
from amc_env.errors import UncountedWarning
from amc_env.graph.export import TRACED_BATCH, run_example
from amc_env.graph.trace import Trace

UNCOUNTED_IN_ATEN = ("bilinear", "conv_tbc")


@dataclass(frozen=True)
class Counts:
    """`macs` (for one sample) and `params` by submodule name. The whole network is under ""."""

    macs: dict[str, int]
    params: dict[str, int]
    parameter_names: frozenset[str]

    def of_parts(self, names: Sequence[str]) -> "Counts":
        """With the sum over the submodules `names` in place of the whole network's counts."""
        macs, params = (each | {"": sum(each.get(name, 0) for name in names)} for each in (self.macs, self.params))
        return Counts(macs, params, self.parameter_names)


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


def _deformable_flops(x: Sequence[int], weight: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


# PyTorch's counter has no formula for these kernels.
EXTRA_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten.mkldnn_rnn_layer: _recurrent_flops,
}


def warn_of_uncounted(trace: Trace) -> None:
    """Name each operator that applies a weight matrix, and that neither PyTorch's counter nor this file knows."""
    known = {*flop_registry, *_formulas()}
    for operation in trace.operations:
        packet = getattr(operation.target, "overloadpacket", None)
        is_foreign = getattr(operation.target, "namespace", "aten") != "aten" or operation.kind in UNCOUNTED_IN_ATEN
        weights = [name for name in operation.inputs if name in trace.parameters and len(trace.shapes[name]) > 1]
        if is_foreign and weights and packet not in known:
            warnings.warn(
                f"the MACs of {operation}, which applies {weights[0]}, are unknown, so the counts and the budget leave "
                "them out: give the budget in parameters or latency, or register a formula with PyTorch's flop_counter",
                UncountedWarning,
                stacklevel=1,
            )


def _formulas() -> dict[Any, Any]:
    """torchvision's operators exist only once it has been imported."""
    deformable = getattr(torch.ops.torchvision, "deform_conv2d", None)
    return EXTRA_FORMULAS | ({deformable: _deformable_flops} if deformable else {})


def _count_macs(model: nn.Module, example: Batch) -> dict[str, int]:
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the counter would give a fused transformer layer 0
    try:
        with FlopCounterMode(display=False, custom_mapping=_formulas()) as counter:
            run_example(model, example)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    # The counter prefixes each submodule's name with the network's class.
    flops = {name.partition(".")[2]: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    return {name: total // (2 * TRACED_BATCH) for name, total in (flops | {"": counter.get_total_flops()}).items()}
