"""The flags that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from amc_env.base.options import option
from amc_env.errors import InputError, check_whole_number
from models.names import NETWORKS, PUBLIC_DATA

MAX_SIDE = 8192
BLOCK_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class Trust:
    """This flag is never stored, so that no run or action list can give it on the user's behalf."""

    trust_remote_code: bool = option("let a Hugging Face model run the Python code that it comes with", False)


@dataclass(frozen=True, kw_only=True)
class Text:
    text_column: Sequence[str] = option(
        "the column that holds the text; give it twice for pairs (default: found by its name)",
        (),
        action="append",
        metavar="NAME",
    )
    label_column: str | None = option(
        "the column that holds the labels, as numbers or the model's class names (default: found by its name)",
        None,
        metavar="NAME",
    )
    max_length: int | None = option(
        f"the most tokens in a sample (default: the model's limit, or {BLOCK_LENGTH} for running text)",
        None,
        type=int,
        metavar="N",
    )

    def __post_init__(self) -> None:
        if len(self.text_column) > 2:
            raise InputError(f"--text-column is given {len(self.text_column)} times: give one column, or a pair")
        if self.max_length is not None:
            check_whole_number("--max-length", self.max_length, 2)


@dataclass(frozen=True, kw_only=True)
class Pixels:
    bit_depth: int | None = option(
        "how many bits the values of 16-bit images or arrays use, from 8 to 16 (default: 16)",
        None,
        type=int,
        metavar="N",
    )
    no_transform_input: bool = option(
        "for GoogLeNet and Inception that were trained with torchvision's transform_input=False", False
    )


@dataclass(frozen=True)
class Source(Trust, Pixels, Text):
    model: str = option(
        f"{', '.join(NETWORKS)}, torchvision:NAME, timm:NAME, hf:NAME or hf:FOLDER (Hugging Face), FILE.py:FUNCTION or "
        "package.module:FUNCTION"
    )
    weights: Path | None = option(
        "a state dict, training checkpoint, .safetensors file or folder of shards; or a run folder, "
        "to start from its pruned network",
        None,
        type=Path,
    )
    data: str | None = option(
        "an .npz with x and y; a folder with train.npz and optionally val.npz and test.npz; an image folder, "
        "optionally split into train/, val/ and test/; text in a .tsv, .csv, .jsonl or .txt file, or a folder with "
        f"train, val and test files of those; or {', '.join(f'{name}:DIR' for name in PUBLIC_DATA)}",
        None,
    )
    mean: Sequence[float] | None = option(
        "subtracted from images scaled to [0, 1] (default: stored with the weights, or the model's standard value)",
        None,
        type=float,
        nargs="+",
    )
    std: Sequence[float] | None = option(
        "divides the images after --mean is subtracted (default: as for --mean)", None, type=float, nargs="+"
    )
    input_size: Sequence[int] | None = option(
        "the image size in pixels: SIDE, or HEIGHT WIDTH (default: inferred from the weights and the data)",
        None,
        type=int,
        nargs="+",
    )
    num_classes: int | None = option(
        "the number of classes (default: read from the weights)", None, type=int, metavar="N"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bit_depth is not None:
            check_whole_number("--bit-depth", self.bit_depth, 8, 16)
        if self.num_classes is not None:
            check_whole_number("--num-classes", self.num_classes, 1)
        if self.input_size and len(self.input_size) > 2:
            raise InputError("--input-size has too many values: give SIDE, or HEIGHT WIDTH")
        for side in self.input_size or ():
            check_whole_number("--input-size", side, 1, MAX_SIDE)

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.input_size[0], self.input_size[-1]) if self.input_size else None


STORED_SOURCE = [field.name for field in fields(Source) if not field.kw_only] + [field.name for field in fields(Text)]
STORED_SOURCE += [field.name for field in fields(Pixels)]


@dataclass(frozen=True)
class Output:
    out: Path | None = option("a new or empty folder (default: runs/MODEL-N)", None, type=Path, metavar="DIR")
    allow_chance: bool = option("continue even if the unpruned network's accuracy is near chance", False)
    quiet: bool = option("show no progress", False)


@dataclass(frozen=True)
class UserFunctions:
    metric: str | None = option(
        "your metric, used instead of accuracy: a function that takes the model and returns a score, higher is better",
        None,
        metavar="FILE.py:FUNCTION",
    )
    timer: str | None = option(
        "a function that takes an ONNX file's path and returns its latency in ms on your device; replaces local timing",
        None,
        metavar="FILE.py:FUNCTION",
    )


@dataclass(frozen=True)
class Resume:
    resume: Path | None = option(
        "continue this run with its stored settings; if the folder has no run yet, start one there",
        None,
        type=Path,
        metavar="RUN",
    )
