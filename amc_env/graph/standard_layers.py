"""Makes hand-written forms of standard layers call the standard operator, which the refit can fold."""

import contextlib
import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from amc_env.base.quantisation import remove_quantisers_
from amc_env.base.standalone import NarrowMultiheadAttention, avoid_fused_kernels_, is_plain_attention
from amc_env.graph.operators import NORM_STATE

DEFAULT_EPS = 1e-5


def use_standard_layers_(model: nn.Module) -> None:
    remove_quantisers_(model)
    for module in model.modules():
        if not isinstance(module, _NormBase) and _is_frozen_batch_norm(module):
            vars(module)["forward"] = partial(_batch_norm, module)
        elif is_plain_attention(module):  # its own forward is one call, which assumes the full width
            module.__class__ = NarrowMultiheadAttention
    avoid_fused_kernels_(model)


def _batch_norm(norm: Any, x: Tensor) -> Tensor:
    eps = getattr(norm, "eps", DEFAULT_EPS)
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=eps)


def _is_frozen_batch_norm(module: nn.Module) -> bool:
    """Detectors write BatchNorm out, so that it never trains. This is tested on random statistics, and not assumed."""
    if set(module._buffers) != set(NORM_STATE) or list(module.children()):
        return False
    probe: Any = copy.deepcopy(module)
    generator = torch.Generator().manual_seed(0)
    for name, buffer in probe.named_buffers():
        buffer.copy_(torch.rand(buffer.shape, generator=generator) * (DEFAULT_EPS if name == "running_var" else 1))
    x = torch.randn(2, probe.weight.numel(), 2, 2, generator=generator)
    with contextlib.suppress(Exception):  # the user's forward can raise anything
        return torch.allclose(probe(x), _batch_norm(probe, x), rtol=1e-3, atol=1e-2)
    return False
