"""Moves an optimizer and its state to the pruned copy of its network (after AtomNAS: Mei et al., 2020)."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amc_env.errors import InputError
from amc_env.surgery.plan import Selection


def check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer is a {type(optimizer).__name__}: give a torch.optim.Optimizer")
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter in optimized]
    if not named:
        raise InputError("the optimizer holds no parameter of this network: give the one that trains it")
    for name, parameter in named:
        for key, value in optimizer.state.get(parameter, {}).items():
            if not (_is_scalar(value) or (torch.is_tensor(value) and value.shape == parameter.shape)):
                raise InputError(
                    f"{type(optimizer).__name__}'s state {key!r} for {name} is neither a scalar nor of its parameter's "
                    "shape, so it cannot be cut: leave optimizer= out, and make a new one for the result"
                )


def move_optimizer_(optimizer: Optimizer, model: nn.Module, narrower: nn.Module, selection: Selection) -> None:
    """Replace the parameters of `model` in `optimizer` by those of `narrower`, and cut their state and gradients.

    This is done in place, so that learning-rate schedulers keep working. Parameters outside `model` are unchanged.
    """
    new_parameters, moved = dict(narrower.named_parameters(remove_duplicate=False)), dict[Tensor, Tensor | None]()
    for name, old in model.named_parameters():
        name = name if name in new_parameters else name.removesuffix("_orig")  # `torch.nn.utils.prune` adds this
        new = moved[old] = new_parameters.get(name)
        state = optimizer.state.pop(old, None)
        if new is not None and state is not None:
            optimizer.state[new] = {key: _narrowed(value, name, new, selection) for key, value in state.items()}
        if new is not None and old.grad is not None:
            new.grad = _narrowed(old.grad, name, new, selection)
    for group in optimizer.param_groups:
        parameters = [moved.get(old, old) for old in group["params"]]
        if "param_names" in group:
            pairs = zip(group["param_names"], parameters, strict=True)
            group["param_names"] = [name for name, new in pairs if new is not None]
        group["params"][:] = [new for new in parameters if new is not None]


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, Number) or (torch.is_tensor(value) and value.ndim == 0)


def _narrowed(value: Any, name: str, parameter: Tensor, selection: Selection) -> Any:
    if _is_scalar(value):
        return value
    # Fused optimizers need the state to have the same memory layout as its parameter.
    kept = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
    kept.copy_(selection.narrow(name, value.detach().to_dense()))
    return kept.to_sparse(value.sparse_dim()) if value.is_sparse else kept
