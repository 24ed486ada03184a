"""The searchers on one prepared `Problem`, with equal forward passes, judged on the test split."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from unittest import mock

from torch import nn

from agents.loop.episode import Episode
from agents.loop.train import train
from agents.policies.agent import Agent
from agents.policies.registry import build_agent
from agents.selection.candidates import Candidates, choose_candidates, meet_latency_budget
from agents.settings import AGENTS, SearchSettings
from amc_env.evaluation.evaluator import Evaluator
from amc_env.evaluation.metrics import Score
from amc_env.evaluation.scorer import Scorer
from amc_env.problem.problem import Problem
from amc_env.problem.setup import Setup, check_inputs
from amc_env.recovery.recovered import Recovered
from experiments.benchmarks.problems import Case, prepare
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import load

EPISODES = 100
# Each row's agent and episodes. The headroom is what a long exchange search finds, and is measured on the first seed.
SEARCHERS = {
    "`sensitivity`": ("sensitivity", 1),
    **{f"`{name}`": (name, EPISODES) for name in ("random", "evolution", "ddpg", "sac")},
    "headroom": ("evolution", 4 * EPISODES),
}
HEADER = ["problem and searcher", "divergence", "against `sensitivity`, %", "accuracy, %, or perplexity", "seeds"]


def rows(case: Case, data: Path | None, seeds: int) -> Iterator[list[str]]:
    judge, results = _judge(case, data), defaultdict(list)
    for seed in range(seeds):
        setup, problem = prepare(case.source(data), case.budget, seed)
        built: dict[tuple[int, ...], Candidates] = {}
        searches = {name: _Search(setup, problem, SearchSettings(agent=name, seed=seed)) for name in AGENTS}
        for label, (agent, count) in SEARCHERS.items():
            if seed == 0 or label != "headroom":
                results[label].append(judge(_result(problem, searches[agent].up_to(count), built)))
                print(f"{case.label}, seed {seed}, {label}: {results[label][-1]}", file=sys.stderr, flush=True)
    for label, runs in results.items():
        divergences, metrics = zip(*runs, strict=True)
        changes = [100 * (run[0] / prior[0] - 1) for run, prior in zip(runs, results["`sensitivity`"], strict=False)]
        figures = mean_and_std(divergences, 3), mean_and_std(changes, 0), mean_and_std(metrics, 1)
        yield [f"{case.label}, {label}", *figures, str(len(runs))]


class _Search:
    """One agent's search, which can be extended: the headroom goes on from the episodes of `evolution`."""

    def __init__(self, setup: Setup, problem: Problem, settings: SearchSettings) -> None:
        # A new evaluator has no cached scores, so no searcher gets another's work for nothing.
        self._problem = replace(problem, evaluator=Evaluator(setup.model, problem.evaluator.pruner, setup.splits))
        self._settings, self._proxy_samples = settings, setup.defaults.proxy_samples
        self._episodes, self._samples_run = list[Episode](), 0
        self._agent: Agent | None = None

    def up_to(self, count: int) -> list[Episode]:
        """Up to `count` episodes. It ends once it has run the samples of so many, evolution's races included."""
        problem, score = self._problem, Scorer.__call__
        allowed = count * (self._proxy_samples + len(problem.splits.episode))

        def counted(scorer: Scorer, recovered: Recovered) -> Score:
            self._samples_run += self._proxy_samples + len(scorer.samples)
            return score(scorer, recovered)

        with mock.patch.object(Scorer, "__call__", counted):
            self._agent = self._agent or build_agent(problem, self._settings)
            for episode, _ in train(problem, self._agent, range(len(self._episodes), count)):
                self._episodes.append(episode)
                if self._samples_run >= allowed:
                    break
        return list(self._episodes)


def _result(problem: Problem, episodes: list[Episode], built: dict[tuple[int, ...], Candidates]) -> nn.Module:
    """What a search with these episodes returns. `built` keeps the candidates, since every searcher has the prior."""

    def candidate(levels: Sequence[int]) -> Candidates:
        found = built.get(tuple(levels)) or Candidates.refit(problem, levels)
        return built.setdefault(tuple(levels), found) if levels == problem.prior.levels else found

    chosen = choose_candidates(problem, episodes, SearchSettings.finalists)
    return meet_latency_budget(problem, reduce(Candidates.merge, map(candidate, chosen)), lambda line: None).model


def _judge(case: Case, data: Path | None) -> Callable[[nn.Module], tuple[float, float]]:
    """A function that gives a finished network's divergence and metric on the test split."""
    loaded, other = load(case.source(data)), load(case.source(data, split=1))
    test = other.train if other.source != loaded.source else loaded.test
    settings = SearchSettings(budget=1.0, calibration_images=8, validation_images=case.test_samples)
    setup = check_inputs(loaded.model, loaded.train, settings, test)
    samples = setup.splits.validation

    def judge(model: nn.Module) -> tuple[float, float]:
        network = samples.prepare(model, setup.device)
        score = samples.score(network, lambda: model)
        if score.accuracy is None:
            return score.divergence, samples.perplexities(network, None)["validation_perplexity"]
        return score.divergence, 100 * score.accuracy

    return judge
