"""`model.pt2`: the pruned network as a `torch.export` program, which runs without this package."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from amc_env.base.copying import working_copy
from amc_env.base.files import FORMAT, check_format
from amc_env.data.batch import Batch
from amc_env.deploy.free_axes import export_resizable
from amc_env.errors import InputError, TraceError, first_line
from amc_env.graph.export import Example, example_batch, export_program, suppress_output

REBUILD = "restore it, or rebuild it with --resume, of `amc search` or `amc finetune`"
DESCRIPTION = "amc_prune.json"
UNSAFE_CHARACTER = re.compile(r"""[,;"'\\\n\r]""")
EXAMPLE = "data/sample_inputs/model.pt"
# The archive entries of a program that holds only plain tensors. PyTorch would unpickle other entries.
PLAIN_ENTRY = re.compile(
    r"data/weights/(weight_\d+|model_weights_config\.json)|data/constants/(tensor_\d+|model_constants_config\.json)"
    rf"|models/model\.json|{EXAMPLE}|extra/{DESCRIPTION}|archive_format|archive_version|byteorder|\.data/\w+"
)


class DamagedError(InputError):
    """A stored program is missing, or cannot be loaded."""


def program_bytes(model: nn.Module, example: Example, description: dict[str, Any], is_resizable: bool = True) -> bytes:
    """The description gains "axes" and "takes_any_size", as `export_resizable` returns them."""
    working, example = working_copy(model), example_batch(example)
    blank = example.map(torch.zeros_like)  # the file stores its example, which must not be the user's data
    if is_resizable:
        program, axes, takes_any_size = export_resizable(working, example, blank)
        description = description | {"axes": axes, "takes_any_size": takes_any_size}
    else:
        program = export_program(working, blank)
    _use_plain_names_(program)
    buffer = io.BytesIO()
    with suppress_output():
        torch.export.save(program, buffer, extra_files={DESCRIPTION: json.dumps({**description, "format": FORMAT})})
    return buffer.getvalue()


def _use_plain_names_(program: ExportedProgram) -> None:
    """The archive stores module names in text that it splits at , and ; and the loader writes them into Python code."""

    def plain(name: str) -> str:
        return UNSAFE_CHARACTER.sub(lambda found: f"_{ord(found[0]):x}_", name)

    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            stack = node.meta.get("nn_module_stack", {})
            if any(UNSAFE_CHARACTER.search(key + path) for key, (path, _) in stack.items()):
                node.meta["nn_module_stack"] = {plain(key): (plain(path), kind) for key, (path, kind) in stack.items()}
    for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs):
        spec.target = spec.target and plain(spec.target)
    for entry in program.module_call_graph:
        entry.fqn = plain(entry.fqn)
    for stored in (program.state_dict, program.constants):
        for name in list(stored):
            stored[plain(name)] = stored.pop(name)


def check_opens(content: bytes) -> None:
    """Raises InputError unless PyTorch can load the program that `program_bytes` returned."""
    try:
        with suppress_output():
            torch.export.load(io.BytesIO(content)).module()
    except Exception as error:  # the loader has many errors of its own
        raise TraceError(f"PyTorch cannot load the program that it wrote ({first_line(error)[:120]})") from error


def opens(path: Path) -> bool:
    """Whether a stored program can be loaded. One that holds pickled objects is not tried, and counts as intact."""
    try:
        load_program(path)
    except DamagedError:
        return False
    except InputError:
        pass
    return True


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
        raise DamagedError(f"{path} cannot be read ({first_line(error)[:100]}): {REBUILD}") from error
    return module.eval(), Batch(*program.example_inputs), description


def _without_pickles(path: Path) -> tuple[dict[str, Any], io.BytesIO]:
    """The description, and a new archive of the checked entries. Raises InputError if any entry is a pickled object.

    The archive is rebuilt so that PyTorch's zip reader cannot find an entry that Python's did not see.
    """
    with zipfile.ZipFile(path) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    description = json.loads(entries[f"extra/{DESCRIPTION}"])  # a cut file may end in an inner archive, without it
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
    return description, plain
