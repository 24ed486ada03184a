"""The files from which a run is exported: `model.pt2` or one program for each part, and a few real samples."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from amc_env.base.copying import working_copy
from amc_env.base.files import FORMAT, check_format, read_tensors
from amc_env.data.batch import Batch
from amc_env.deploy.pt2 import program_bytes
from amc_env.errors import InputError, TraceError
from amc_env.graph.export import TRACED_BATCH, example_batch
from amc_env.parts.calls import record_calls
from amc_env.parts.choosing import EXAMPLES

PROGRAM = "model.pt2"
SAMPLES = "samples.safetensors"
METADATA_KEY = "amc_samples"
STORED_SAMPLES = 3


def program_files(
    model: nn.Module, samples: Batch, description: dict[str, Any], parts: Sequence[str], try_whole: bool
) -> dict[str, bytes]:
    """The content of each `.pt2`, by file name: the whole network if that can be exported, and else its `parts`."""
    if not parts:
        return {PROGRAM: program_bytes(model, samples, description)}
    if try_whole and not samples.is_listed:
        with contextlib.suppress(TraceError):
            return {PROGRAM: program_bytes(model, samples, description)}
    working, files = working_copy(model), dict[str, bytes]()
    for sample in samples[:EXAMPLES].split(1):
        for call in record_calls(working, parts, example_batch(sample, 1))[0] if len(files) < len(parts) else ():
            if (name := f"part-{quote(call.name, safe='')}.pt2") not in files:
                inputs = Batch(*tree_unflatten(list(map(_with_rows, call.leaves)), call.spec))
                described = {"part": call.name, "input": {"shapes": inputs.sample_shapes}}
                files[name] = program_bytes(model.get_submodule(call.name), inputs, described)
    return files


def _with_rows(leaf: Any) -> Any:
    """A part may be called with no rows, as when nothing is detected."""
    return leaf.new_ones(TRACED_BATCH, *leaf.shape[1:]) if isinstance(leaf, Tensor) and not len(leaf) else leaf


def samples_bytes(samples: Batch) -> bytes:
    tensors = {str(index): x.cpu().contiguous() for index, x in enumerate(samples[:STORED_SAMPLES].clone().tensors)}
    return bytes(save(tensors, {METADATA_KEY: json.dumps({"format": FORMAT})}))


def read_samples(run: Path, like: Batch) -> Batch | None:
    """The run's stored samples in the structure of `like`, or None if it has none."""
    if not (run / SAMPLES).exists():
        return None
    try:
        tensors: Mapping[str, Tensor]
        tensors, metadata = read_tensors(run / SAMPLES, METADATA_KEY)
        check_format(metadata.get("format"), run / SAMPLES)
        stored = iter([tensors[str(index)] for index in range(len(like.tensors))])
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{run / SAMPLES} is damaged: restore it from a copy, or delete it") from error
    return like.map(lambda _: next(stored))


def made_up_samples(like: Batch) -> Batch:
    """Positive noise, and ones for tokens and masks, which nearly every network accepts."""
    generator = torch.Generator().manual_seed(0)
    return example_batch(like, STORED_SAMPLES).map(
        lambda x: torch.rand(x.shape, generator=generator) if x.is_floating_point() else torch.ones_like(x)
    )
