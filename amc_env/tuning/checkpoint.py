"""The files that a fine-tuning writes after each epoch: its metrics, and the state needed to resume."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor
from torch.optim import Optimizer

from amc_env.base.event_file import EventFile
from amc_env.base.files import FORMAT, atomic_write, check_format, read_tensors
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.errors import InputError

EPOCHS, STATE = "epochs.jsonl", "training.safetensors"
METADATA_KEY = "amc_training"
CURVES = {"loss": "train/loss", "accuracy": "score/accuracy", "divergence": "score/divergence", "params": "size/params"}


class TrainingCheckpoint:
    """`identity` holds the settings and digests that must be unchanged for a stopped fine-tuning to resume."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self._folder, self._identity = folder, dict(identity)
        self._curves: EventFile | None = None
        self._logged = 0

    def read(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """The stored tensors and record, or None if there is no checkpoint. Raises InputError if `identity` differs."""
        file = self._folder / STATE
        if not file.exists():
            return None
        try:
            tensors, record = read_tensors(file, METADATA_KEY)
            version, identity = record["format"], dict(record["identity"])
        except (SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(f"{file} is damaged: remove it, and the fine-tuning starts again") from error
        check_format(version, file)
        for name, value in self._identity.items():
            if (old := identity.get(name)) != value:
                difference = f"other {name}" if isinstance(value, list) else f"{name} {old}, not {value}"
                raise InputError(f"{self._folder} began with {difference}: give the same again, or a new folder")
        return tensors, record

    def write(self, tensors: dict[str, Tensor], record: Mapping[str, Any]) -> None:
        metadata = json.dumps({"format": FORMAT, "identity": self._identity, **record})
        atomic_write(self._folder / STATE, save(tensors, {METADATA_KEY: metadata}))
        self.write_metrics(record["epochs"])

    def write_metrics(self, epochs: Sequence[Mapping[str, Any]]) -> None:
        """Rewrite `epochs.jsonl`, and log the new epochs to TensorBoard."""
        atomic_write(self._folder / EPOCHS, "".join(json.dumps({"format": FORMAT, **row}) + "\n" for row in epochs))
        self._curves = self._curves or EventFile(self._folder)
        for row in epochs[self._logged :]:
            self._curves.add({tag: row[key] for key, tag in CURVES.items()}, row["epoch"])
        self._logged = len(epochs)


def method_of(folder: Path | None) -> tuple[str, int]:
    """The optimizer and the version of the analysis with which the fine-tuning in `folder` began, or a new one does."""
    if not (stored := folder and TrainingCheckpoint(folder, {}).read()):
        return "muon", NEWEST_ANALYSIS
    conditions = stored[1].get("how", {})
    return str(conditions.get("optimizer", "adam")), int(conditions.get("analysis", FIRST_ANALYSIS))


def tensors_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with "prefix/", with that removed from their names."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


def optimizer_state(optimizer: Optimizer, parameters: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The state of the named `parameters`. The stored names start with "adam/" for either optimizer."""
    return {
        f"adam/{name}/{key}": value.cpu().contiguous()
        for name, parameter in parameters
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def restore_optimizer_(
    optimizer: Optimizer, parameters: Iterable[tuple[str, Tensor]], tensors: Mapping[str, Tensor]
) -> None:
    for name, parameter in parameters:
        for key, value in tensors_under(f"adam/{name}", tensors).items():
            restored = value.clone() if key == "step" else torch.empty_like(parameter).copy_(value)
            optimizer.state[parameter][key] = restored
