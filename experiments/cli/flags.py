"""The flags that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.errors import InputError, check_whole_number
from models.names import NETWORKS, PUBLIC_DATA

MAX_SIDE = 8192


@dataclass(frozen=True)
class Source:
    model: str = option(
        f"{', '.join(NETWORKS)}, torchvision:NAME, timm:NAME, FILE.py:FUNCTION or package.module:FUNCTION"
    )
    weights: Path | None = option(
        "a state dict, training checkpoint or .safetensors file, or an earlier run", None, type=Path
    )
    data: str | None = option(
        "an .npz with x and y; a folder with train.npz and perhaps val.npz and test.npz; an image folder, with or "
        f"without such splits; or {', '.join(f'{name}:DIR' for name in PUBLIC_DATA)}",
        None,
    )
    mean: Sequence[float] | None = option(
        "subtracted from images scaled to [0, 1] (default: what travels with the weights)", None, type=float, nargs="+"
    )
    std: Sequence[float] | None = option("the images are then divided by it", None, type=float, nargs="+")
    input_size: Sequence[int] | None = option(
        "a side, or a height and a width (default: read from the weights and the data)", None, type=int, nargs="+"
    )
    num_classes: int | None = option("(default: read from the weights)", None, type=int, metavar="N")

    def __post_init__(self) -> None:
        if self.num_classes is not None:
            check_whole_number("--num-classes", self.num_classes, 1)
        if self.input_size and len(self.input_size) > 2:
            raise InputError("--input-size has too many values: give a side, or a height and a width")
        for side in self.input_size or ():
            check_whole_number("--input-size", side, 1, MAX_SIDE)

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.input_size[0], self.input_size[-1]) if self.input_size else None


@dataclass(frozen=True)
class Output:
    out: Path | None = option("a new or empty folder (default: runs/MODEL-N)", None, type=Path, metavar="DIR")
    allow_chance: bool = option("go on even if the unpruned network scores near chance", False)
    quiet: bool = option("show no progress", False)


@dataclass(frozen=True)
class OwnFunctions:
    metric: str | None = option(
        "a function of the model that returns a number, higher for better, in place of the accuracy",
        None,
        metavar="FILE.py:FUNCTION",
    )
    timer: str | None = option(
        "a function from an ONNX file's path to its milliseconds on your device, in place of this machine's clock",
        None,
        metavar="FILE.py:FUNCTION",
    )


@dataclass(frozen=True)
class Resume:
    resume: Path | None = option(
        "go on with this run, with its own settings; a folder that holds none yet is started",
        None,
        type=Path,
        metavar="RUN",
    )
