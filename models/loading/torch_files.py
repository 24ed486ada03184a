"""Reading what `torch.save` wrote with PyTorch's restricted loader, so that no code in the file is run."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from models.errors import LoadError

# Each foreign type costs another reading of the file.
MAX_READINGS = 200


class StandIn(list[Any]):
    """Takes the place of any foreign class or function. It ignores its arguments and its state."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class MappingStandIn:
    """For a foreign mapping, such as a `defaultdict`. The loader adds items only to a real dictionary."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class SequenceStandIn:
    """For a foreign sequence, such as a `deque`. The loader of torch 2.12 appends only to a real list."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


def load_restricted(path: Path) -> tuple[Any, list[str]]:
    """The file's content, and the names of the foreign types that were replaced by stand-ins."""
    stand_ins: dict[str, type] = {}
    for _ in range(MAX_READINGS):
        try:
            allowed: Any = [(stand_in, name) for name, stand_in in stand_ins.items()]
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True), list(stand_ins)
        except Exception as error:  # a damaged file can raise nearly anything from the loader
            if found := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
                name = found[1] if "." in found[1] else f"builtins.{found[1]}"
                stand_ins[name] = type(f"StandIn{len(stand_ins)}", (StandIn,), {})
            elif found := re.search(r"Can only (SETITEM|extend|append).*StandIn(\d+)", str(error)):
                stand_ins[list(stand_ins)[int(found[2])]] = MappingStandIn if found[1] == "SETITEM" else SequenceStandIn
            else:
                raise _refusal(path, error, list(stand_ins)) from error
    raise holds_code(path, next(iter(stand_ins)))


def holds_code(path: Path, name: str) -> LoadError:
    return LoadError(
        f"{path} holds a pickled {name}, which could run code: if you trust it, convert it with "
        f"`model = torch.load({str(path)!r}, weights_only=False)` and "
        "`torch.save(model.state_dict(), 'weights.pt')`; if torch.load returns a dict, save its weights instead"
    )


def _refusal(path: Path, error: Exception, foreign: list[str]) -> LoadError:
    if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
        return LoadError(
            f"{path} was saved with pickle protocol 4 or 5, which PyTorch's safe loader cannot read: if you trust it, "
            f"convert it with `torch.save(torch.load({str(path)!r}, weights_only=False), 'weights.pt')`"
        )
    blocked = re.findall(r"GLOBAL (\S+)", str(error))
    if blocked or foreign or (isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
        return holds_code(path, [*blocked, *foreign, "object"][0])
    return LoadError(f"{path} is not a checkpoint: save the weights with torch.save(model.state_dict(), path)")
