"""List a network's channel groups and their costs, which are locked and why, and the smallest reachable budget."""

import sys

from amc_env.settings import GranularitySettings, PartSettings, StockSettings, WidthSettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Source

main = command("inspect", __doc__, Source, PartSettings, WidthSettings, GranularitySettings, StockSettings)

if __name__ == "__main__":
    sys.exit(run_command(main))
