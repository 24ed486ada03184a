"""From the episodes to one plan. The best of many scores is partly luck, so fresh images decide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from torch import nn

from agents.loop.rollout import Episode, distinct
from amc_env.errors import InputError
from amc_env.evaluation.metrics import Score, reward_of
from amc_env.latency.constraint import LATER_MARGINS
from amc_env.latency.timing import Timing
from amc_env.prior.allocation import sensitivity_widths
from amc_env.problem.problem import Problem

SEMI_FINALISTS = 6
# A semi-finalist is scored on this many times an episode's images.
SEMI_FINAL_FACTOR = 3


def objective(problem: Problem, episode: Episode) -> float:
    return problem.objective(Score(episode.accuracy, episode.divergence), episode.macs, len(problem.episode_exam))


def choose_finalists(problem: Problem, episodes: list[Episode], count: int, hurry: bool = False) -> list[list[int]]:
    """The best of the episodes, then the first, which is the prior, then the next best."""
    ranked = distinct(sorted(episodes, key=lambda episode: (-objective(problem, episode), episode.divergence)))
    # The user's metric has no other images to be asked about.
    if len(ranked) > count and not hurry and problem.evaluate is None:
        ranked[:SEMI_FINALISTS] = sorted(ranked[:SEMI_FINALISTS], key=lambda episode: -_second_merit(problem, episode))
    plans = [episode.widths for episode in distinct([ranked[0], episodes[0], *ranked])]
    # Episodes are scored on the trace, so the user's own `forward` has yet to be tried at these widths.
    finalists = list(islice((widths for widths in plans if not problem.analysis.failing(widths)), count))
    if not finalists:
        name, reason = next(iter(problem.analysis.failing(plans[0]).items()))
        raise InputError(f"forward goes wrong at the width found for {name} ({reason}): exclude it, or bound it")
    return finalists


def _second_merit(problem: Problem, episode: Episode) -> float:
    exam = problem.final_exam[: SEMI_FINAL_FACTOR * len(problem.episode_exam)]
    return problem.objective(problem.score(problem.pruner.quick(episode.widths), exam), episode.macs, len(exam))


@dataclass(frozen=True)
class Finalist:
    """A refitted plan. `origin` has the widths that an episode played: its own, unless it was tightened or eased."""

    widths: list[int]
    origin: list[int]
    objective: float
    reward: float
    score: Score
    timing: Timing | None
    is_within_budget: bool

    @property
    def standing(self) -> tuple[bool, float, float]:
        return self.is_within_budget, self.objective, -self.score.divergence


class Final:
    """Refits plans, and scores them on images that no episode saw. `table` runs from best to worst."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.table: list[Finalist] = []
        self.winner: nn.Module

    def enter(self, widths: Sequence[int], origin: Sequence[int] | None = None) -> Finalist:
        problem, latency = self._problem, self._problem.latency
        recovered, macs = problem.pruner.refit(widths), int(problem.analysis.costs["macs"](widths))
        score, model = problem.score(recovered, problem.final_exam), recovered.as_module(problem.model)
        timing = problem.profiler.time_checked(model) if latency else None
        if timing and list(widths) == problem.analysis.widths:  # the original itself, whatever the noise says
            timing = replace(timing, share=1.0)
        finalist = Finalist(
            list(widths),
            list(origin or widths),
            problem.objective(score, macs, len(problem.final_exam)),
            reward_of(problem.settings.reward, score, macs),
            score,
            timing,
            latency is None or timing is None or latency.is_met(timing),
        )
        self.table = sorted([*self.table, finalist], key=lambda entry: entry.standing, reverse=True)
        if self.table[0] is finalist:
            self.winner = model
        return finalist

    def disqualify(self) -> None:
        """The next to enter wins."""
        self.table = [replace(entry, is_within_budget=False) for entry in self.table]

    def tighten(self, say: Callable[[str], None]) -> None:
        """While no finalist measures within the latency budget, cut the best further; at last, try the fastest."""
        problem, latency, last = self._problem, self._problem.latency, self.table[0]
        if latency is None:
            return
        for margin in (*LATER_MARGINS, None):
            if last.is_within_budget or last.timing is None:
                return
            say(f"It measures {last.timing.share:.2f} of the original ({last.timing.ms:.3g} ms): tightening")
            widths = latency.fastest
            if margin is not None:
                wall = latency.tightened(last.widths, last.timing, margin)
                widths = sensitivity_widths(wall, problem.sensitivity, last.widths)
            last = self.enter(problem.analysis.workable(widths), last.origin)
        if not last.is_within_budget:
            timings = [entry.timing for entry in self.table if entry.timing]
            raise latency.out_of_reach(min(timings, key=lambda timing: timing.share))
