"""A built schedule behind the original's own interface."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Scheduled(nn.Module):
    """The stages hold the example's sizes, but for its batch size. Any other call goes to the `original`."""

    def __init__(self, stages: nn.Module, original: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        super().__init__()
        self.stages = stages
        self._original = [original]  # in a list, so that no export or `state_dict` holds its weights as well
        self._is_flat = all(map(torch.is_tensor, arguments))
        self._form = _form(tree_leaves(arguments))
        self._output = _refill(output, repeat(torch.empty(0)))
        self.eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        leaves = arguments if self._is_flat else tree_leaves(arguments)
        if keywords or (not torch.jit.is_tracing() and _form(leaves) != self._form):
            return self._original[0](*arguments, **keywords)
        return _refill(self._output, map(Tensor.contiguous, self.stages(*leaves)))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._original[0]._apply(fn)
        return super()._apply(fn, recurse)


def _form(leaves: Any) -> list[Any]:
    return [leaf.shape[1:] if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _refill(template: Any, tensors: Iterator[Tensor]) -> Any:
    """`template` with each of its tensors replaced by the next of `tensors`."""
    if isinstance(template, Tensor):
        return next(tensors)
    if isinstance(template, Mapping):
        filled: Any = copy.copy(template)
        for key, value in template.items():
            filled[key] = _refill(value, tensors)
        return filled
    if dataclasses.is_dataclass(template):
        filled = copy.copy(template)
        for field in dataclasses.fields(template):
            object.__setattr__(filled, field.name, _refill(getattr(template, field.name), tensors))
        return filled
    if isinstance(template, tuple | list):
        items = [_refill(item, tensors) for item in template]
        return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)
    return template
