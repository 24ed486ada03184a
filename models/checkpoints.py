"""Reading checkpoints as their authors saved them, without running any code that they hold."""

import argparse
import json
import pathlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from models.errors import LoadError
from models.preprocessing import Preprocessing

FORMAT = 1
METADATA_KEY = "amc_checkpoint"
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
MISMATCHES_SHOWN = 3
# Training checkpoints keep these beside the weights, and none of them runs code when it is rebuilt.
HARMLESS_TYPES: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    pathlib.PurePosixPath,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhilqefd"),
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing | None = None

    def size(self, name: str, axis: int) -> int | None:
        tensor = self.tensors.get(name)
        return tensor.shape[axis] if tensor is not None and tensor.ndim > axis else None


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise LoadError(f"{path} is not a file: give --weights a state dict, checkpoint or .safetensors file")
    tensors, preprocessing = _read_safetensors(path) if path.suffix == ".safetensors" else (_read(path), None)
    while prefix := next((p for p in WRAPPER_PREFIXES if all(n.startswith(p) for n in tensors)), None):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return Checkpoint(path, tensors, preprocessing)


def write_checkpoint(path: Path, model: nn.Module, preprocessing: Preprocessing) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, "mean": preprocessing.mean, "std": preprocessing.std})}
    path.write_bytes(save(tensors, metadata))


def load_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load every weight, or name the first ones that do not fit."""
    expected, found = model.state_dict(), checkpoint.tensors
    mismatches = []
    for name, tensor in expected.items():
        if name not in found:
            if not name.endswith("num_batches_tracked"):  # older checkpoints have none
                mismatches.append(f"{name} is missing")
        elif found[name].shape != tensor.shape:
            mismatches.append(f"{name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}")
        elif not found[name].isfinite().all():
            raise LoadError(f"{name} in {checkpoint.path} holds NaN or infinity: use an earlier checkpoint")
    mismatches += [f"{name} is not in the network" for name in found if name not in expected]
    if mismatches:
        more = len(mismatches) - MISMATCHES_SHOWN
        listed = "; ".join(mismatches[:MISMATCHES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise LoadError(
            f"{checkpoint.path} does not fit the network ({listed}): "
            "check that --model names the network that these weights belong to"
        )
    model.load_state_dict(found, strict=False)


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], Preprocessing | None]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            stored = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
    except (SafetensorError, OSError, ValueError) as error:
        raise LoadError(f"{path} is not a readable .safetensors file: copy or save it again") from error
    if not tensors:
        raise LoadError(f"{path} holds no weights: save the network's state_dict()")
    if stored is None:
        return tensors, None
    if stored["format"] > FORMAT:
        raise LoadError(f"{path} has format {stored['format']}, from a later amc-prune: upgrade amc-prune")
    return tensors, Preprocessing(tuple(stored["mean"]), tuple(stored["std"]))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals(HARMLESS_TYPES), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything from the loader
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a pickled {refused[1]}, which could run code" if refused else "is not a checkpoint"
        raise LoadError(f"{path} {cause}: save the weights with torch.save(model.state_dict(), path)") from error
    if isinstance(content, Mapping):
        for candidate in (*(content.get(key) for key in WEIGHT_KEYS), content):
            if _is_state_dict(candidate):
                return dict(candidate)
    raise LoadError(
        f"{path} has no weights at its top level or under {', '.join(WEIGHT_KEYS)}: "
        "save them with torch.save(model.state_dict(), path)"
    )


def _is_state_dict(content: Any) -> TypeGuard[Mapping[str, Tensor]]:
    return (
        isinstance(content, Mapping)
        and len(content) > 0
        and all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items())
    )
