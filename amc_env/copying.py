"""Copies of the user's network, so that no call changes the one that it is given."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from amc_env.errors import InputError, first_line

Module = TypeVar("Module", bound=nn.Module)


def copy_module(model: Module, replacements: Mapping[str, Tensor] | None = None) -> Module:
    """A deep copy, with the named parameters and buffers replaced wherever the network refers to them."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}: give a torch.nn.Module with its weights loaded")
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # `deepcopy` refuses computed weights
                memo[id(value)] = value.detach().clone()
    tensors = model.state_dict(keep_vars=True)
    for name, values in (replacements or {}).items():
        old = tensors[name]
        new = values.detach().to(old.device, old.dtype).contiguous().clone()
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the network cannot be copied ({first_line(error)}): remove what copy.deepcopy refuses"
        ) from error


def working_copy(model: Module) -> Module:
    """A copy on the CPU, in float32 and evaluation mode."""
    return copy_module(model).cpu().float().eval()
