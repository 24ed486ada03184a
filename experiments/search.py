"""Search how much of each layer to keep, then deliver the best network in a run folder."""

import sys
from collections.abc import Sequence

from agents.progress import Progress
from agents.searching import run_search
from agents.settings import SearchSettings
from experiments.command import Parser, fill, run_command
from experiments.running import Output, OwnFunctions, open_run, pose
from experiments.source import Source
from experiments.summary import print_summary


def main(arguments: Sequence[str] | None = None) -> None:
    given = Parser("search", __doc__, Source, OwnFunctions, SearchSettings, Output).given(arguments)
    settings, output = fill(SearchSettings, given), fill(Output, given)
    loaded, problem = pose(fill(Source, given), fill(OwnFunctions, given), settings, output)
    with open_run(loaded, problem, output, settings.finalists) as folder:
        print_summary(
            run_search(problem, settings, folder, loaded.test, Progress(output.quiet)), bool(problem.evaluate)
        )


if __name__ == "__main__":
    sys.exit(run_command(main))
