"""Search how much of each layer to keep, then deliver the best network in a run folder."""

import sys

from agents.settings import SearchSettings
from experiments.cli.command import command, run_command
from experiments.cli.flags import Output, OwnFunctions, Resume, Source

main = command("search", __doc__, Source, OwnFunctions, SearchSettings, Output, Resume)

if __name__ == "__main__":
    sys.exit(run_command(main))
