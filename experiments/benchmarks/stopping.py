"""Where a search has nothing to find: what the default's episodes cost, and what it loses by stopping early."""

import time
from functools import reduce

from agents.loop.early_stopping import EarlyStopping
from agents.loop.train import train
from agents.policies.registry import build_agent
from agents.selection.candidates import Candidates, choose_candidates
from agents.settings import SearchSettings
from experiments.benchmarks.problems import prepare
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source

HEADER = ["network", "episodes", "their test passes", "accuracy, %", "with all episodes", "`sensitivity`", "seeds"]


def row(source: Source, seeds: int) -> list[str]:
    runs = [_measure(source, seed) for seed in range(seeds)]
    return [source.model, *map(mean_and_std, zip(*runs, strict=True), (0, 1, 2, 2, 2)), str(seeds)]


def _measure(source: Source, seed: int) -> tuple[float, ...]:
    reference, (setup, problem) = reference_for(source), prepare(source, 0.5, seed)
    start, stopping, episodes = time.perf_counter(), EarlyStopping(problem), []
    training = train(problem, build_agent(problem, SearchSettings(seed=seed)), range(setup.defaults.episodes))
    for episode, _ in training:
        episodes.append(episode)
        if stopping.should_stop(episodes):
            break
    passes = (time.perf_counter() - start) / reference.test_pass_seconds
    stopped = choose_candidates(problem, episodes, 1 + stopping.has_gained, prior_first=not stopping.has_gained)
    complete = choose_candidates(problem, episodes + [episode for episode, _ in training], SearchSettings.finalists)
    built = {tuple(levels): Candidates.refit(problem, levels) for levels in {*map(tuple, stopped + complete)}}
    results = (reduce(Candidates.merge, (built[tuple(each)] for each in rows)) for rows in (stopped, complete))
    models = [result.model for result in (*results, built[tuple(problem.prior.levels)])]
    return len(episodes), passes, *map(reference.accuracy, models)
