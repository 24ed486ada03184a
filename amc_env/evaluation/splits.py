"""`Splits`: which validation samples each stage of a search is scored on."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from amc_env.evaluation.evaluation_set import EvaluationSet

Split = Literal["probe", "block_probe", "episode", "second_round", "third_round", "shortlist", "selection"]
# `shortlist` has up to this many times as many samples as `episode`.
SHORTLIST_FACTOR = 3


@dataclass(frozen=True)
class Splits:
    """Views of one validation draw. None of them is ever fitted on.

    | field          | samples                          | use                                          |
    |----------------|----------------------------------|----------------------------------------------|
    | `validation`   | all that may guide the search    | the reported validation score                |
    | `probe`        | the start of `validation`        | measuring each decision's sensitivity        |
    | `block_probe`  | twice as many                    | comparing plans that drop different blocks   |
    | `episode`      | the start of `validation`        | an episode's reward                          |
    | `selection`    | `validation` without `episode`   | choosing among the refitted candidates       |
    | `shortlist`    | the start of `selection`         | choosing which episodes become candidates    |
    | `second_round` | the end of `selection`           | the second round of `evolution`'s races      |
    | `third_round`  | up to twice as many before those | the third round                              |
    | `held_out`     | the rest of the draw             | checking `--max-drop`; otherwise it is empty |

    If `episode` takes all of `validation`, then `selection` is all of `validation` too.
    """

    validation: EvaluationSet
    probe: EvaluationSet
    block_probe: EvaluationSet
    episode: EvaluationSet
    selection: EvaluationSet
    shortlist: EvaluationSet
    second_round: EvaluationSet
    third_round: EvaluationSet
    held_out: EvaluationSet

    @classmethod
    def of(cls, samples: EvaluationSet, validation_size: int, episode_size: int, probe_size: int) -> Self:
        validation = samples[:validation_size]
        probes = validation.without_user_metric()  # probes need only the divergence
        selection = validation[episode_size:] if validation_size > episode_size else validation
        return cls(
            validation=validation,
            probe=probes[:probe_size],
            block_probe=probes[: 2 * probe_size],
            episode=validation[:episode_size],
            selection=selection,
            shortlist=selection[: SHORTLIST_FACTOR * episode_size],
            second_round=selection[-episode_size:],
            third_round=selection[-3 * episode_size : -episode_size],
            held_out=samples[validation_size:],
        )

    def with_episode_size(self, size: int) -> Self:
        resized = self.of(self.validation, len(self.validation), size, len(self.probe))
        return replace(resized, held_out=self.held_out)

    def __getitem__(self, split: Split) -> EvaluationSet:
        found: EvaluationSet = getattr(self, split)
        return found
