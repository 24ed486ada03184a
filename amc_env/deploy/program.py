"""`model.pt2`: the pruned network as a program that plain PyTorch runs."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc_env.copying import working_copy
from amc_env.deploy.files import FORMAT, write_whole
from amc_env.graph.export import as_arguments, export_program, quietly
from amc_env.inputs import Inputs


def save_program(path: Path, model: nn.Module, example: Inputs, description: dict[str, Any]) -> None:
    # The file stores its example, so that must not be the user's data.
    program = export_program(working_copy(model), tuple(map(torch.zeros_like, as_arguments(example))))
    buffer = io.BytesIO()
    with quietly():
        torch.export.save(
            program, buffer, extra_files={"amc_prune.json": json.dumps({"format": FORMAT, **description})}
        )
    write_whole(path, buffer.getvalue())
