"""A lower bound on a network's number of groups, from one forward pass. Tracing a very deep network takes long."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from amc_env.data.batch import Batch
from amc_env.graph.export import run_checked

PRODUCERS = (torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


def least_groups(model: nn.Module, example: Batch) -> int:
    """Each Linear and ungrouped convolution starts a group. Each operation on n activations may join n - 1 of them."""
    stored, uses, joins = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}, Counter[int](), 0

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal joins
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            joins += max(len({id(tensor) for tensor in tensors} - stored) - 1, 0)
            if (
                func in PRODUCERS
                and tensors[0].shape[-1 if tensors[1].ndim < 3 else 1] == tensors[1].shape[1:2].numel()
            ):
                uses[id(tensors[1])] += 1
            return func(*args, **(kwargs or {}))

    with Counting():
        run_checked(model, example)
    return 2 * len(uses) - uses.total() - joins
