"""A sparse module remembers its pattern, as plain data, so that it is stored compactly and trained with its masks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from amc_env.sparsity.pattern import Pattern

ATTRIBUTE = "amc_sparsity"


def describe(pattern: Pattern | None, weights: Iterable[str]) -> dict[str, Any] | None:
    return {"granularity": str(pattern), "pooling": pattern.pooling, "weights": list(weights)} if pattern else None


def remember(model: nn.Module, record: dict[str, Any] | None) -> None:
    vars(model).pop(ATTRIBUTE, None)
    if record:
        vars(model)[ATTRIBUTE] = record


def record_of(model: nn.Module) -> dict[str, Any] | None:
    record: dict[str, Any] | None = vars(model).get(ATTRIBUTE)
    return record and record | {"weights": list(sparse_weights(model))}


def pattern_of(model: nn.Module) -> Pattern | None:
    record = record_of(model)
    return Pattern.parse(record["granularity"], record["pooling"]) if record else None


def sparse_weights(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: state[name] for name in vars(model).get(ATTRIBUTE, {}).get("weights", ()) if name in state}


def count_parameters(model: nn.Module) -> int:
    """Without the zeros of the sparse weights."""
    zeros = sum(int((weight == 0).sum()) for weight in sparse_weights(model).values())
    return sum(parameter.numel() for parameter in model.parameters()) - zeros
