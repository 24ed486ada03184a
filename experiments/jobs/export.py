"""`amc export`."""

import shlex
from pathlib import Path
from typing import Any

from agents.run.reading import Run, read_run
from amc_env.base.files import atomic_write
from amc_env.deploy.onnx_export import checked_onnx, describe_, quantise
from amc_env.deploy.onnx_file import require_onnx, takes_any_size
from amc_env.deploy.onnx_storage import write_onnx
from amc_env.deploy.programs import PROGRAM, made_up_samples, read_samples
from amc_env.deploy.pt2 import REBUILD, load_program, opens, program_bytes
from amc_env.errors import InputError
from amc_env.settings import LatencySettings
from experiments.cli.command import fill
from experiments.cli.summary import command
from experiments.export import Export
from experiments.formats.action_lists import as_csv, as_json
from experiments.jobs.export_folder import export_folder
from experiments.jobs.export_network import RunData, compressed, scheduled

WRITERS = {"json": as_json, "csv": as_csv}


def run(given: dict[str, Any]) -> None:
    export = fill(Export, given)
    if export.kind == "onnx":
        require_onnx("--format onnx")
    run = read_run(export.run)
    if export.kind == "hf":
        export_folder(export, run)
        return
    programs = (run.best or {}).get("programs", [PROGRAM])
    if export.kind not in ("onnx", "pt2") or programs == [PROGRAM]:
        _write(export, run, PROGRAM)
        return
    if not programs:
        raise InputError(f"{export.run} holds no program, because the network cannot be exported: use load_pruned")
    if export.kind == "pt2" or export.out or export.int8 or export.schedule:
        raise InputError(
            f"{export.run} holds a program for each part ({', '.join(programs)}), because the whole network cannot be "
            "exported: use those, or give --format onnx without --out, --int8 and --schedule"
        )
    for program in programs:
        _write(export, run, Path(program).name)


def _write(export: Export, run: Run, program: str) -> None:
    out = export.out or _default_out(export, program)
    if out and out.exists():
        raise InputError(f"{out} exists and is never overwritten: remove it, or give another --out")

    content: Any
    if export.kind in WRITERS:
        episodes = run.ranking()[: export.top]
        if not episodes:
            raise InputError(f"{export.run} has no episodes yet: wait for the first one, or start the search again")
        content = WRITERS[export.kind](run.config, episodes)
        note = f"; to prune with it, run: {command('apply')} --actions {shlex.quote(str(out))}"
    elif not run.candidates:
        raise InputError(f"{export.run} has no pruned network yet: export its action lists, and use `amc apply`")
    elif export.kind in ("pt2", "onnx") and not (export.run / program).exists():
        raise InputError(f"{export.run / program} is missing: {REBUILD}")
    elif out is None:
        raise InputError(f"{export.run / PROGRAM} already holds this network: use it, or give --out for a copy")
    else:
        content, note = (
            _network(export, run, export.run / program),
            ", checked in ONNX Runtime" * (export.kind == "onnx"),
        )
    if out is None:
        print(content, end="", flush=True)
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        if export.kind != "onnx":
            atomic_write(out, content)
        elif weights := write_onnx(out, content):
            note += f"; its weights are in {weights.name}, which must stay beside it"
        print(f"wrote {out}{note}")


def _default_out(export: Export, program: str) -> Path | None:
    """None for action lists, which go to standard output, and for a plain pt2, which the run folder already has."""
    name = f"{Path(program).stem}{'-scheduled' * export.schedule}{'-int8' * export.int8}.{export.kind}"
    name += ".pt" * (export.kind in ("csr", "bsr"))
    return None if export.kind in WRITERS or name == PROGRAM else export.run / name


def _network(export: Export, run: Run, program: Path) -> Any:
    """The bytes of the file, or for ONNX its `ModelProto`."""
    if export.kind in ("csr", "bsr"):
        return compressed(export.run, in_blocks=export.kind == "bsr")
    if export.kind == "pt2" and not export.schedule:
        if not opens(program):
            raise InputError(f"{program} is damaged: {REBUILD}")
        return program.read_bytes()
    model, example, description = load_program(program)
    samples = read_samples(export.run, example) or made_up_samples(example)
    data = RunData(run.config, example, export.data, export.trust_remote_code) if export.int8 else None
    runtime, batch = "onnx" if export.kind == "onnx" else "torch", export.batch or run.config.get("latency_batch", 1)
    timing = LatencySettings(runtime, batch, run.config.get("latency_threads", 1))
    axes = [{int(axis): name for axis, name in named.items()} for named in description.pop("axes", ())]
    if not description.pop("takes_any_size", True):  # ONNX has no guards, and would be wrong at the other sizes
        axes = []
    if export.schedule:
        model, outcome = scheduled(model, samples, timing)
        axes = []  # a schedule is made for one size
        print(outcome, flush=True)
    if export.kind == "pt2":
        return program_bytes(model, samples, description, is_resizable=False)
    proto = checked_onnx(model, samples, export.opset, export.batch, axes)
    describe_(proto, description)
    if data is None:
        return proto
    describe_(quantised := quantise(proto, data.calibration, export.batch), description)
    print(data.compare(model, (proto, quantised), export.batch, takes_any_size(proto), timing))
    return quantised
