"""The sparsity record: a module attribute, of plain data, with the pattern and the names of the sparse weights.

Saving reads it to store those weights compactly, and fine-tuning reads it to keep their zeros.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from amc_env.base.copying import Module, without_masks
from amc_env.sparsity.pattern import Pattern

ATTRIBUTE = "amc_sparsity"


def make_record(pattern: Pattern | None, weights: Iterable[str]) -> dict[str, Any] | None:
    """The record for the named `weights`, or None without a pattern."""
    return {"granularity": str(pattern), "pooling": pattern.pooling, "weights": list(weights)} if pattern else None


def set_record_(model: nn.Module, record: dict[str, Any] | None) -> None:
    """Replace all records in `model` and its submodules by `record`."""
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)
    if record:
        vars(model)[ATTRIBUTE] = record


def record_of(model: nn.Module) -> dict[str, Any] | None:
    """The merged records of `model` and its submodules. Different patterns merge to 1x1, which describes them all."""
    records = list(_records(model).values())
    if len({record["granularity"] for record in records}) > 1:
        return make_record(Pattern(), sparse_weights(model))
    return records[0] | {"weights": list(sparse_weights(model))} if records else None


def with_masks_as_sparsity(model: Module) -> Module:
    """Like `without_masks`, but records the weights that `torch.nn.utils.prune` had masked as sparse."""
    plain, masks = without_masks(model), dict(model.named_buffers())
    masked = [name for name, weight in plain.named_parameters() if f"{name}_mask" in masks and weight.ndim > 1]
    if masked and plain is not model:
        set_record_(plain, make_record(Pattern(), dict.fromkeys([*sparse_weights(plain), *masked])))
    return plain


def pattern_of(model: nn.Module) -> Pattern | None:
    record = record_of(model)
    return Pattern.parse(record["granularity"], record["pooling"]) if record else None


def sparse_weights(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    names = (prefix + name for prefix, record in _records(model).items() for name in record["weights"])
    return {name: state[name] for name in names if name in state}


def _records(model: nn.Module) -> dict[str, dict[str, Any]]:
    """The record of each submodule that has one, by the submodule's `state_dict` prefix."""
    modules = model.named_modules()
    return {name and f"{name}.": vars(module)[ATTRIBUTE] for name, module in modules if ATTRIBUTE in vars(module)}


def count_parameters(model: nn.Module) -> int:
    """The number of parameters, not counting the zeros in sparse weights."""
    zeros = sum(int((weight == 0).sum()) for weight in sparse_weights(model).values())
    return sum(parameter.numel() for parameter in model.parameters()) - zeros
