"""Write a run's best distinct action lists, or its network."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agents.run.folder import PROGRAM
from agents.run.reading import Run, read_run
from amc_env.deploy.files import write_whole
from amc_env.deploy.onnx_file import require_onnx
from amc_env.deploy.program import load_program, program_bytes
from amc_env.deploy.shipping import LEAST_INT8_OPSET, checked_onnx, quantise, with_description
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.options import option
from amc_env.settings import MOST_LATENCY_BATCH, LatencySettings
from experiments.action_lists import as_csv, as_json
from experiments.command import Parser, fill, run_command
from experiments.shipping import RunData, scheduled
from experiments.summary import command

WRITERS = {"json": as_json, "csv": as_csv}
FORMATS = (*WRITERS, "onnx", "pt2")
# The formats that each flag is for.
ONLY_FOR = {"opset": ["onnx"], "batch": ["onnx"], "int8": ["onnx"], "schedule": ["onnx", "pt2"]}
LEAST_OPSET = 9


@dataclass(frozen=True)
class Export:
    run: Path = option("a run folder", positional=True, type=Path)
    format: str | None = option(f"{', '.join(FORMATS)} (default: the suffix of --out, or json)", None)
    top: int = option("how many action lists; the first is the delivered one", 1, metavar="K")
    out: Path | None = option(
        "the file to write (default: standard output for action lists, and a file in the run for a network)",
        None,
        type=Path,
        metavar="FILE",
    )
    opset: int | None = option("the ONNX operator set (default: PyTorch's)", None, type=int, metavar="N")
    batch: int | None = option("fix the ONNX file's batch size (default: free)", None, type=int, metavar="N")
    int8: bool = option("quantise the ONNX file, and report its accuracy and latency", False)
    data: str | None = option("for --int8, where the run's data is, if it has moved or came from Python", None)
    schedule: bool = option("fold norms and merge sibling layers, where that measures faster", False)

    @property
    def kind(self) -> str:
        suffix = self.out.suffix[1:].lower() if self.out else None
        return self.format or (suffix if suffix in FORMATS else "json")

    def __post_init__(self) -> None:
        check_choice("format", self.kind, FORMATS)
        check_whole_number("--top", self.top, 1)
        for flag, kinds in ONLY_FOR.items():
            if getattr(self, flag) is not getattr(Export, flag) and self.kind not in kinds:
                raise InputError(f"--{flag} does not apply to {self.kind}: give --format {' or '.join(kinds)}")
        if self.data and not self.int8:
            raise InputError("--data is read only to quantise: give --int8 too, or leave it out")
        if self.opset is not None:
            least = LEAST_INT8_OPSET if self.int8 else LEAST_OPSET
            check_whole_number("--opset" + " with --int8" * self.int8, self.opset, least)
        if self.batch is not None:
            check_whole_number("--batch", self.batch, 1, MOST_LATENCY_BATCH)
        if self.kind == "onnx":
            require_onnx("--format onnx")


def main(arguments: Sequence[str] | None = None) -> None:
    export = fill(Export, Parser("export", __doc__, Export).given(arguments))
    run, out = read_run(export.run), export.out or _usual_file(export)
    if out and out.exists():
        raise InputError(f"{out} exists and is never overwritten: remove it, or give another --out")

    content: str | bytes
    if export.kind in WRITERS:
        episodes = run.ranking()[: export.top]
        if not episodes:
            raise InputError(f"{export.run} has no episodes yet: wait for the first, or search again")
        content = WRITERS[export.kind](run.config, episodes)
        done = f"; prune with it by: {command('apply')} --actions {shlex.quote(str(out))}"
    elif not run.finalists:
        raise InputError(f"{export.run} has delivered no network: export its action lists, and apply one")
    elif out is None:
        raise InputError(f"a network cannot be printed: give --out, or use {export.run / PROGRAM} itself")
    else:
        content, done = _network(export, run), ", checked in ONNX Runtime" * (export.kind == "onnx")
    if out is None:
        print(content, end="", flush=True)
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, content)
        print(f"wrote {out}{done}")


def _usual_file(export: Export) -> Path | None:
    name = f"model{'-scheduled' * export.schedule}{'-int8' * export.int8}.{export.kind}"
    return None if export.kind in WRITERS or name == PROGRAM else export.run / name


def _network(export: Export, run: Run) -> bytes:
    if export.kind == "pt2" and not export.schedule:
        return (export.run / PROGRAM).read_bytes()
    model, example, description = load_program(export.run / PROGRAM)
    data = RunData(run.config, example, export.data) if export.int8 else None
    runtime, batch = "onnx" if export.kind == "onnx" else "torch", export.batch or run.config.get("latency_batch", 1)
    timing = LatencySettings(runtime, batch, run.config.get("latency_threads", 1))
    if export.schedule:
        model, outcome = scheduled(model, example, timing)
        print(outcome, flush=True)
    if export.kind == "pt2":
        return program_bytes(model, example, description)
    proto = checked_onnx(model, example, export.opset, export.batch)
    whole = with_description(proto, description)
    if data is None:
        return whole
    small = with_description(quantise(proto, data.calibration.x, export.batch), description)
    print(data.compare(whole, small, export.batch, timing))
    return small


if __name__ == "__main__":
    sys.exit(run_command(main))
