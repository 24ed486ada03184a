"""`pruned.safetensors`: a pruned network's weights, with all that rebuilding it from its class takes."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn

from amc_env.copying import Module, without_masks
from amc_env.deploy.files import FORMAT, check_format, read_tensors, write_whole
from amc_env.errors import InputError
from amc_env.surgery.module import bare_norms, with_state

METADATA_KEY = "amc_prune"
FILE_NAME = "pruned.safetensors"


def save_pruned(path: Path, pruned: nn.Module, original: nn.Module, description: dict[str, Any]) -> None:
    # Cloning separates tied tensors, which safetensors refuses to store.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in _tensors(pruned).items()}
    shapes = {name: list(t.shape) for name, t in _tensors(original).items() if t.shape != tensors[name].shape}
    norms = {name: sizes for name, _, sizes in bare_norms(pruned)}
    metadata = {"format": FORMAT, **description, "original_shapes": shapes, "norms": norms}
    write_whole(path, save(tensors, {METADATA_KEY: json.dumps(metadata)}))


def load_pruned(model: Module, path: str | os.PathLike[str]) -> Module:
    """The pruned network in a run's `pruned.safetensors`, as a narrower copy of `model`.

    `model` is any instance of the original network; its own weights do not matter.
    """
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        tensors, metadata = read_tensors(file, METADATA_KEY)
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{file} is missing or holds no pruned network: give a run's {FILE_NAME}") from error
    check_format(metadata.get("format"), file)
    expected = {name: metadata["original_shapes"].get(name, list(t.shape)) for name, t in tensors.items()}
    found = {name: list(tensor.shape) for name, tensor in _tensors(model).items()}
    for name in found | expected:
        if found.get(name) != expected.get(name):
            raise InputError(
                f"{file} was pruned from another network ({name} is {found.get(name, 'absent')} in this one and "
                f"{expected.get(name, 'absent')} in that): give an unpruned instance of the class that was searched"
            )
    return with_state(model, tensors, metadata["norms"])


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in without_masks(model).state_dict().items() if torch.is_tensor(value)}
