"""From the episodes to one plan. The best of many scores is partly luck, so fresh images decide."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from agents.episodes import Episode, distinct
from amc_env.errors import InputError
from amc_env.problem import Problem
from amc_env.recovery.recovered import Recovered
from amc_env.scoring import Score, reward_of

SEMI_FINALISTS = 6
# A semi-finalist is scored on this many times an episode's images.
SEMI_FINAL_FACTOR = 3


def merit(problem: Problem, episode: Episode) -> float:
    return problem.merit(Score(episode.accuracy, episode.divergence), episode.macs, len(problem.episode_exam))


def choose_finalists(problem: Problem, episodes: list[Episode], count: int, hurry: bool = False) -> list[list[int]]:
    """The best of the episodes, then the first, which is the prior, then the next best."""
    ranked = distinct(sorted(episodes, key=lambda episode: (-merit(problem, episode), episode.divergence)))
    # The user's metric has no other images to be asked about.
    if len(ranked) > count and not hurry and problem.evaluate is None:
        ranked[:SEMI_FINALISTS] = sorted(ranked[:SEMI_FINALISTS], key=lambda episode: -_second_merit(problem, episode))
    plans = [episode.widths for episode in distinct([ranked[0], episodes[0], *ranked])]
    # Episodes are scored on the trace, so the user's own `forward` has yet to be tried at these widths.
    finalists = list(islice((widths for widths in plans if not problem.analysis.culprits(widths)), count))
    if not finalists:
        name, reason = next(iter(problem.analysis.culprits(plans[0]).items()))
        raise InputError(f"forward goes wrong at the width found for {name} ({reason}): exclude it, or bound it")
    return finalists


def _second_merit(problem: Problem, episode: Episode) -> float:
    exam = problem.final_exam[: SEMI_FINAL_FACTOR * len(problem.episode_exam)]
    return problem.merit(problem.score(problem.pruner.quick(episode.widths), exam), episode.macs, len(exam))


def judge(problem: Problem, finalists: Iterable[Sequence[int]]) -> tuple[Recovered, list[dict[str, Any]]]:
    """Refit each plan and score it on images that no episode saw. Returns the winner, and all from best to worst."""
    table: list[dict[str, Any]] = []
    for widths in finalists:
        recovered, macs = problem.pruner.refit(widths), int(problem.analysis.costs["macs"](widths))
        score = problem.score(recovered, problem.final_exam)
        row = {
            "widths": list(widths),
            "merit": problem.merit(score, macs, len(problem.final_exam)),
            "reward": reward_of(problem.settings.reward, score, macs),
            "accuracy": score.accuracy,
            "divergence": score.divergence,
        }
        table = sorted([*table, row], key=lambda row: (-row["merit"], row["divergence"]))
        if table[0] is row:
            winner = recovered
    return winner, table
