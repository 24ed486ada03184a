"""Candidate selection: the best episodes get the full refit, and are compared on samples that no episode saw.

The highest of many episode scores is partly luck, so the episodes' own samples cannot pick the winner.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

from torch import nn

from agents.loop.episode import Episode, best_first, distinct
from amc_env.errors import InputError
from amc_env.evaluation.evaluator import Evaluation
from amc_env.evaluation.metrics import Score
from amc_env.latency.constraint import LATER_MARGINS
from amc_env.latency.timing import Timing
from amc_env.prior.allocation import greedy_levels
from amc_env.problem.problem import Problem
from amc_env.recovery.recovered import Recovered

# This many of the best episodes are scored a second time, on other samples.
SHORTLIST = 6


@dataclass(frozen=True)
class Candidate:
    """A fully refitted plan. `timing` is measured only under a latency budget.

    `origin` has the levels of the episode that it came from. They differ from `levels` if the plan was cut further to
    meet a latency budget, or replaced by the prior at a larger budget after it failed the `--max-drop` check.
    """

    levels: list[int]
    origin: list[int]
    objective: float
    reward: float
    score: Score
    timing: Timing | None
    is_within_budget: bool

    @property
    def sort_key(self) -> tuple[bool, float, float]:
        return self.is_within_budget, self.objective, -self.score.divergence


@dataclass(frozen=True)
class Candidates:
    """The candidates from best to worst, and the network of the best. The other networks are freed.

    `model` is `recovered` as the user's module. `distillation` is the record of its distillation, if one was tried.
    """

    ranked: tuple[Candidate, ...]
    model: nn.Module
    recovered: Recovered
    distillation: dict[str, Any] | None = None

    @classmethod
    def refit(cls, problem: Problem, levels: Sequence[int], origin: Sequence[int] | None = None) -> Self:
        """A single candidate: the plan for `levels`, refitted and scored."""
        (evaluation,) = problem.evaluator.refit([problem.plan(levels)], "selection")
        return cls._of(problem, levels, origin or levels, evaluation)

    @classmethod
    def refit_each(cls, problem: Problem, rows: Sequence[Sequence[int]]) -> Iterator[Self]:
        """`refit` for each of `rows`. Workers refit them at the same time."""
        evaluations = problem.evaluator.refit(list(map(problem.plan, rows)), "selection")
        if problem.evaluator.pool.is_remote and problem.constraints.latency:  # no worker may be busy during a timing
            evaluations = iter(list(evaluations))
        return (cls._of(problem, levels, levels, each) for levels, each in zip(rows, evaluations, strict=True))

    @classmethod
    def _of(cls, problem: Problem, levels: Sequence[int], origin: Sequence[int], evaluation: Evaluation) -> Self:
        score, recovered, latency = evaluation.score, evaluation.recovered, problem.constraints.latency
        model = recovered.as_module(problem.evaluator.original)
        timing = latency.profiler.time_checked(model) if latency else None
        if timing and list(levels) == problem.analysis.sizes:  # nothing is pruned, so any difference is noise
            timing = replace(timing, share=1.0)
        outcome = problem.outcomes(levels, score, len(problem.splits.selection))
        candidate = Candidate(
            list(levels),
            list(origin),
            outcome["objective"],
            outcome["reward"],
            score,
            timing,
            latency is None or timing is None or latency.is_met(timing),
        )
        return cls((candidate,), model, recovered)

    @property
    def best(self) -> Candidate:
        return self.ranked[0]

    def merge(self, other: "Candidates") -> "Candidates":
        """Both rankings as one. A tie goes to `self`."""
        ranked = sorted(self.ranked + other.ranked, key=lambda candidate: candidate.sort_key, reverse=True)
        return replace(self if ranked[0] is self.best else other, ranked=tuple(ranked))

    def rejected(self) -> Self:
        """With all marked as outside the budget, so that any candidate merged in later ranks first."""
        return replace(self, ranked=tuple(replace(candidate, is_within_budget=False) for candidate in self.ranked))


def choose_candidates(
    problem: Problem, episodes: list[Episode], count: int, hurry: bool = False, prior_first: bool = False
) -> list[list[int]]:
    """The levels of `count` episodes: the best, then the prior if there is one, then the next best."""
    ranked, prior = best_first(episodes), episodes[:1] if problem.prior.is_measured else []
    # The user's metric brings its own data, so scoring a second time would tell nothing new.
    if len(ranked) > count and not hurry and not prior_first and not problem.outcomes.reward.is_user_metric:
        ranked[:SHORTLIST] = _rank_on_new_samples(problem, ranked[:SHORTLIST])
    rows = [episode.widths for episode in distinct([episodes[0] if prior_first else ranked[0], *prior, *ranked])]
    # Episodes run the traced graph, so the user's own `forward` has not yet been tried at these widths.
    chosen = list(islice((levels for levels in rows if not problem.analysis.failing_groups(levels)), count))
    if not chosen:
        name, reason = next(iter(problem.analysis.failing_groups(rows[0]).items()))
        raise InputError(
            f"the network's forward fails at the width that the search chose for {name} ({reason}): leave that group "
            "unpruned with --exclude, or raise its minimum width with --bounds"
        )
    return chosen


def meet_latency_budget(problem: Problem, candidates: Candidates, say: Callable[[str], None]) -> Candidates:
    """Add smaller candidates until one measures within the latency budget.

    The best candidate is pruned further, once for each of `LATER_MARGINS`. If it is still too slow, the fastest known
    plan is tried. If that is too slow as well, the budget is refused as unreachable.
    """
    latency, last = problem.constraints.latency, candidates.best
    if latency is None:
        return candidates
    for margin in (*LATER_MARGINS, None):
        if last.is_within_budget or last.timing is None:
            return candidates
        say(f"The plan takes {last.timing.share:.2f} of the original's time ({last.timing.ms:.3g} ms): cutting more")
        levels = latency.fastest
        if margin is not None:
            wall = problem.constraints.wall.with_limits_of(latency.tightened(last.levels, last.timing, margin))
            levels = greedy_levels(wall, problem.prior.sensitivities, last.levels)
        smaller = Candidates.refit(problem, problem.analysis.widen_failing(levels), last.origin)
        candidates, last = candidates.merge(smaller), smaller.best
    if not last.is_within_budget:
        timings = [candidate.timing for candidate in candidates.ranked if candidate.timing]
        raise latency.out_of_reach(min(timings, key=lambda timing: timing.share))
    return candidates


def _rank_on_new_samples(problem: Problem, episodes: list[Episode]) -> list[Episode]:
    outcomes = problem.evaluate([episode.widths for episode in episodes], "shortlist")
    objectives = {episode.episode: outcome["objective"] for episode, outcome in zip(episodes, outcomes, strict=True)}
    return sorted(episodes, key=lambda episode: -objectives[episode.episode])
