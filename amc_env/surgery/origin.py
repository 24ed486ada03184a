"""Records a pruned module's original shapes, so that it can be reloaded from the original after repeated pruning."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from amc_env.graph.blocks import is_within

# The record is plain data, so that a module with this attribute can be unpickled without this package.
ATTRIBUTE = "amc_origin"


def state_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in model.state_dict().items() if torch.is_tensor(value)}


def changed_shapes(before: nn.Module, after: nn.Module) -> dict[str, list[int]]:
    """The shapes in `before` of the tensors that are narrower in `after`, or gone."""
    new_shapes = state_shapes(after)
    return {name: shape for name, shape in state_shapes(before).items() if new_shapes.get(name) != shape}


def origin_of(model: nn.Module) -> dict[str, Any]:
    """The module's record: the original `shapes` of the tensors that changed, and the names of `dropped` blocks.

    If any size attributes changed, `attributes` has their new values, by module name. If any sublayers were dropped,
    `sublayers` has their `Block.stand_ins`.
    """
    return dict(vars(model).get(ATTRIBUTE, {"shapes": {}, "dropped": []}))


def record_origin_(before: nn.Module, after: nn.Module, changes: Mapping[str, Any]) -> None:
    """Give `after`, which was pruned from `before`, a record that also covers any earlier pruning."""
    earlier, dropped, attributes = origin_of(before), changes["dropped"], changes["attributes"]
    earlier_dropped = [old for old in earlier["dropped"] if not any(is_within(old, new) for new in dropped)]
    vars(after)[ATTRIBUTE] = {
        "shapes": changed_shapes(before, after) | earlier["shapes"],
        "dropped": earlier_dropped + dropped,
    }
    old = earlier.get("attributes", {})
    if merged := {name: {**old.get(name, {}), **attributes.get(name, {})} for name in (*old, *attributes)}:
        vars(after)[ATTRIBUTE]["attributes"] = merged
    if stand_ins := earlier.get("sublayers", {}) | dict(changes["sublayers"]):
        vars(after)[ATTRIBUTE]["sublayers"] = stand_ins
