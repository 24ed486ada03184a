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
    """Prune further the candidates that are too slow, as long as they score above all that are fast enough.

    The best goes first, and there are as many cuts as `LATER_MARGINS`. If none is then within the budget, the fastest
    known plan is tried. If that is too slow as well, the budget is refused as unreachable.
    """
    if (latency := problem.constraints.latency) is None:
        return candidates
    too_slow, misses = [candidate for candidate in candidates.ranked if not candidate.is_within_budget], 0
    for is_last in [False] * len(LATER_MARGINS) + [True]:
        slow, best = max(too_slow, key=lambda candidate: candidate.objective, default=None), candidates.best
        if not slow or not slow.timing or (best.is_within_budget and (is_last or best.objective >= slow.objective)):
            return candidates
        say(f"The plan takes {slow.timing.share:.2f} of the original's time ({slow.timing.ms:.3g} ms): cutting more")
        levels = latency.fastest
        if not is_last:
            tighter = latency.tightened(slow.levels, slow.timing, LATER_MARGINS[misses])
            wall = problem.constraints.wall.with_limits_of(tighter)
            levels = greedy_levels(wall, problem.prior.sensitivities, slow.levels)
        smaller = Candidates.refit(problem, problem.analysis.widen_failing(levels), slow.origin)
        too_slow.remove(slow)
        if not smaller.best.is_within_budget:
            too_slow, misses = [*too_slow, smaller.best], misses + 1
        candidates = candidates.merge(smaller)
    if not candidates.best.is_within_budget:
        timings = [candidate.timing for candidate in candidates.ranked if candidate.timing]
        raise latency.out_of_reach(min(timings, key=lambda timing: timing.share))
    return candidates


def _rank_on_new_samples(problem: Problem, episodes: list[Episode]) -> list[Episode]:
    outcomes = problem.evaluate([episode.widths for episode in episodes], "shortlist")
    objectives = {episode.episode: outcome["objective"] for episode, outcome in zip(episodes, outcomes, strict=True)}
    return sorted(episodes, key=lambda episode: -objectives[episode.episode])
