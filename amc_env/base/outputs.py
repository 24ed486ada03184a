"""A network's output as plain containers of tensors, and the choice of one output by `output=`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from amc_env.errors import InputError, first_line

OutputChoice = str | int | Callable[[Any], Any] | None
CONSTANTS = (bool, int, float, str, type(None))


def plain_output(output: Any) -> Any:
    """Convert named tuples to tuples, and mappings and other objects to dicts: `torch.export` rejects custom classes.

    A key-value cache, such as a language model returns, is left out.
    """
    if isinstance(output, Tensor):
        return output
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(plain_output(x) for x in output if not _is_cache(x))
    if isinstance(output, Mapping):
        items = dict(output)
    elif dataclasses.is_dataclass(output):
        items = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif hasattr(output, "__dict__"):
        items = {key: value for key, value in vars(output).items() if isinstance(value, Tensor | tuple | list | dict)}
    else:
        return output
    return {key: plain_output(value) for key, value in items.items() if not _is_cache(value)}


def output_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def put_first_(model: nn.Module, choice: OutputChoice) -> nn.Module:
    """Make `model` return the pair (the chosen output, its whole output). A `choice` of None changes nothing."""
    if choice is not None:
        model.register_forward_hook(lambda _, __, output: (_choose(choice, output), output), prepend=True)
    return model


def _choose(choice: OutputChoice, output: Any) -> Any:
    if callable(choice):
        try:
            chosen = choice(output)
        except Exception as error:  # the user's function can raise anything
            raise InputError(f"the function given as output fails ({first_line(error)[:120]}): fix it") from error
    else:
        plain = plain_output(output)
        plain = plain if isinstance(plain, dict | tuple | list) else [plain]
        named = {str(key): value for key, value in (plain.items() if isinstance(plain, dict) else enumerate(plain))}
        values = list(named.values())
        numbered = {str(index): values[index] for index in range(-len(values), len(values))}
        if str(choice) not in numbered | named:
            raise InputError(f"the network has no output {choice!r}: give --output one of {', '.join(named)}")
        chosen = (numbered | named)[str(choice)]
    if not any(tensor.is_floating_point() for tensor in output_tensors(plain_output(chosen))):
        raise InputError("the chosen output holds no floats: choose the output with the scores")
    return chosen


def _is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)
