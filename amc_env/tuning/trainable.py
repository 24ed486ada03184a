"""Prepares a copy of the user's module for fine-tuning: its modes, its frozen parameters and its optimizer."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc_env.base.copying import Module, copy_module, move_to_device_, set_mode_
from amc_env.sparsity.record import sparse_weights
from amc_env.surgery.folding import NEGLIGIBLE_WEIGHT
from amc_env.tuning.muon import Muon, parameter_group

# On a smaller batch, BatchNorm's batch statistics are worse than its running statistics.
MIN_NORM_BATCH = 8
# A bias or a norm's scale may be all zeros, and still needs a learning rate above 0.
MIN_VECTOR_RMS = 0.1


@torch.no_grad()
def trainable_copy(model: Module, device: torch.device) -> Module:
    """A float32 copy on `device`, frozen until `unfreeze_` is called.

    The tiny weights that weight decay leaves are set to zero, because subnormal floats are very slow on some CPUs.
    """
    copy = set_mode_(move_to_device_(copy_module(model).float(), device), False).requires_grad_(False)
    for module in copy.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN's backward needs training mode, which would enable dropout
            module.dropout = 0.0
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):  # Adam does not support sparse gradients
            module.sparse = False
    for parameter in filter(torch.is_floating_point, copy.parameters()):
        parameter.masked_fill_(parameter.abs() < NEGLIGIBLE_WEIGHT, 0)
    return copy


def unfreeze_(model: Module) -> Module:
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.requires_grad_()
    return model


def set_training_mode_(model: nn.Module, batch_size: int) -> None:
    """Put only BatchNorms and RNNs in training mode.

    Dropout would add noise to the outputs being matched, and the teacher gives no targets for auxiliary heads.
    """
    for module in set_mode_(model, False).modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, _BatchNorm) and batch_size >= MIN_NORM_BATCH):
            module.train()


def relative_optimizer(model: nn.Module, learning_rate: float, name: str) -> Muon:
    """Muon for the weight matrices and Adam for the rest, or only Adam if `name` is "adam".

    Each tensor's learning rate is relative to its scale: see `parameter_group`.
    """
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    sparse, groups = {id(weight) for weight in sparse_weights(model).values()}, []
    for parameter in filter(torch.is_floating_point, model.parameters()):
        is_matrix = name == "muon" and parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()
        min_rms = MIN_VECTOR_RMS if parameter.ndim < 2 else 0
        group = parameter_group(parameter, learning_rate, is_matrix and id(parameter) not in tables, min_rms)
        groups.append(group | {"is_sparse": id(parameter) in sparse})
    return Muon(groups)
