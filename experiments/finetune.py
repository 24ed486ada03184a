"""Fine-tune a run's pruned network by distillation from the original network, and write a new run folder."""

import sys
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.settings import TuningSettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Text, Trust


@dataclass(frozen=True)
class Finetune:
    run: Path | None = option("the run folder to fine-tune", None, positional=True, nargs="?", type=Path)
    out: Path | None = option("a new or empty folder (default: RUN-tuned)", None, type=Path, metavar="DIR")
    resume: Path | None = option(
        "continue the fine-tuning in this folder, with its stored settings", None, type=Path, metavar="DIR"
    )
    model: str | None = option("the original network, if its code has moved or the search ran from Python", None)
    weights: Path | None = option("the original network's weights, if they have moved", None, type=Path)
    data: str | None = option("the data to train on (default: the run's data)", None)
    metric: str | None = option(
        "your metric, which selects the best epoch (default: the run's)", None, metavar="FILE.py:FUNCTION"
    )
    quiet: bool = option("show no progress", False)


main = command("finetune", __doc__, Finetune, TuningSettings, Text, Trust)

if __name__ == "__main__":
    sys.exit(run_command(main))
