"""Prune with a saved or hand-typed action list, with no search, and write a run folder.

An exported list brings its run's model, data and seed; flags override them.
"""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from agents.episodes import Episode
from agents.interrupt import Interrupt
from agents.progress import Progress
from agents.searching import finish
from amc_env.errors import InputError
from amc_env.options import option
from amc_env.settings import LatencySettings, ProblemSettings, RecoverySettings
from experiments.action_lists import read_action_list
from experiments.command import Parser, fill, run_command
from experiments.running import Output, OwnFunctions, open_run, pose
from experiments.source import Source
from experiments.summary import print_summary
from models.sources import runs_code


@dataclass(frozen=True)
class Actions:
    actions: Path = option("a JSON or CSV file of preserve ratios", type=Path, metavar="FILE")
    rank: int | None = option("which of the file's lists (default: the best)", None, type=int)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser("apply", __doc__, Actions, Source, OwnFunctions, RecoverySettings, LatencySettings, Output)
    given = parser.given(arguments)
    actions = fill(Actions, given)
    action_list = read_action_list(actions.actions, actions.rank)
    carried = action_list.settings
    # The files of one network are not another's. The user's code, though, may be reached by another path.
    named, stored = given.get("model"), str(carried.get("model"))
    if named and named != stored and not (runs_code(named) and named.rpartition(":")[2] == stored.rpartition(":")[2]):
        carried = {name: value for name, value in carried.items() if name not in {f.name for f in fields(Source)}}
    if "model" not in given and runs_code(model := str(carried.get("model", ""))):
        raise InputError(
            f"{actions.actions} names code to run: if you trust it, say so with --model {shlex.quote(model)}"
        )
    try:
        given = parser.given(_as_flags({name: value for name, value in carried.items() if name not in given})) | given
    except InputError as error:
        raise InputError(f"in {actions.actions}, {error}") from error

    output = fill(Output, given)
    # No reward guides anything here, and this one needs no labels.
    settings = fill(ProblemSettings, given | {"budget": 1.0, "reward": "divergence"})
    loaded, problem = pose(fill(Source, given), fill(OwnFunctions, given), settings, output)
    widths = problem.analysis.workable(action_list.widths(problem.analysis))
    with open_run(loaded, problem, output) as folder:
        reward, outcome = problem.outcome(widths)
        folder.record(Episode(0, reward=reward, wall_hits=0, **outcome), {})
        result = finish(problem, [widths], folder, loaded.test, Progress(output.quiet), Interrupt(False))
    print_summary(result, bool(problem.evaluate))


def _as_flags(settings: dict[str, Any]) -> list[str]:
    """Stored settings go through the parser, so that they are checked as typed ones are."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if name in ("mean", "std", "input_size"):
            flags += [
                flag,
                *(map(str, value) if isinstance(value, list) else str(value).replace(",", ".").split()),
            ]
        else:
            flags.append(f"{flag}={value}")
    return flags


if __name__ == "__main__":
    sys.exit(run_command(main))
