"""Write a run's pruned network (onnx, hf, pt2, csr, bsr), or its best distinct action lists (json, csv)."""

import sys
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.settings import MAX_LATENCY_BATCH
from experiments.cli.command import command, run_command
from experiments.cli.flags import Trust

FORMATS = ("json", "csv", "onnx", "hf", "pt2", "csr", "bsr")
# These flags apply only to the listed formats.
FORMATS_BY_FLAG = {"opset": ["onnx"], "batch": ["onnx"], "int8": ["onnx"], "schedule": ["onnx", "pt2"]}
FORMATS_BY_FLAG |= {"model": ["hf"], "trust_remote_code": ["hf", "onnx"]}
MIN_OPSET = 9
MIN_INT8_OPSET = 13


@dataclass(frozen=True)
class Export(Trust):
    run: Path = option("a run folder", positional=True, type=Path)
    format: str | None = option(f"{', '.join(FORMATS)} (default: the suffix of --out, or json)", None)
    top: int = option("how many action lists to write; the first is the run's result", 1, metavar="K")
    out: Path | None = option(
        "the file to write, or for hf a new folder (default: standard output for action lists, else in the run folder)",
        None,
        type=Path,
        metavar="FILE",
    )
    opset: int | None = option("the ONNX opset version (default: PyTorch's)", None, type=int, metavar="N")
    batch: int | None = option("fix the ONNX file's batch size (default: dynamic)", None, type=int, metavar="N")
    int8: bool = option("quantise the ONNX file to int8, and report its accuracy and latency", False)
    data: str | None = option(
        "calibration data for --int8, if the run's data has moved or the search ran from Python", None
    )
    schedule: bool = option(
        "fold BatchNorms and merge layers that share an input, where that is measurably faster", False
    )

    model: str | None = option(
        "for hf, the model whose tokenizer or processor is copied (default: the run's)", None, metavar="hf:NAME"
    )

    @property
    def kind(self) -> str:
        suffix = self.out.suffix[1:].lower() if self.out else None
        return self.format or (suffix if suffix in FORMATS else "json")

    def __post_init__(self) -> None:
        check_choice("format", self.kind, FORMATS)
        check_whole_number("--top", self.top, 1)
        for flag, kinds in FORMATS_BY_FLAG.items():
            if getattr(self, flag) is not getattr(Export, flag) and self.kind not in kinds:
                raise InputError(f"--{flag} does not apply to {self.kind}: give --format {' or '.join(kinds)}")
        if self.model and not self.model.startswith("hf:"):
            raise InputError(f"--model {self.model} is no Hugging Face model: give hf:NAME or hf:FOLDER")
        if self.data and not self.int8:
            raise InputError("--data is used only for quantisation: add --int8, or omit --data")
        if self.opset is not None:
            min_opset = MIN_INT8_OPSET if self.int8 else MIN_OPSET
            check_whole_number("--opset" + " with --int8" * self.int8, self.opset, min_opset)
        if self.batch is not None:
            check_whole_number("--batch", self.batch, 1, MAX_LATENCY_BATCH)


main = command("export", __doc__, Export)

if __name__ == "__main__":
    sys.exit(run_command(main))
