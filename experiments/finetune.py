"""Win accuracy back: distil a run's network from its original, and write a run folder."""

import sys
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.settings import TuningSettings
from experiments.cli.command import command, run_command


@dataclass(frozen=True)
class Finetune:
    run: Path | None = option("the run whose network is fine-tuned", None, positional=True, nargs="?", type=Path)
    out: Path | None = option("a new or empty folder (default: RUN-tuned)", None, type=Path, metavar="DIR")
    resume: Path | None = option("go on with this fine-tuning, with its own settings", None, type=Path, metavar="DIR")
    model: str | None = option("the original, if its code has moved or the search came from Python", None)
    weights: Path | None = option("the original's weights, if they have moved", None, type=Path)
    data: str | None = option("the run's data if it has moved, or other data to train on", None)
    metric: str | None = option("chooses the best epoch (default: the run's)", None, metavar="FILE.py:FUNCTION")
    quiet: bool = option("show no progress", False)


main = command("finetune", __doc__, Finetune, TuningSettings)

if __name__ == "__main__":
    sys.exit(run_command(main))
