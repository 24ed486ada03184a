"""The search: episodes, then the finalists' refit, then the delivery."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import nn

from agents.baselines import Agent
from agents.delivery import Result, deliver
from agents.episodes import Episode, play
from agents.finals import Final, choose_finalists, merit
from agents.interrupt import Interrupt
from agents.off_policy import OffPolicyAgent
from agents.progress import Progress
from agents.run.folder import RunFolder, check_unused
from agents.run.policy import save_policy
from agents.settings import SearchSettings
from amc_env.cost.budget import BudgetLike
from amc_env.data import Data
from amc_env.env import PruningEnv
from amc_env.latency.limit import timing_plan
from amc_env.latency.stopwatch import Timer
from amc_env.problem import Metric, Problem


def search(
    model: nn.Module,
    data: Data,
    budget: BudgetLike = 0.5,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    evaluate: Metric | None = None,
    timer: Timer | None = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Search the widths of `model` within `budget`, and return the best network found.

    `data`, `validation` and `test` are (x, y) pairs of tensors, Datasets or DataLoaders. Without `validation`,
    its images are drawn from `data`; `test` is only reported on. `evaluate(model) -> float` replaces the
    accuracy, and `timer(onnx_path) -> ms` the clock. A run folder is written only if `out` is given. The other
    keywords are `agent`, `episodes`, `finalists`, `start_from` and those of `PruningEnv`. Ctrl-C returns the best
    found so far.
    """
    checked = SearchSettings.from_keywords(budget=budget, **settings)
    if out is not None:
        check_unused(out)
    problem = Problem(model, data, checked, validation, evaluate, timer)
    if test is not None:
        problem.check_test(test)
    if plan := timing_plan(problem.stopwatch, problem.budget, checked.finalists):
        Progress(quiet).say(f"Latency: {plan}")
    with nullcontext() if out is None else RunFolder(out, problem) as folder:
        return run_search(problem, checked, folder, test, Progress(quiet))


def run_search(
    problem: Problem,
    settings: SearchSettings,
    folder: RunFolder | None,
    test: Data | None,
    progress: Progress,
) -> Result:
    if problem.budget.latency is not None:
        progress.say("Measuring the latency model")
        if problem.latency and not problem.latency.model.memory.added:
            progress.say("All of it is remembered from an earlier search")
    progress.say(f"Measuring the sensitivity of {len(problem.analysis.groups)} groups")
    env, agent = PruningEnv._of(problem), settings.build_agent(problem)
    total = settings.episode_count(problem)
    episodes: list[Episode] = []
    with Interrupt(announce=not progress.quiet) as interrupt:
        with progress.bar(f"Searching with {settings.agent}", total) as bar:
            while len(episodes) < total and not (episodes and interrupt.requested):
                episode, figures = take_turn(env, problem, agent, len(episodes))
                episodes.append(episode)
                if folder:
                    folder.record(episode, figures)
                bar.set_postfix_str(f"best reward {max(played.reward for played in episodes):.4f}", refresh=False)
                bar.update()
        if folder and isinstance(agent, OffPolicyAgent):
            save_policy(folder.path, settings.agent, agent.weights())
        finalists = choose_finalists(problem, episodes, settings.finalists, hurry=interrupt.requested)
        return finish(problem, finalists, folder, test, progress, interrupt)


def take_turn(env: PruningEnv, problem: Problem, agent: Agent, number: int) -> tuple[Episode, dict[str, float]]:
    """Play what the agent proposes, and let it learn."""
    episode, observations = play(env, agent.propose(), number)
    return episode, agent.learn(observations, episode.action_list, merit(problem, episode))


def finish(
    problem: Problem,
    finalists: Sequence[Sequence[int]],
    folder: RunFolder | None,
    test: Data | None,
    progress: Progress,
    interrupt: Interrupt,
) -> Result:
    """Refit the finalists, and deliver the best. After Ctrl-C, no more are started than the first."""
    final = Final(problem)
    with progress.bar("Refitting the finalists", len(finalists), finalists) as bar:
        for widths in takewhile(lambda plan: plan is finalists[0] or not interrupt.requested, bar):
            final.enter(widths)
    final.tighten(progress.say)
    progress.say("Measuring the result")
    result = deliver(problem, final, test)
    if folder is None:
        return result
    folder.deliver(result, final.table, interrupt.requested)
    return replace(result, out=folder.path)
