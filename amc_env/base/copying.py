"""Copies of the user's network, so that the original is never modified."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

from amc_env.base.closures import detach_closures_
from amc_env.base.devices import CPU, to_device
from amc_env.base.outputs import plain_output
from amc_env.base.quantisation import freeze_quantisers_
from amc_env.errors import InputError, first_line

Module = TypeVar("Module", bound=nn.Module)


def copy_module(model: Module, replacements: Mapping[str, Tensor] | None = None, share: bool = False) -> Module:
    """A deep copy, with the parameters and buffers in `replacements` replaced wherever the network refers to them.

    With `share`, the copy's parameters share memory with the original's, so it must not be run or given to the user.
    """
    model = without_masks(model)
    memo: dict[int, Any] = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters() if share}
    tensors = model.state_dict(keep_vars=True)
    for name, values in (replacements or {}).items():
        old = tensors[name]
        new = values.detach().to(old.device, old.dtype)
        if not (share and isinstance(old, nn.Parameter)):
            new = new.clone(memory_format=torch.contiguous_format)
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    return _deep_copy(model, memo)


def working_copy(model: Module, device: torch.device = CPU) -> Module:
    """A frozen float32 copy in evaluation mode, whose outputs go through `plain_output`.

    On an accelerator, it moves its inputs there itself.
    """
    working = set_mode_(move_to_device_(copy_module(model), CPU).float().requires_grad_(False), training=False)
    freeze_quantisers_(working)
    if device != CPU:
        move_to_device_(working, device).register_forward_pre_hook(
            lambda module, args, kwargs: to_device((args, kwargs), device), with_kwargs=True
        )
    working.register_forward_hook(lambda module, arguments, output: plain_output(output))
    return working


def set_mode_(model: Module, training: bool) -> Module:
    """`model.train(training)`, which returns nothing in many classes that override it."""
    model.train(training)
    return model


def move_to_device_(model: Module, device: torch.device) -> Module:
    """Like `model.to(device)`, but also moves tensor attributes that are neither parameters nor buffers."""
    for module in model.to(device).modules():
        for name, value in vars(module).items():
            if any(isinstance(leaf, Tensor) and leaf.device.type != device.type for leaf in tree_leaves(value)):
                vars(module)[name] = to_device(value, device)
    return model


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}: give a torch.nn.Module with its weights loaded")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("the network has lazy layers that were never run: load its weights first")
    for name, module in model.named_modules():
        what = f"the network's {name}" if name else "the network"
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise InputError(f"{what} is TorchScript, whose layers cannot be resized: give the float, eager module")
        if isinstance(module, WeightedQuantizedModule):
            raise InputError(
                f"{what} has been converted to int8: give the float, eager module, and quantise it after pruning"
            )


def without_masks(model: Module) -> Module:
    """`model` itself or, if `torch.nn.utils.prune` has masked it, a copy with those zeros made permanent."""
    check_module(model)
    if not prune.is_pruned(model):
        return model
    model = _deep_copy(model, {})
    for module in model.modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    return model


def _deep_copy(model: Module, replacements: Mapping[int, Any]) -> Module:
    memo = dict(replacements)
    for value in tree_leaves([vars(module) for module in model.modules()]):
        # `deepcopy` refuses non-leaf tensors, such as computed weights and saved features.
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    point_closures_at_copy = detach_closures_(model, memo)
    try:
        copied = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the network cannot be copied ({first_line(error)}): remove what copy.deepcopy refuses"
        ) from error
    point_closures_at_copy()
    return copied
