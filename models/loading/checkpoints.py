"""Reading checkpoints as their authors saved them, without running any code that they hold."""

import argparse
import json
import pathlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from models.data.preprocessing import Preprocessing
from models.errors import LoadError

FORMAT = 1
METADATA_KEY = "amc_checkpoint"
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net")
# A moving average of the weights is read where the weights themselves are absent.
AVERAGE_KEYS = ("state_dict_ema", "ema_state_dict", "model_ema", "ema_model", "ema")
# What `torch.optim.swa_utils.AveragedModel` keeps beside them.
AVERAGE_COUNT = "n_averaged"
# A LightningModule has the network under a name of its author's choice, most often one of these.
LIGHTNING_PREFIXES = ("model.", "net.", "network.")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
MISMATCHES_SHOWN = 3
# Training checkpoints keep these beside the weights, and none of them runs code when it is rebuilt.
HARMLESS_TYPES: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    pathlib.PurePosixPath,
    torch.torch_version.TorchVersion,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"),
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((np.zeros(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing | None = None

    def size(self, name: str, axis: int) -> int | None:
        tensor = self.tensors.get(name)
        return tensor.shape[axis] if tensor is not None and tensor.ndim > axis else None

    def under(self, prefix: str) -> "Checkpoint":
        """Only the weights with that prefix, without it and without the wrappers' inside it."""
        tensors = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
        wrapper = next((p for p in WRAPPER_PREFIXES if tensors and all(name.startswith(p) for name in tensors)), None)
        return replace(self, tensors=tensors).under(wrapper) if wrapper else replace(self, tensors=tensors)

    def out_of_lightning(self) -> "Checkpoint":
        """For a library's network, which has no such names itself, and whose sizes are read before it is built."""
        counts = {prefix: sum(name.startswith(prefix) for name in self.tensors) for prefix in LIGHTNING_PREFIXES}
        return self.under(next((prefix for prefix, count in counts.items() if 2 * count > len(self.tensors)), ""))


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise LoadError(f"{path} is not a file: give --weights a state dict, checkpoint or .safetensors file")
    tensors, preprocessing = _read_safetensors(path) if path.suffix == ".safetensors" else (_read(path), None)
    tensors.pop(AVERAGE_COUNT, None)
    return Checkpoint(path, tensors, preprocessing).under("")


def checkpoint_bytes(model: nn.Module, preprocessing: Preprocessing) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, "mean": preprocessing.mean, "std": preprocessing.std})}
    return save(tensors, metadata)


def load_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load every weight, or name the first ones that do not fit."""
    expected = model.state_dict()
    found = _named_as([name for name in expected if not name.endswith("num_batches_tracked")], checkpoint)
    own_names = {_unwrapped(name): name for name in expected}
    found = {name if name in expected else own_names.get(_unwrapped(name), name): t for name, t in found.items()}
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


def _unwrapped(name: str) -> str:
    """A part of the network may have been compiled, or run in parallel, on its own."""
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPER_PREFIXES)


def _named_as(names: list[str], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The checkpoint's weights, out of whatever module held the network when it was saved."""
    tensors = checkpoint.tensors
    if not names or names[0] in tensors:
        return tensors
    prefixes = [name.removesuffix(names[0]) for name in tensors if name.endswith(f".{names[0]}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in tensors for name in names)]
    if len(prefixes) > 1:
        raise LoadError(
            f"{checkpoint.path} holds this network under both {prefixes[0]} and {prefixes[1]}: save the one you mean"
        )
    return {n.removeprefix(p): t for p in prefixes for n, t in tensors.items() if n.startswith(p)} or tensors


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
        if refused or (isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
            raise LoadError(
                f"{path} holds a pickled {refused[1] if refused else 'object'}, which could run code: "
                "if you trust it, convert it with "
                f"`model = torch.load({str(path)!r}, weights_only=False)` and "
                "`torch.save(model.state_dict(), 'weights.pt')`, taking the weights out first if that loads a dict"
            ) from error
        raise LoadError(
            f"{path} is not a checkpoint: save the weights with torch.save(model.state_dict(), path)"
        ) from error
    if isinstance(content, Mapping):
        for candidate in (*(content.get(key) for key in (*WEIGHT_KEYS, *AVERAGE_KEYS)), content):
            if _is_state_dict(candidate):
                return dict(candidate)
    raise LoadError(
        f"{path} has no weights at its top level or under {', '.join(WEIGHT_KEYS)} or an EMA key: "
        "save them with torch.save(model.state_dict(), path)"
    )


def _is_state_dict(content: Any) -> TypeGuard[Mapping[str, Tensor]]:
    return (
        isinstance(content, Mapping)
        and len(content) > 0
        and all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items())
    )
