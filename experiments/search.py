"""Search for how much of each layer to keep within a budget, and write the best pruned network to a run folder."""

import sys

from agents.settings import SearchSettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Output, Resume, Source, UserFunctions

main = command("search", __doc__, Source, UserFunctions, SearchSettings, Output, Resume)

if __name__ == "__main__":
    sys.exit(run_command(main))
