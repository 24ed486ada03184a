"""`amc export --format hf`: a folder that transformers opens without this package."""

import contextlib
from pathlib import Path
from typing import Any

from agents.run.reading import Run
from amc_env.base.folders import is_unused
from amc_env.data.batch import Batch
from amc_env.deploy.architecture import build_architecture
from amc_env.deploy.programs import PROGRAM, read_samples
from amc_env.deploy.pt2 import load_program
from amc_env.deploy.weights import load_pruned, read_pruned
from amc_env.errors import InputError
from amc_env.surgery.origin import origin_of
from amc_env.surgery.pretrained import staged, write_model
from experiments.cli.transformer import load_model
from experiments.export import Export
from models.errors import LoadError
from models.loading.hugging_face import PREFIX, Pretrained, import_transformers, quiet_transformers


def export_folder(export: Export, run: Run) -> None:
    import_transformers("--format hf")
    out = export.out or run.path / "hf"
    if not is_unused(out):
        raise InputError(f"{out} exists and is never overwritten: remove it, or give another --out")
    if not run.candidates:
        raise InputError(f"{run.path} has no pruned network yet: export its action lists, and use `amc apply`")
    architecture = read_pruned(run.path)[2].get("transformers")
    pretrained = _open_source(export, run, architecture)
    if architecture is None and pretrained is None:
        raise InputError(
            f"the network of {run.path} is not one of transformers' classes: give --format onnx or pt2, "
            "or --model hf:NAME if it came from there"
        )
    blank = build_architecture(architecture) if architecture else load_model(pretrained)  # type: ignore[arg-type]
    model, processors = load_pruned(blank, run.path), pretrained.processors() if pretrained else []
    with staged(out) as folder:
        has_code = write_model(model, origin_of(model), folder, _samples(run.path), {})
        with quiet_transformers():
            for processor in processors:
                processor.save_pretrained(folder)
    print(
        f"wrote {out}, checked by loading it; it {'needs trust_remote_code=True' if has_code else 'has no custom code'}"
    )
    if not processors:
        print("It has no tokenizer or processor: save yours into it, or export with --model hf:NAME")


def _open_source(export: Export, run: Run, architecture: dict[str, Any] | None) -> Pretrained | None:
    """The model that the user named here or in the search or, after a search from Python, the one from the Hub."""
    stored = str(run.config.get("model"))
    if name := export.model or (stored if stored.startswith(PREFIX) else None):
        if not export.model and (folder := Path(name.removeprefix(PREFIX))).is_absolute() and not folder.exists():
            raise InputError(f"{folder}, the model of {run.path}, does not exist: give its new location with --model")
        return Pretrained.open(name, export.trust_remote_code)
    with contextlib.suppress(LoadError):
        if architecture and architecture["name"]:
            return Pretrained.open(PREFIX + architecture["name"], export.trust_remote_code)
    return None


def _samples(run: Path) -> Batch | None:
    return read_samples(run, load_program(run / PROGRAM)[1]) if (run / PROGRAM).exists() else None
