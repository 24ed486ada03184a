"""`agent.safetensors`: a trained agent's networks, for another search to start from."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save
from torch import Size, Tensor

from agents.settings import TRAINED_AGENTS
from amc_env.base.files import FORMAT, atomic_write, check_format, read_tensors
from amc_env.errors import InputError

FILE_NAME = "agent.safetensors"
METADATA_KEY = "amc_agent"


def save_policy(run: Path, agent: str, weights: Mapping[str, Tensor]) -> None:
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, "agent": agent})}
    atomic_write(run / FILE_NAME, save({name: tensor.clone() for name, tensor in weights.items()}, metadata))


def load_policy(path: Path, agent: str, shapes: Mapping[str, Size]) -> dict[str, Tensor]:
    """`path` is a run folder, or the file itself."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        weights, metadata = read_tensors(file, METADATA_KEY)
        version, stored_agent = metadata["format"], metadata["agent"]
    except (SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        agents = " or ".join(TRAINED_AGENTS)
        raise InputError(f"{file} is missing or holds no agent: give the run of a {agents} search") from error
    check_format(version, file)
    if stored_agent != agent:
        raise InputError(
            f"{file} holds a {stored_agent} agent, and this search uses {agent}: give --agent {stored_agent}"
        )
    if {name: tensor.shape for name, tensor in weights.items() if tensor.isfinite().all()} != shapes:
        raise InputError(f"{file} is damaged: give another run, or search without --start-from")
    return weights
