"""`agent.safetensors`: a trained agent's networks, for another search to start from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from agents.policies.actor_critic import policy_for
from agents.policies.randomness import PrivateRandomness
from agents.settings import TRAINED_AGENTS
from amc_env.base.files import AGENT_FORMAT, atomic_write, check_format, read_tensors
from amc_env.embedding import FEATURES, MEASURED_FEATURES
from amc_env.errors import InputError
from amc_env.wrappers import DEPTH_GAIN, DEPTH_INPUTS

FILE_NAME = "agent.safetensors"
METADATA_KEY = "amc_agent"


@dataclass(frozen=True)
class StoredPolicy:
    """`stored` are the file's tensors, and `weights` those that today's agent loads."""

    stored: dict[str, Tensor]
    weights: dict[str, Tensor]


def save_policy(run: Path, agent: str, prior: str, weights: Mapping[str, Tensor]) -> None:
    metadata = {METADATA_KEY: json.dumps({"format": AGENT_FORMAT, "agent": agent, "prior": prior})}
    atomic_write(run / FILE_NAME, save({name: tensor.clone() for name, tensor in weights.items()}, metadata))


def load_policy(path: Path, agent: str, prior: str) -> StoredPolicy:
    """`path` is a run folder, or the file itself."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        stored, metadata = read_tensors(file, METADATA_KEY)
        version, flags = metadata["format"], {"agent": metadata["agent"], "prior": metadata.get("prior", "sensitivity")}
    except (SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        agents = " or ".join(TRAINED_AGENTS)
        raise InputError(f"{file} is missing or holds no agent: give the run of a {agents} search") from error
    check_format(version, file)
    if flags["agent"] != agent:
        raise InputError(
            f"{file} holds a {flags['agent']} agent, and this search uses {agent}: give --agent {flags['agent']}"
        )
    if flags["prior"] != prior:
        raise InputError(
            f"{file} was trained with the prior {flags['prior']}, not {prior}: give --prior {flags['prior']}"
        )
    weights, shapes = stored, _shapes(agent, prior != "none")
    if version < AGENT_FORMAT:
        weights, shapes = _upgraded_actors(stored), {name: s for name, s in shapes.items() if name.startswith("actor")}
    if {name: tensor.shape for name, tensor in weights.items() if tensor.isfinite().all()} != shapes:
        raise InputError(f"{file} is damaged: give another run, or search without --start-from")
    return StoredPolicy(stored, weights)


def _upgraded_actors(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 observed no measurements, so those get the weight 0. Its critic predicted another reward."""

    def upgraded(tensor: Tensor) -> Tensor:
        if tensor.shape[1:] != (len(FEATURES) + DEPTH_INPUTS,):
            return tensor
        layer, depth = tensor.split([len(FEATURES), DEPTH_INPUTS], 1)
        return torch.cat([layer, tensor.new_zeros(len(tensor), len(MEASURED_FEATURES)), depth / DEPTH_GAIN], 1)

    return {name: upgraded(tensor) for name, tensor in stored.items() if name.startswith("actor")}


def _shapes(agent: str, has_prior: bool) -> dict[str, torch.Size]:
    """The shapes of an agent's weights, which are the same for every network."""
    policy, arguments = policy_for(agent, has_prior)
    inputs = len(FEATURES) + (len(MEASURED_FEATURES) + DEPTH_INPUTS) * has_prior
    with PrivateRandomness(0).in_use():
        built = policy(Box(0, 1, (inputs,), np.float32), Box(-1, 1, (1,), np.float32), lambda _: 0.0, **arguments)
    return {name: tensor.shape for name, tensor in built.state_dict().items()}
