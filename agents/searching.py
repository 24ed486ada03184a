"""The search: episodes, then the finalists' refit, then the delivery."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn

from agents.loop.interrupt import Interrupt
from agents.loop.rollout import Episode
from agents.loop.train import play_rounds
from agents.parallel.pool import WorkerPool, hired
from agents.parallel.ray_session import require_ray
from agents.policies.actor_critic import OffPolicyAgent
from agents.policies.checkpoint import save_policy
from agents.policies.registry import build_agent, episode_count, read_policy
from agents.run.folder import RunFolder, RunLocation, open_run
from agents.run.resuming import settings_to_resume
from agents.run.sweep import open_sweep, write_curve
from agents.selection.candidates import Final, choose_finalists
from agents.selection.max_drop import AccuracyFloor
from agents.selection.result import Result, deliver
from agents.settings import SearchSettings
from amc_env.base.folders import check_unused
from amc_env.base.progress import Progress
from amc_env.constraints.budget import BudgetLike
from amc_env.data.samples import Data
from amc_env.errors import InputError
from amc_env.evaluation.evaluator import Metric
from amc_env.latency.constraint import describe_timing
from amc_env.latency.profiler import Timer
from amc_env.problem.problem import Problem


def search(
    model: nn.Module,
    data: Data,
    budget: BudgetLike | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    evaluate: Metric | None = None,
    timer: Timer | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Search the widths of `model` within `budget`, by default half the MACs, and return the best network found.

    `data`, `validation` and `test` are (x, y) pairs of tensors, Datasets or DataLoaders. Without `validation`,
    its images are drawn from `data`; `test` is only reported on. `evaluate(model) -> float` replaces the
    accuracy, and `timer(onnx_path) -> ms` the clock. A run folder is written only if `out` is given, and `resume`
    goes on with one. The other keywords are `max_drop`, `sweep`, `agent`, `episodes`, `finalists`, `start_from`,
    `workers`, `ray_address` and those of `PruningEnv`. Ctrl-C returns the best found so far.
    """
    path, checked = check_search(settings | ({} if budget is None else {"budget": budget}), out, resume)
    place = RunLocation(path, {"metric": evaluate and "evaluate="}, resume is not None) if path else None
    with place.threads() if place else nullcontext():
        problem = Problem(model, data, checked, validation, evaluate, timer)
        if test is not None:
            problem.exam.check_test(test)
        if plan := describe_timing(problem.profiler, problem.budget, checked.finalists):
            Progress(quiet).say(f"Latency: {plan}")
        return Search(problem, checked, test, Progress(quiet)).run(place)


def check_search(
    keywords: dict[str, Any], out: str | os.PathLike[str] | None, resume: str | os.PathLike[str] | None
) -> tuple[Path | None, SearchSettings]:
    """The folder and the settings, with every check that needs no network."""
    if resume is not None and out is not None and Path(out).resolve() != Path(resume).resolve():
        raise InputError("a resumed search writes into its own folder: leave --out out")
    if resume is None and out is not None:
        check_unused(out)
    settings = (
        SearchSettings.from_keywords(**keywords) if resume is None else settings_to_resume(Path(resume), keywords)
    )
    read_policy(settings)
    if settings.workers:
        require_ray()
    return next((Path(path) for path in (resume, out) if path is not None), None), settings


class Search:
    """Construction makes the last checks."""

    def __init__(self, problem: Problem, settings: SearchSettings, test: Data | None, progress: Progress) -> None:
        self._problem, self._settings, self._test, self._progress = problem, settings, test, progress
        self._points = [problem.at(budget) for budget in settings.points]
        self._floor = AccuracyFloor(problem, settings.max_drop) if settings.max_drop else None
        self._interrupt = Interrupt(announce=not progress.quiet)
        if self._floor:
            self._floor.warn()

    def run(self, place: RunLocation | None) -> Result:
        if self._points:
            return self._sweep(place)
        with open_run(place, self._problem, episode_count(self._settings, self._problem)) as folder:
            if folder and folder.is_finished:
                return self._already(folder)
            with hired(self._settings, self._problem) as workers:
                problem = self._floor.find_budget(self._progress.say) if self._floor else self._problem
                return self._search(problem, folder, workers)

    def _sweep(self, place: RunLocation | None) -> Result:
        results, total = list[Result](), episode_count(self._settings, self._problem)
        with open_sweep(place, self._problem, self._points, total), hired(self._settings, self._problem) as workers:
            for problem in takewhile(lambda _: not self._interrupt.requested, self._points):
                self._progress.say(f"Budget {', '.join(problem.budget.texts())}")
                with open_run(place and place.point(problem.budget), problem, total) as folder:
                    is_done = folder and folder.is_finished
                    results.append(
                        self._already(folder) if folder and is_done else self._search(problem, folder, workers)
                    )
                if place:
                    write_curve(place.path, results)
        return replace(results[-1], sweep=results)

    def _already(self, folder: RunFolder) -> Result:
        self._progress.say(f"{folder.path} is finished; more --episodes would extend it")
        return folder.result()

    def _search(self, problem: Problem, folder: RunFolder | None, workers: WorkerPool | None) -> Result:
        settings, progress, interrupt = self._settings, self._progress, self._interrupt
        if problem.budget.latency is not None:
            progress.say("Measuring the latency model")
            if problem.latency and not problem.latency.model.cache.added:
                progress.say("All of it is remembered from an earlier search")
        if not self._floor:
            progress.say(f"Measuring the sensitivity of {len(problem.analysis.groups)} groups")
        _ = problem.sensitivity
        agent, total = build_agent(settings, problem), episode_count(settings, problem)
        episodes, logged = list[Episode](), folder.logged if folder else []
        with interrupt:
            with progress.bar(f"Searching with {settings.agent}", total) as bar:
                for episode, figures in play_rounds(problem, agent, total, workers, logged):
                    episodes.append(episode)
                    if folder:
                        folder.record(episode, figures)
                    bar.set_postfix_str(f"best reward {max(played.reward for played in episodes):.4f}", refresh=False)
                    bar.update()
                    if interrupt.requested and len(episodes) >= len(logged):
                        break
            if folder and isinstance(agent, OffPolicyAgent):
                save_policy(folder.path, settings.agent, agent.weights())
            finalists = choose_finalists(problem, episodes, settings.finalists, hurry=interrupt.requested)
            return finish(problem, finalists, folder, self._test, progress, interrupt, self._floor)


def finish(
    problem: Problem,
    finalists: Sequence[Sequence[int]],
    folder: RunFolder | None,
    test: Data | None,
    progress: Progress,
    interrupt: Interrupt,
    floor: AccuracyFloor | None = None,
) -> Result:
    """Refit the finalists, and deliver the best. After Ctrl-C, no more are started than the first."""
    final = Final(problem)
    if folder and folder.defending:  # an extended run delivers nothing worse than it had
        progress.say("Refitting the earlier winner")
        earlier = final.enter(**folder.defending).widths
        finalists = [widths for widths in finalists if list(widths) != earlier]
    with progress.bar("Refitting the finalists", len(finalists), finalists) as bar:
        for widths in takewhile(lambda plan: plan is finalists[0] or not interrupt.requested, bar):
            final.enter(widths)
    final.tighten(progress.say)
    checked = floor.enforce(final, progress.say) if floor else None
    progress.say("Measuring the result")
    result = replace(deliver(problem, final, test), floor=checked)
    if folder is None:
        return result
    folder.deliver(result, final.table, interrupt.requested)
    return replace(result, out=folder.path)
