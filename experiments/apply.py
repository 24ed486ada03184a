"""Prune with a saved or hand-typed action list, with no search, and write a run folder.

An exported list brings its run's model, data and seed; flags override them.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.settings import DeviceSettings, LatencySettings, RecoverySettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Output, OwnFunctions, Source


@dataclass(frozen=True)
class Actions:
    actions: Path = option("a JSON or CSV file of preserve ratios", type=Path, metavar="FILE")
    rank: int | None = option("which of the file's lists (default: the best)", None, type=int)


FLAGS = Actions, Source, OwnFunctions, RecoverySettings, LatencySettings, DeviceSettings, Output
main = command("apply", __doc__, *FLAGS)

if __name__ == "__main__":
    sys.exit(run_command(main))
