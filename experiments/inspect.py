"""List a network's groups and their costs, what is locked and why, and the least reachable budget."""

import sys
from collections.abc import Sequence

from amc_env.analysis import analyze
from amc_env.cost.budget import COSTS
from amc_env.limits import choices_for, least_reachable
from amc_env.settings import WidthSettings
from experiments.command import Parser, fill, run_command
from experiments.source import Source, load_with_example


def main(arguments: Sequence[str] | None = None) -> None:
    given = Parser("inspect", __doc__, Source, WidthSettings).given(arguments)
    widths = fill(WidthSettings, given)
    analysis = analyze(*load_with_example(fill(Source, given)))
    choices = choices_for(analysis, widths)
    print(analysis)
    print("\nLeast reachable budget:", ", ".join(least_reachable(analysis, choices, cost) for cost in COSTS))


if __name__ == "__main__":
    sys.exit(run_command(main))
