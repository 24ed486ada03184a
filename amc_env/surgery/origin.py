"""What a pruned module remembers of the network that it began as, so that it reloads from that after any cut."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from amc_env.graph.blocks import is_within

# It holds plain data, so that a module that carries it needs no code of ours.
ATTRIBUTE = "amc_origin"


def state_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in model.state_dict().items() if torch.is_tensor(value)}


def changed_shapes(before: nn.Module, after: nn.Module) -> dict[str, list[int]]:
    """The shapes in `before` of the tensors that are narrower in `after`, or gone."""
    now = state_shapes(after)
    return {name: shape for name, shape in state_shapes(before).items() if now.get(name) != shape}


def origin_of(model: nn.Module) -> dict[str, Any]:
    """`shapes` has the first shape of each tensor that has changed since, and `dropped` the blocks that are gone."""
    return dict(vars(model).get(ATTRIBUTE, {"shapes": {}, "dropped": []}))


def record_origin_(before: nn.Module, after: nn.Module, dropped: Iterable[str]) -> None:
    earlier, dropped = origin_of(before), list(dropped)
    still = [old for old in earlier["dropped"] if not any(is_within(old, new) for new in dropped)]
    vars(after)[ATTRIBUTE] = {"shapes": changed_shapes(before, after) | earlier["shapes"], "dropped": still + dropped}
