"""`EpisodeEvaluator`: measures an episode's error after each step, and its score at the end."""

from collections.abc import Callable, Sequence

from cachetools import LRUCache

from amc_env.evaluation.metrics import Score
from amc_env.evaluation.scorer import Scorer
from amc_env.recovery.stepwise import Stages, StepwiseRefit
from amc_env.surgery.plan import Plan

# A cache's keys hold at most this many levels in all.
CACHED_LEVELS = 2**22


class EpisodeEvaluator:
    """Both measurements are cached by the levels. An episode that repeats an earlier one runs no network.

    One refit is under way at a time. It goes on where the next levels extend its own, and otherwise starts again.
    """

    def __init__(
        self,
        plan: Callable[[Sequence[int]], Plan],
        sizes: Sequence[int],
        stages: Stages,
        start_refit: Callable[[], StepwiseRefit],
        scorer: Scorer,
    ) -> None:
        self.stages, self._plan, self._sizes = stages, plan, tuple(sizes)
        self._start_refit, self._scorer = start_refit, scorer
        self._errors = LRUCache[tuple[int, ...], float](CACHED_LEVELS // len(sizes))
        self._scores = LRUCache[tuple[int, ...], Score](CACHED_LEVELS // len(sizes))
        self._running: tuple[tuple[int, ...], StepwiseRefit] | None = None

    def error(self, chosen: Sequence[int]) -> float:
        """The relative error of the deepest features that the first decisions settle, at the levels `chosen`."""
        if (levels := tuple(chosen)) not in self._errors:
            plan = self._plan(levels + self._sizes[len(levels) :])
            self._errors[levels] = self._refit_for(levels).advance(plan, len(levels) - 1)
        return self._errors[levels]

    def score(self, chosen: Sequence[int]) -> Score:
        if (levels := tuple(chosen)) not in self._scores:
            recovered = self._refit_for(levels).finish(self._plan(levels))
            self._running = None  # its activations are freed before the scoring needs memory
            self._scores[levels] = self._scorer(recovered)
        self._running = None
        return self._scores[levels]

    def measure(self, levels: Sequence[int]) -> tuple[list[float], Score]:
        return [self.error(levels[:count]) for count in range(1, len(levels) + 1)], self.score(levels)

    def remember(self, levels: Sequence[int], score: Score, errors: Sequence[float] = ()) -> None:
        """Record an episode's measurements, as from the log of a resumed run."""
        self._scores[tuple(levels)] = score
        self._errors.update({tuple(levels[:count]): error for count, error in enumerate(errors, 1)})

    def _refit_for(self, levels: tuple[int, ...]) -> StepwiseRefit:
        running = self._running
        refit = running[1] if running and levels[: len(running[0])] == running[0] else self._start_refit()
        self._running = levels, refit
        return refit
