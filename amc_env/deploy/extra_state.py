"""What modules return from `get_extra_state`, as JSON. A tensor alone is stored among the weights instead."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc_env.errors import ChangedResultWarning

SUFFIX = "_extra_state"
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "bytes": bytes}


def describe_extra_state(model: nn.Module) -> dict[str, Any]:
    described = {}
    for name, value in model.state_dict().items():
        if name.endswith(SUFFIX) and not isinstance(value, Tensor):
            try:
                described[name] = _encode(value)
            except TypeError as error:
                message = f"{name} holds a {error}, which is not stored: restore it yourself after load_pruned"
                warnings.warn(message, ChangedResultWarning, stacklevel=1)
    return described


def set_extra_state_(model: nn.Module, described: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    states = {name: tensor for name, tensor in tensors.items() if name.endswith(SUFFIX)}
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, state in (states | {name: _decode(value) for name, value in described.items()}).items():
        module = modules.get(name.rpartition(".")[0])
        if module is not None and type(module).set_extra_state is not nn.Module.set_extra_state:
            module.set_extra_state(state)


def _encode(value: Any) -> Any:
    """A number, string or None as it is, and anything else as [kind, content]."""
    if isinstance(value, Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, Tensor) else "array"
        return [kind, [str(value.dtype).removeprefix("torch."), list(value.shape), _encode(value.flatten().tolist())]]
    if isinstance(value, np.generic):
        return _encode(value.item())
    if isinstance(value, Mapping):
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    if type(value) in SEQUENCES.values():
        return [type(value).__name__, list(map(_encode, value))]
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(type(value).__name__)


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "dict":
        return {_decode(key): _decode(item) for key, item in content}
    if kind in SEQUENCES:
        return SEQUENCES[kind](map(_decode, content))
    dtype, shape, items = content[0], content[1], _decode(content[2])
    return (torch.tensor(items, dtype=getattr(torch, dtype)) if kind == "tensor" else np.array(items, dtype)).reshape(
        shape
    )
