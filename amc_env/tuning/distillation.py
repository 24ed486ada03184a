"""A student that learns to give its teacher's outputs (Ba and Caruana, 2014)."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc_env.base.copying import Module, copy_module, move_to_device_
from amc_env.surgery.folding import NEGLIGIBLE_WEIGHT

# On fewer samples, a batch's statistics are worse than the stored ones.
MIN_NORM_BATCH = 8
# A bias or a norm's scale may be zero throughout, and must still be able to move.
MIN_VECTOR_SIZE = 0.1


@torch.no_grad()
def trainable_copy(model: Module, device: torch.device) -> Module:
    """In float32, and without the leftovers of weight decay, which some processors compute very slowly."""
    copy = move_to_device_(copy_module(model).float(), device).eval().requires_grad_(False)
    for module in copy.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has their gradients in training mode only
            module.dropout = 0.0
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):  # Adam takes no sparse gradients
            module.sparse = False
    for parameter in filter(torch.is_floating_point, copy.parameters()):
        parameter.masked_fill_(parameter.abs() < NEGLIGIBLE_WEIGHT, 0)
    return copy


def set_training_mode_(model: nn.Module, batch_size: int) -> None:
    """Only the norms behave as in training. Dropout would blur the copy, and auxiliary heads have no teacher."""
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, _BatchNorm) and batch_size >= MIN_NORM_BATCH):
            module.train()


def relative_adam(model: nn.Module, learning_rate: float) -> torch.optim.Adam:
    """Each tensor's step is in proportion to its own size, so that one rate suits every network."""
    groups = []
    for parameter in filter(torch.is_floating_point, model.parameters()):
        size = float((parameter.detach().square().sum() / parameter.count_nonzero().clamp_min(1)).sqrt())
        least = MIN_VECTOR_SIZE if parameter.ndim < 2 else 0
        groups.append({"params": [parameter.requires_grad_()], "peak": learning_rate * max(size, least)})
    return torch.optim.Adam(groups, betas=(0.9, 0.99))
