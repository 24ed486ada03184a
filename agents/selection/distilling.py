"""Distils the best candidate, and keeps the result only if it scores better on the validation samples."""

import errno
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from agents.selection.candidates import Candidates
from amc_env.base.progress import Progress
from amc_env.errors import NotDistilledWarning, first_line
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.metrics import Score
from amc_env.problem.defaults import distill_samples
from amc_env.problem.scoring import on_trace
from amc_env.problem.setup import Setup
from amc_env.recovery.recovered import Recovered
from amc_env.reward import Reward
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.plan import Plan
from amc_env.tuning.augmentation import distillation_augmentation
from amc_env.tuning.distillation import Distillation, Stopped

# Below this divergence the refit has left nothing to recover.
NEGLIGIBLE_DIVERGENCE = 1e-6


@dataclass(frozen=True)
class Distiller:
    """`checkpoint(plan)` is the file from which a stopped distillation goes on. `must_stop` is true after Ctrl-C."""

    setup: Setup
    progress: Progress
    checkpoint: Callable[[Plan], Path | None]
    must_stop: Callable[[], bool]

    def __call__(self, candidates: Candidates, incumbent: Candidates | None = None) -> Candidates:
        """`candidates` with the best one distilled, if the settings ask for that and if it helps.

        The `incumbent` of an extended run is distilled too, since the better refit may not distil better.
        Ctrl-C does not stop that, or the run's result would be replaced by a worse one.
        """
        if self.setup.settings.recovery != "distill":
            return candidates
        if incumbent is None or not incumbent.best.is_within_budget:
            return self._improve(candidates)
        distilled = replace(self, must_stop=lambda: False)._improve(incumbent)
        if incumbent.best is candidates.best:
            return replace(distilled, ranked=candidates.ranked)
        others = (candidate for candidate in candidates.ranked if candidate is not incumbent.best)
        both = replace(distilled, ranked=(incumbent.best, *others)), self._improve(candidates)
        return max(both, key=lambda each: self._sort_key(self._score(each.recovered)))

    def _improve(self, candidates: Candidates) -> Candidates:
        if self.must_stop():
            return candidates
        before = self._score(candidates.recovered)
        if before.divergence < NEGLIGIBLE_DIVERGENCE:
            return candidates
        setup = self.setup
        is_language_model = isinstance(setup.splits.validation.task, LanguageModel)
        count = setup.settings.distill_samples or distill_samples(
            setup.analysis, len(setup.training_set), is_language_model
        )
        try:
            distilled = self._distil(candidates.recovered.network, count)
        except Stopped:
            return candidates
        except Exception as error:  # the user's data can raise anything, and the refitted network must not be lost
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            message = f"the network is refitted but not distilled, because training it failed ({first_line(error)})"
            warnings.warn(f"{message}: --recovery refit skips the attempt", NotDistilledWarning, stacklevel=1)
            return replace(candidates, distillation={"kept": False, "failure": first_line(error)})
        after = self._score(distilled)
        is_closer = after.divergence < before.divergence or self.setup.user_metric is not None
        is_better = is_closer and self._sort_key(after) > self._sort_key(before)
        record = {"kept": is_better, "samples": count, "refitted": asdict(before), "distilled": asdict(after)}
        if not is_better:
            return replace(candidates, distillation=record)
        return replace(
            candidates, model=distilled.as_module(self.setup.model), recovered=distilled, distillation=record
        )

    def _distil(self, start: FoldedNetwork, count: int) -> Recovered:
        setup, by_channel = self.setup, self.setup.settings.divergence == "channel"
        inputs = setup.calibration[: setup.defaults.episode_samples]
        validation = on_trace(setup.splits.validation, setup.model, setup.analysis, inputs, by_channel)
        teacher = FoldedNetwork(start.program).outputs
        augmentation = distillation_augmentation(teacher, validation, count / len(setup.training_set))
        probe = setup.calibration[: setup.defaults.probe_samples].to(setup.device)
        given = start, validation.task, setup.training_set, augmentation, probe, count, setup.settings.seed
        return Distillation(*given, self.must_stop).run(self.progress, self.checkpoint(start.plan))

    def _score(self, recovered: Recovered) -> Score:
        return self.setup.splits.validation.score(
            recovered.network.outputs, lambda: recovered.as_module(self.setup.model)
        )

    def _sort_key(self, score: Score) -> tuple[float, float]:
        """It ignores `--reward`, so that `apply` decides as the search did."""
        reward = Reward("accuracy", is_user_metric=self.setup.user_metric is not None)
        return reward.objective(asdict(score), len(self.setup.splits.validation)), -score.divergence
