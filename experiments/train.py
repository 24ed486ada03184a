"""Train a built-in network from scratch."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.errors import InputError, check_whole_number
from amc_env.settings import MAX_SEED, DeviceSettings
from experiments.cli.command import command, run_command
from models.names import NETWORKS


@dataclass(frozen=True, kw_only=True)
class Training(DeviceSettings):
    model: str = option("one of " + ", ".join(NETWORKS))
    data: Path = option("an .npz with x and y, or a folder with train.npz, val.npz, test.npz", type=Path)
    out: Path = option("the .safetensors file to write", type=Path)
    epochs: int = option("passes over the training images", 10)
    batch_size: int = option("images per gradient step", 128)
    learning_rate: float = option("the peak learning rate of the one-cycle schedule", 0.1)
    mean: Sequence[float] | None = option(
        "subtracted from images scaled to [0, 1] (default: the architecture's)", None, type=float, nargs="+"
    )
    std: Sequence[float] | None = option(
        "divides the images after --mean is subtracted (default: the architecture's)", None, type=float, nargs="+"
    )
    seed: int = option("seeds the initial weights, the shuffling and the augmentation", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole_number("--epochs", self.epochs, 1)
        check_whole_number("--batch-size", self.batch_size, 1)
        check_whole_number("--seed", self.seed, 0, MAX_SEED)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate is {self.learning_rate}: give a number above 0")
        if self.out.suffix != ".safetensors":
            raise InputError(f"--out is {self.out}: give a file name that ends in .safetensors")
        if self.out.exists():
            raise InputError(f"{self.out} exists and is never overwritten: remove it, or give another --out")


main = command("train", __doc__, Training)

if __name__ == "__main__":
    sys.exit(run_command(main))
