"""`model.pt2`: the pruned network as a `torch.export` program, which runs without this package."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from amc_env.base.copying import working_copy
from amc_env.base.files import FORMAT, check_format
from amc_env.data.batch import Batch
from amc_env.deploy.free_axes import export_resizable
from amc_env.errors import InputError, first_line
from amc_env.graph.export import Example, example_batch, export_program, suppress_output

DESCRIPTION = "amc_prune.json"
EXAMPLE = "data/sample_inputs/model.pt"
# The archive entries of a program that holds only plain tensors. PyTorch would unpickle other entries.
PLAIN_ENTRY = re.compile(
    r"data/weights/(weight_\d+|model_weights_config\.json)|data/constants/(tensor_\d+|model_constants_config\.json)"
    rf"|models/model\.json|{EXAMPLE}|extra/{DESCRIPTION}|archive_format|archive_version|byteorder|\.data/\w+"
)


def program_bytes(model: nn.Module, example: Example, description: dict[str, Any], is_resizable: bool = True) -> bytes:
    """The description gains "axes" and "takes_any_size", as `export_resizable` returns them."""
    working, example = working_copy(model), example_batch(example)
    blank = example.map(torch.zeros_like)  # the file stores its example, which must not be the user's data
    if is_resizable:
        program, axes, takes_any_size = export_resizable(working, example, blank)
        description = description | {"axes": axes, "takes_any_size": takes_any_size}
    else:
        program = export_program(working, blank)
    buffer = io.BytesIO()
    with suppress_output():
        torch.export.save(program, buffer, extra_files={DESCRIPTION: json.dumps({**description, "format": FORMAT})})
    return buffer.getvalue()


def load_program(path: Path) -> tuple[nn.Module, Batch, dict[str, Any]]:
    """The network as an ordinary module, its all-zero example, and its description. Pickled objects are refused."""
    try:
        description, plain = _without_pickles(path)
        check_format(description["format"], path)
        with suppress_output():
            program = torch.export.load(plain)
            loaded = program.module(check_guards=False)
            module = fx.GraphModule(loaded, loaded.graph)  # `loaded.eval()` would raise
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything from the loader
        raise InputError(f"{path} cannot be read ({first_line(error)[:100]}): restore it, or search again") from error
    return module.eval(), Batch(*program.example_inputs), description


def _without_pickles(path: Path) -> tuple[dict[str, Any], io.BytesIO]:
    """The description, and a new archive of the checked entries. Raises InputError if any entry is a pickled object.

    The archive is rebuilt so that PyTorch's zip reader cannot find an entry that Python's did not see.
    """
    with zipfile.ZipFile(path) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    stored = [json.loads(content)["config"] for name, content in entries.items() if name.endswith("_config.json")]
    is_plain = all(map(PLAIN_ENTRY.fullmatch, entries)) and not any(
        tensor["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", tensor["path_name"])
        for config in stored
        for tensor in config.values()
    )
    if not is_plain:
        raise InputError(f"{path} holds pickled objects, which could run code: export the network from Python instead")
    # Fail here on an unsafe example: `torch.export.load` would fall back to unpickling it without restrictions.
    torch.load(io.BytesIO(entries[EXAMPLE]), weights_only=True)
    plain = io.BytesIO()
    with zipfile.ZipFile(plain, "w") as archive:
        for name, content in entries.items():
            archive.writestr(f"archive/{name}", content)
    plain.seek(0)
    return json.loads(entries[f"extra/{DESCRIPTION}"]), plain
