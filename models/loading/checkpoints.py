"""Reading the common checkpoint layouts, without running any pickled code."""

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
# An exponential moving average (EMA) of the weights is used only if none of `WEIGHT_KEYS` holds a state dict.
EMA_KEYS = ("state_dict_ema", "ema_state_dict", "model_ema", "ema_model", "ema")
# The step counter that `torch.optim.swa_utils.AveragedModel` adds to its state dict.
EMA_COUNTER = "n_averaged"
# The usual names of the attribute in which a LightningModule stores its network.
LIGHTNING_PREFIXES = ("model.", "net.", "network.")
# The prefixes that DataParallel and `torch.compile` add.
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
MISMATCHES_SHOWN = 3
# Training checkpoints often store these types beside the weights. Unpickling them runs no arbitrary code.
SAFE_GLOBALS: list[Any] = [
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
        """The tensors whose names start with `prefix`, stripped of it and of any wrapper prefixes that all share."""
        tensors = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
        wrapper = next((p for p in WRAPPER_PREFIXES if tensors and all(name.startswith(p) for name in tensors)), None)
        return replace(self, tensors=tensors).under(wrapper) if wrapper else replace(self, tensors=tensors)

    def without_lightning_prefix(self) -> "Checkpoint":
        """Strip a Lightning prefix that more than half of the tensors have.

        This is for built-in, torchvision and timm networks, whose sizes are read from the checkpoint before they are
        built. It is unsafe for a user's network, which may itself have a submodule called `model`.
        """
        counts = {prefix: sum(name.startswith(prefix) for name in self.tensors) for prefix in LIGHTNING_PREFIXES}
        return self.under(next((prefix for prefix, count in counts.items() if 2 * count > len(self.tensors)), ""))


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise LoadError(f"{path} is not a file: give --weights a state dict, checkpoint or .safetensors file")
    tensors, preprocessing = _read_safetensors(path) if path.suffix == ".safetensors" else (_read_torch(path), None)
    tensors.pop(EMA_COUNTER, None)
    return Checkpoint(path, tensors, preprocessing).under("")


def checkpoint_bytes(model: nn.Module, preprocessing: Preprocessing) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, "mean": preprocessing.mean, "std": preprocessing.std})}
    return save(tensors, metadata)


def load_weights_(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into `model`, or raise a `LoadError` that lists the first mismatches."""
    expected = model.state_dict()
    found = _strip_parent_prefix([name for name in expected if not name.endswith("num_batches_tracked")], checkpoint)
    model_names = {_unwrapped(name): name for name in expected}
    found = {name if name in expected else model_names.get(_unwrapped(name), name): t for name, t in found.items()}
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
    """Remove wrapper prefixes anywhere in `name`: a submodule may have been compiled or parallelised separately."""
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPER_PREFIXES)


def _strip_parent_prefix(names: list[str], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors of the network whose state dict has `names`, even if it was saved as part of a larger module."""
    tensors = checkpoint.tensors
    if not names or names[0] in tensors:
        return tensors
    prefixes = [name.removesuffix(names[0]) for name in tensors if name.endswith(f".{names[0]}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in tensors for name in names)]
    if len(prefixes) > 1:
        raise LoadError(
            f"{checkpoint.path} holds this network under both {prefixes[0]} and {prefixes[1]}: save only one of them"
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


def _read_torch(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals(SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything from the loader
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused or (isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
            raise LoadError(
                f"{path} holds a pickled {refused[1] if refused else 'object'}, which could run code: "
                "if you trust it, convert it with "
                f"`model = torch.load({str(path)!r}, weights_only=False)` and "
                "`torch.save(model.state_dict(), 'weights.pt')`; if torch.load returns a dict, save its weights instead"
            ) from error
        raise LoadError(
            f"{path} is not a checkpoint: save the weights with torch.save(model.state_dict(), path)"
        ) from error
    if isinstance(content, Mapping):
        for candidate in (*(content.get(key) for key in (*WEIGHT_KEYS, *EMA_KEYS)), content):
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
