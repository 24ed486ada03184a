"""Prune to an action list (a preserve ratio for each group), without a search, and write a run folder.

The list may be hand-written or come from `amc export`. An exported list stores its run's model, data and seed, which
flags override. If the list stores no --recovery, as a hand-written one does not, the default is refit.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from amc_env.settings import DeviceSettings, LatencySettings, RecoverySettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Output, Source, UserFunctions


@dataclass(frozen=True)
class Actions:
    actions: Path = option("a JSON, CSV or text file of preserve ratios", type=Path, metavar="FILE")
    rank: int | None = option("which list to apply, if the file has several (default: the best)", None, type=int)


FLAGS = Actions, Source, UserFunctions, RecoverySettings, LatencySettings, DeviceSettings, Output
main = command("apply", __doc__, *FLAGS)

if __name__ == "__main__":
    sys.exit(run_command(main))
