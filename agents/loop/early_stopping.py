"""Ends a search once its episodes stop gaining on samples that they were not scored on."""

from collections.abc import Sequence

from agents.loop.episode import Episode
from amc_env.problem.problem import Problem

# The best episode is checked after every CHECK_EVERY episodes. PATIENCE checks in a row without a gain end the search.
CHECK_EVERY = 8
PATIENCE = 2
# A gain must raise the objective, and lower the divergence by at least this share.
MIN_GAIN = 0.02


class EarlyStopping:
    """The first episode is the prior. `has_gained` says whether any later one has beaten it in a check."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._confirmed, self._failures = problem, 0, 0

    @property
    def has_gained(self) -> bool:
        return self._confirmed > 0

    def should_stop(self, episodes: Sequence[Episode]) -> bool:
        """Call it after each episode, with all episodes so far."""
        if len(episodes) % CHECK_EVERY == 0:
            best = max(episodes, key=lambda episode: episode.sort_key)
            if self._is_better(best, episodes[self._confirmed]):
                self._confirmed, self._failures = best.episode, 0
            else:
                self._failures += 1
        return self._failures >= PATIENCE

    def _is_better(self, challenger: Episode, incumbent: Episode) -> bool:
        problem = self._problem
        if challenger.widths == incumbent.widths:
            return False
        reward = problem.outcomes.reward
        if reward.is_user_metric:  # the metric brings its own data, so there are no other samples to try
            return challenger.objective > incumbent.objective
        new, old = problem.evaluate([challenger.widths, incumbent.widths], "shortlist")
        is_closer = callable(reward.kind) or new["divergence"] <= (1 - MIN_GAIN) * old["divergence"]
        return bool(new["objective"] > old["objective"] and is_closer)
