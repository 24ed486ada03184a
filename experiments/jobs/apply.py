"""`amc apply`."""

import shlex
from collections.abc import Callable
from typing import Any

from agents.loop.episode import Episode
from agents.loop.interrupt import Interrupt
from agents.run.folder import open_run
from agents.searching import distiller_for, finish
from agents.selection.candidates import Candidates
from amc_env.analysis.action_list import in_newest_version
from amc_env.analysis.stock_analysis import StockAnalysis
from amc_env.base.folders import check_unused
from amc_env.base.progress import Progress
from amc_env.errors import InputError
from amc_env.prior.block_search import Prior
from amc_env.problem.problem import Problem, build_evaluator
from amc_env.problem.setup import Setup
from amc_env.settings import WHEN_NOT_STORED, ProblemSettings
from experiments.apply import FLAGS, Actions
from experiments.cli.command import Parser, as_flags, fill
from experiments.cli.flags import STORED_SOURCE, Output, UserFunctions
from experiments.cli.loaded import Loaded, absolute_reference
from experiments.cli.source import Source
from experiments.cli.summary import print_summary
from experiments.formats.action_lists import read_action_list
from experiments.jobs.common import announce, load_and_check, location_for
from models.loading.sources import is_user_code


def run(given: dict[str, Any]) -> None:
    actions = fill(Actions, given)
    action_list = read_action_list(actions.actions, actions.rank)
    stored = {"recovery": WHEN_NOT_STORED["recovery"]} | action_list.settings
    if given.get("recovery", "distill") != "distill":
        stored.pop("distill_samples", None)
    # The stored weights, data and preprocessing belong to the stored model, so a different --model discards them.
    if given.get("model") and not _is_same_model(given["model"], str(stored.get("model"))):
        stored = {name: value for name, value in stored.items() if name not in STORED_SOURCE}
    if "model" not in given and is_user_code(model := str(stored.get("model", ""))):
        raise InputError(
            f"{actions.actions} names a model in Python code: if you trust that code, give --model {shlex.quote(model)}"
        )
    try:
        given = (
            Parser("apply", None, *FLAGS).given(
                as_flags({name: value for name, value in stored.items() if name not in given})
            )
            | given
        )
    except InputError as error:
        raise InputError(f"in {actions.actions}, {error}") from error

    output = fill(Output, given)
    # There is no search, so the reward is only recorded. The divergence reward is used because it needs no labels.
    settings = fill(ProblemSettings, given | {"budget": 1.0, "reward": "divergence"})
    if output.out is not None:
        check_unused(output.out)
    functions = fill(UserFunctions, given)

    def levels_in(version: int) -> tuple[tuple[Loaded, Setup], Callable[[], list[int]]]:
        found = load_and_check(fill(Source, given), functions, settings, output, version)
        return found, lambda: action_list.levels(found[1].analysis)

    (loaded, setup), levels = in_newest_version(levels_in)
    levels = setup.analysis.widen_failing(levels)
    if isinstance(setup.analysis, StockAnalysis) and not setup.analysis.is_describable(levels):
        raise InputError(
            f"the model's config cannot describe the layers of {actions.actions}: give the same width in every layer, "
            "or leave stock_config out of the flags and the file"
        )
    location = location_for(loaded, functions, output.out)
    announce(loaded, setup, location.path)
    with open_run(location, setup, 1) as folder:
        assert folder is not None
        # The action list takes the prior's place, so no sensitivities are measured.
        problem = Problem.of(setup, setup.constraints, Prior(levels, []), build_evaluator(setup))
        folder.record(Episode.from_record({"episode": 0, **problem.evaluate([levels], "episode")[0]}), {})
        progress = Progress(output.quiet)
        progress.say("Building the pruned network")
        interrupt = Interrupt(announce=False)
        candidates = distiller_for(setup, folder, progress, interrupt)(Candidates.refit(problem, levels))
        result = finish(setup, problem, candidates, folder, loaded.test, progress, interrupt)
    print_summary(result, bool(setup.user_metric))


def _is_same_model(given: str, stored: str) -> bool:
    """For the user's code only the function names are compared, because the file may have moved."""
    is_same_function = is_user_code(given) and given.rpartition(":")[2] == stored.rpartition(":")[2]
    return stored in (given, absolute_reference(given)) or is_same_function
