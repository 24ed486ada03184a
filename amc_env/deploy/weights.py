"""`pruned.safetensors`: a pruned network's weights, and the metadata to rebuild it from the original's class."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from amc_env.base.copying import Module, without_masks
from amc_env.base.files import FORMAT, SPARSE_FORMAT, atomic_write, check_format, read_tensors
from amc_env.base.quantisation import quantiser_state
from amc_env.deploy.architecture import describe_architecture
from amc_env.deploy.extra_state import describe_extra_state, set_extra_state_
from amc_env.errors import InputError
from amc_env.sparsity import record
from amc_env.sparsity.storage import pack, unpack
from amc_env.surgery.module import stateless_norms, with_state
from amc_env.surgery.origin import changed_shapes, origin_of, state_shapes

METADATA_KEY = "amc_prune"
FILE_NAME = "pruned.safetensors"


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    # Cloning separates tied tensors, which safetensors refuses to store.
    return {name: t.cpu().contiguous().clone() for name, t in model.state_dict().items() if torch.is_tensor(t)}


def stored_bytes(model: nn.Module) -> int:
    """The size of the model's tensors in `pruned.safetensors`, where sparse weights are packed."""
    return sum(tensor.nbytes for tensor in pack(stored_state(model), record.sparse_weights(model)).values())


def save_pruned(path: Path, pruned: nn.Module, original: nn.Module, description: dict[str, Any]) -> None:
    tensors, sparsity = stored_state(pruned), record.record_of(pruned)
    if sparsity:
        shapes = {name: list(tensors[name].shape) for name in sparsity["weights"]}
        tensors, description = pack(tensors, shapes), description | {"sparsity": sparsity, "packed": shapes}
    metadata = {
        "format": SPARSE_FORMAT if sparsity else FORMAT,
        **description,
        "original_shapes": changed_shapes(without_masks(original), pruned),
        "origin": origin_of(pruned),
        "norms": {name: sizes for name, _, sizes in stateless_norms(pruned)},
        "convolution_groups": {
            f"{name}.weight": module.groups
            for name, module in pruned.named_modules()
            if isinstance(module, _ConvNd) and f"{name}.weight" in origin_of(pruned)["shapes"]
        },
    }
    if extra_state := describe_extra_state(pruned):
        metadata["extra_state"] = extra_state
    if architecture := describe_architecture(original):
        metadata["transformers"] = architecture
    atomic_write(path, save(tensors, {METADATA_KEY: json.dumps(metadata)}))


def load_pruned(model: Module, path: str | os.PathLike[str]) -> Module:
    """Load a run's `pruned.safetensors` into a narrower copy of `model`. `path` is the file or its folder.

    `model` is any instance of the original network, and its weights do not matter. If the run pruned a network that was
    already pruned, `model` may be that network or the unpruned one.
    """
    file, tensors, metadata = read_pruned(path)
    origin = metadata["origin"]
    model, stored = without_masks(model), {name: list(tensor.shape) for name, tensor in tensors.items()}
    found, expected = state_shapes(model), stored | origin["shapes"]
    found |= {name: expected[name] for name in quantiser_state(model) if name in expected}
    if found != stored | metadata["original_shapes"]:  # not the run's input, so it must be the unpruned network
        for name in found | expected:
            if found.get(name) != expected.get(name):
                raise InputError(
                    f"{file} was pruned from another network ({name} is {found.get(name, 'absent')} in this one and "
                    f"{expected.get(name, 'absent')} in that): give an unpruned instance of the class that was searched"
                )
    sizes = metadata["norms"], metadata.get("convolution_groups"), origin["dropped"], origin.get("attributes")
    pruned = with_state(model, tensors, *sizes, origin.get("sublayers"))
    set_extra_state_(pruned, metadata.get("extra_state", {}), tensors)
    record.set_record_(pruned, metadata.get("sparsity"))
    return pruned


def read_origin(path: Path) -> tuple[dict[str, list[int]], dict[str, Any]] | None:
    """The unpruned network's tensor shapes, and the `input` metadata. None if `path` holds no pruned network."""
    if not (path / FILE_NAME).is_file():
        try:
            with safe_open(path, "pt") as stored:
                if METADATA_KEY not in (stored.metadata() or {}):
                    return None
        except (SafetensorError, OSError):
            return None
    _, tensors, metadata = read_pruned(path)
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()} | metadata["origin"]["shapes"]
    return shapes, metadata.get("input", {})


def read_pruned(path: str | os.PathLike[str]) -> tuple[Path, dict[str, Tensor], dict[str, Any]]:
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        tensors, metadata = read_tensors(file, METADATA_KEY)
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{file} is missing or holds no pruned network: give a run's {FILE_NAME}") from error
    check_format(metadata.get("format"), file)
    try:
        tensors = unpack(tensors, metadata.get("packed", {}))
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or search again") from error
    return file, tensors, {"origin": {"shapes": metadata["original_shapes"], "dropped": []}} | metadata
