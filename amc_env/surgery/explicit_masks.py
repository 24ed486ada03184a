"""Checks the `masks` given to `shrink`, and applies them by zeroing weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from amc_env.data.call_format import to_tensor
from amc_env.errors import EmptyMaskError, InputError, MaskShapeError, UnbalancedMaskError, suggest
from amc_env.graph.layers import Layer


def masked_state(model: nn.Module, masks: Mapping[str, Any], layers: tuple[Layer, ...]) -> dict[str, Tensor]:
    """The tensors that the masks change, by their names in the `state_dict`."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    norms = {layer.weight: layer.norm for layer in layers}
    changed: dict[str, Tensor] = {}
    for key, given in masks.items():
        name = key if key in state else f"{key}.weight"
        if name not in state:
            raise InputError(f"the network has no layer {key!r}{suggest(key, modules)}: name a module or a parameter")
        owner, _, leaf = name.rpartition(".")
        module, tensor = modules[owner], state[name]
        mask = to_tensor(given).to(tensor.device) != 0
        indices = _grouped_view(module, torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape), leaf)
        outputs = indices.shape[0] * indices.shape[1]
        by_channel = mask.shape == (outputs,) and key not in state
        if not by_channel and mask.shape != tensor.shape and mask.shape != (outputs,):
            raise MaskShapeError(
                f"the mask of {key} has shape {tuple(mask.shape)}: give ({outputs},) to keep whole output channels, "
                f"or the weight's own {tuple(tensor.shape)}"
            )
        if mask.shape == tensor.shape:
            kept = mask.flatten()[indices]
        else:
            kept = mask.view(*indices.shape[:2], 1, 1).expand(indices.shape)
        if leaf == "weight":
            _check_mask(key, kept.any(3))
        flat_mask = torch.zeros(tensor.numel(), dtype=torch.bool, device=tensor.device)
        flat_mask[indices] = kept
        changed[name] = changed.get(name, tensor) * flat_mask.view(tensor.shape)
        if by_channel:  # the channel must output zero, so mask its bias and its BatchNorm's offsets too
            norm = norms.get(name)
            for other in (f"{owner}.bias".lstrip("."), *((norm.running_mean, norm.bias) if norm else ())):
                if other in state:
                    changed[other] = changed.get(other, state[other]) * mask
    return changed


def _grouped_view(module: nn.Module, tensor: Tensor, leaf: str) -> Tensor:
    """The tensor as groups x outputs x inputs x kernel."""
    if isinstance(module, _ConvNd) and leaf == "weight":
        blocks = tensor.reshape(module.groups, len(tensor) // module.groups, tensor.shape[1], -1)
        return blocks.transpose(1, 2) if module.transposed else blocks
    return tensor.reshape(1, tensor.shape[0] if tensor.ndim else 1, -1, 1)


def _check_mask(layer: str, kept: Tensor) -> None:
    """Refuse a mask that is empty, or unbalanced between convolution groups. `kept` is groups x outputs x inputs."""
    if not kept.any():
        raise EmptyMaskError(f"the mask of {layer} removes every channel: keep at least one")
    for side, counts in (("outputs", kept.any(2).sum(1)), ("inputs", kept.any(1).sum(1))):
        if len(counts[counts > 0].unique()) > 1:
            raise UnbalancedMaskError(
                f"the mask of {layer} keeps {counts.tolist()[:16]} {side} in the convolution's groups: "
                "keep the same number in every group that is not removed entirely"
            )
