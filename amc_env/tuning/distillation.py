"""A student that learns to give its teacher's outputs (Hinton et al., 2015)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc_env.copying import Module, copy_module, plain_output
from amc_env.graph.export import output_tensors
from amc_env.surgery.folding import NEGLIGIBLE_WEIGHT

TEMPERATURE = 4.0
LABEL_WEIGHT = 0.1
# On fewer samples, a batch's statistics are worse than the stored ones.
LEAST_NORM_BATCH = 8
# A bias or a norm's scale may be zero throughout, and must still be able to move.
LEAST_VECTOR_SIZE = 0.1


def distillation_loss(ours: Sequence[Tensor], theirs: Sequence[Tensor], labels: Tensor | None) -> Tensor:
    """For class scores T^2 KL(teacher / T, student / T), plus a little of the labels' cross-entropy.

    For other outputs, and without labels, the squared error over the teacher's variance.
    """
    terms = []
    for index, (own, target) in enumerate(zip(ours, theirs, strict=False)):
        if index == 0 and labels is not None:
            soft, wanted = (F.log_softmax(scores / TEMPERATURE, 1) for scores in (own, target))
            terms.append(TEMPERATURE**2 * F.kl_div(soft, wanted, reduction="batchmean", log_target=True))
        else:
            terms.append(F.mse_loss(own, target) / target.var(correction=0).clamp_min(1e-12))
    if labels is not None:
        terms.append(F.cross_entropy(ours[0], labels) * (LABEL_WEIGHT if theirs else 1))
    return torch.stack(terms).sum()


def float_outputs(output: Any) -> list[Tensor]:
    return [tensor.float() for tensor in output_tensors(plain_output(output)) if tensor.is_floating_point()]


@torch.no_grad()
def learning_copy(model: Module, device: torch.device) -> Module:
    """In float32, and without the leftovers of weight decay, which some processors compute very slowly."""
    copy = copy_module(model).float().to(device).eval().requires_grad_(False)
    for parameter in filter(torch.is_floating_point, copy.parameters()):
        parameter.masked_fill_(parameter.abs() < NEGLIGIBLE_WEIGHT, 0)
    return copy


def set_learning(model: nn.Module, batch_size: int) -> None:
    """Only the norms behave as in training. Dropout would blur the copy, and auxiliary heads have no teacher."""
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, _BatchNorm) and batch_size >= LEAST_NORM_BATCH):
            module.train()


def relative_adam(model: nn.Module, learning_rate: float) -> torch.optim.Adam:
    """Each tensor's step is in proportion to its own size, so that one rate suits every network."""
    groups = []
    for parameter in filter(torch.is_floating_point, model.parameters()):
        size = float((parameter.detach().square().sum() / parameter.count_nonzero().clamp_min(1)).sqrt())
        least = LEAST_VECTOR_SIZE if parameter.ndim < 2 else 0
        groups.append({"params": [parameter.requires_grad_()], "peak": learning_rate * max(size, least)})
    return torch.optim.Adam(groups, betas=(0.9, 0.99))
