"""The search from top to bottom: check the inputs, prepare, train the agent, select and distil, write the result."""

import os
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agents.loop.early_stopping import EarlyStopping
from agents.loop.episode import Episode
from agents.loop.interrupt import Interrupt
from agents.loop.running import run_episodes
from agents.parallel.pool import worker_pool
from agents.parallel.ray_session import require_ray
from agents.policies.actor_critic import ActorCriticAgent
from agents.policies.checkpoint import save_policy
from agents.policies.registry import read_policy
from agents.run.folder import RunFolder, open_run
from agents.run.location import RunLocation
from agents.run.metric_tables import describe_programs
from agents.run.resuming import settings_to_resume
from agents.run.sweep import open_sweep, write_curve
from agents.selection.candidates import Candidates, choose_candidates, meet_latency_budget
from agents.selection.distilling import Distiller
from agents.selection.max_drop import AccuracyFloor
from agents.selection.result import Result, build_result
from agents.settings import SearchSettings
from amc_env.base.folders import check_unused
from amc_env.base.pool import Pool
from amc_env.base.progress import Progress
from amc_env.base.versions import NEWEST_ANALYSIS
from amc_env.constraints.budget import BudgetLike
from amc_env.data.reading import Data
from amc_env.errors import InputError
from amc_env.evaluation.evaluator import Evaluator
from amc_env.evaluation.metrics import Metric
from amc_env.latency.constraint import describe_timing
from amc_env.latency.profiler import Timer
from amc_env.problem.build_wall import Constraints
from amc_env.problem.problem import Problem, build_evaluator, build_problem
from amc_env.problem.setup import Setup, check_inputs


@torch.inference_mode(False)  # tensors made in inference mode could not be distilled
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

    `data`, `validation` and `test` are tensors, (x, y) pairs, dicts, or Datasets or DataLoaders of those. Without
    `validation`, the validation samples are drawn from `data`. `test` is used only to report on the result.
    `evaluate(model) -> float` replaces the accuracy, and `timer(onnx_path) -> ms` replaces this machine's timing. A run
    folder is written only if `out` is given, and `resume` continues one. The other keywords are `max_drop`, `sweep`,
    `agent`, `episodes`, `finalists`, `distill_samples`, `start_from`, `workers`, `ray_address` and those of
    `PruningEnv`. `agent(env)` may build any Stable-Baselines3 algorithm, and `reward(info) -> float` may replace the
    reward. Ctrl-C returns the best so far.
    """
    path, checked = check_search(settings | ({} if budget is None else {"budget": budget}), out, resume)
    location = RunLocation(path, {"metric": evaluate and "evaluate="}, resume is not None) if path else None
    with location.threads() if location else nullcontext():
        version = location.analysis_version() if location else NEWEST_ANALYSIS
        setup = check_inputs(model, data, checked, validation, evaluate, timer, version)
        setup = location.as_begun(setup) if location else setup
        test = setup.checked_test(test)
        for label, line in setup.notices():
            Progress(quiet).say(f"{label}: {line}")
        if timing := describe_timing(setup.profiler, setup.constraints.budget, checked.finalists):
            Progress(quiet).say(f"Latency: {timing}")
        return Search(setup, checked, test, Progress(quiet)).run(location)


def check_search(
    keywords: dict[str, Any], out: str | os.PathLike[str] | None, resume: str | os.PathLike[str] | None
) -> tuple[Path | None, SearchSettings]:
    """Make every check that needs no network, and return the run's folder and settings."""
    if resume is not None and out is not None and Path(out).resolve() != Path(resume).resolve():
        raise InputError("a resumed search writes into its own folder: remove --out")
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
    """A search, or a sweep of searches. The constructor checks the sweep's budgets and `max_drop`; `run` searches."""

    def __init__(self, setup: Setup, settings: SearchSettings, test: Data | None, progress: Progress) -> None:
        self._setup, self._settings, self._test, self._progress = setup, settings, test, progress
        self._episodes = settings.episode_count(setup.defaults.episodes)
        self._sweep = [Constraints.of(setup.analysis, settings, budget) for budget in settings.sweep_budgets]
        self._floor = AccuracyFloor(setup, settings.max_drop) if settings.max_drop else None
        self._interrupt = Interrupt(announce=not progress.quiet)
        self._evaluator: Evaluator | None = None
        if self._floor:
            self._floor.warn()

    def run(self, location: RunLocation | None) -> Result:
        if self._sweep:
            return self._run_sweep(location)
        with open_run(location, self._setup, self._episodes) as folder:
            if folder and folder.is_finished:
                return self._stored_result(folder)
            with worker_pool(self._settings, self._setup) as pool:
                if self._floor:
                    return self._search_with_floor(self._floor, folder, pool)
                return self._search(self._setup.constraints, folder, pool)

    def _run_sweep(self, location: RunLocation | None) -> Result:
        results, setup, budgets = list[Result](), self._setup, self._settings.sweep_budgets
        with open_sweep(location, setup, budgets, self._episodes), worker_pool(self._settings, setup) as pool:
            for constraints in takewhile(lambda _: not self._interrupt.requested, self._sweep):
                self._progress.say(f"Budget {', '.join(constraints.budget.texts())}")
                with open_run(location and location.for_budget(constraints.budget), setup, self._episodes) as folder:
                    if folder and folder.is_finished:
                        results.append(self._stored_result(folder))
                    else:
                        results.append(self._search(constraints, folder, pool))
                if location:
                    write_curve(location.path, results)
        return replace(results[-1], sweep=results)

    def _search(self, constraints: Constraints, folder: RunFolder | None, pool: Pool) -> Result:
        setup, say = self._setup, self._progress.say
        if constraints.budget.latency is not None:
            say("Measuring the latency model")
        constraints = constraints.with_latency(setup.analysis, setup.profiler)
        if constraints.latency and not constraints.latency.model.cache.added:
            say("Its timings were cached by an earlier search")
        measured = "Ranking the channels" if self._settings.prior == "none" else "Measuring the sensitivity"
        say(f"{measured} of {len(setup.analysis.decisions)} groups")
        self._evaluator = self._evaluator or build_evaluator(setup, pool)  # a sweep's budgets share it
        problem = build_problem(setup, constraints, self._evaluator)
        with self._interrupt:
            candidates = self._select(problem, *self._train(problem, folder), folder)
            return finish(setup, problem, candidates, folder, self._test, self._progress, self._interrupt)

    def _search_with_floor(self, floor: AccuracyFloor, folder: RunFolder | None, pool: Pool) -> Result:
        setup, progress = self._setup, self._progress
        progress.say("Looking for the smallest budget that keeps the accuracy")
        evaluator = build_evaluator(setup, pool)
        share = floor.find_budget(evaluator, progress.say)
        problem = floor.problem_at(share, evaluator)
        with self._interrupt:
            candidates = self._select(problem, *self._train(problem, folder), folder)
            distil = distiller_for(setup, folder, progress, self._interrupt)
            candidates, check = floor.enforce(problem, share, candidates, distil, progress.say)
            return finish(setup, problem, candidates, folder, self._test, progress, self._interrupt, check)

    def _train(self, problem: Problem, folder: RunFolder | None) -> tuple[list[Episode], bool]:
        """The episodes, and whether they stopped early without any gain on the prior."""
        settings, episodes, logged = self._settings, list[Episode](), folder.logged if folder else []
        stopping, has_stalled = EarlyStopping(problem), False
        may_stall = settings.episodes is None and problem.prior.is_measured
        with self._progress.bar(f"Searching with {settings.agent_name}", self._episodes) as bar:

            def report(episode: Episode, metrics: dict[str, float]) -> bool:
                nonlocal has_stalled
                episodes.append(episode)
                if folder:
                    folder.record(episode, metrics)
                bar.set_postfix_str(f"best objective {max(each.objective for each in episodes):.4f}", refresh=False)
                bar.update()
                has_stalled = may_stall and stopping.should_stop(episodes)
                return not (has_stalled or self._interrupt.requested) or len(episodes) < len(logged)

            agent = run_episodes(problem, settings, self._episodes, logged, report)
        if has_stalled and len(episodes) < self._episodes:
            self._progress.say(f"Stopped after {len(episodes)} episodes, because the best plan no longer improved")
        if folder and isinstance(agent, ActorCriticAgent):
            save_policy(folder.path, settings.agent_name, settings.prior, agent.weights())
        return episodes, has_stalled and not stopping.has_gained

    def _select(
        self, problem: Problem, episodes: list[Episode], is_prior_best: bool, folder: RunFolder | None
    ) -> Candidates:
        """Refit the best episodes, and distil the winner. After Ctrl-C, only the first refit is started."""
        count, say = self._settings.finalists, self._progress.say
        count = 1 if is_prior_best and count == SearchSettings.finalists else count
        chosen = choose_candidates(problem, episodes, count, self._interrupt.requested, is_prior_best)
        if not (self._sweep or self._floor):  # those go on to other budgets
            problem.evaluator.pruner.free_proxy_refit_()
        candidates = incumbent = None
        if folder and folder.incumbent:  # so that an extended run never returns a worse network
            say("Rebuilding the earlier result")
            candidates = incumbent = Candidates.refit(problem, folder.incumbent["widths"], folder.incumbent["origin"])
            chosen = [levels for levels in chosen if levels != incumbent.best.levels]
        with self._progress.bar("Building the candidates", len(chosen)) as bar:
            for refitted in Candidates.refit_each(problem, chosen[:1] if self._interrupt.requested else chosen):
                candidates = candidates.merge(refitted) if candidates else refitted
                bar.update()
                if self._interrupt.requested:
                    break
        assert candidates is not None
        distil = distiller_for(self._setup, folder, self._progress, self._interrupt)
        return distil(meet_latency_budget(problem, candidates, say), incumbent)

    def _stored_result(self, folder: RunFolder) -> Result:
        self._progress.say(f"{folder.path} is finished; more --episodes would extend it")
        return folder.stored_result()


def distiller_for(setup: Setup, folder: RunFolder | None, progress: Progress, interrupt: Interrupt) -> Distiller:
    return Distiller(setup, progress, folder.checkpoint if folder else lambda plan: None, lambda: interrupt.requested)


def finish(
    setup: Setup,
    problem: Problem,
    candidates: Candidates,
    folder: RunFolder | None,
    test: Data | None,
    progress: Progress,
    interrupt: Interrupt,
    floor: dict[str, Any] | None = None,
) -> Result:
    """Measure the best candidate, and save it if there is a run folder."""
    progress.say("Measuring the result")
    result = replace(build_result(setup, candidates, problem.plan(candidates.best.levels), test), floor=floor)
    if folder is None:
        return result
    programs = folder.save_result(result, candidates.ranked, interrupt.requested)
    if notice := describe_programs(programs):
        progress.say(notice)
    return replace(result, out=folder.path)
