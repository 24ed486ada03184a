"""An episode's record in the log, and how episodes are ranked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from amc_env.evaluation.metrics import Score
from amc_env.wrappers import Transition


@dataclass(frozen=True)
class Episode:
    """One line of `episodes.jsonl`. It holds no timings, so that a seed always gives the same file.

    `widths` is the stored name for the decisions' levels. `latency`, under a latency budget, is the predicted share of
    the original's. `actions` and `errors` have a number for each step, from which a resumed run replays the episode.
    """

    episode: int
    action_list: list[float]
    widths: list[int]
    reward: float
    objective: float
    accuracy: float | None
    divergence: float
    macs: int
    params: int
    pruning_ratio: float
    wall_hits: int = 0
    latency: float | None = None
    actions: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})

    @classmethod
    def from_transitions(cls, number: int, transitions: Sequence[Transition]) -> Self:
        infos = [transition.info for transition in transitions]
        steps = {
            "wall_hits": sum(info["wall_hit"] for info in infos),
            "actions": [float(transition.action.item()) for transition in transitions],
            "errors": [info["error"] for info in infos if "error" in info],
        }
        return cls.from_record({"episode": number, **infos[-1], **steps})

    @property
    def score(self) -> Score:
        return Score(self.accuracy, self.divergence)

    @property
    def sort_key(self) -> tuple[float, float]:
        """Higher is better: this is what "best" means everywhere. A tie goes to the lower divergence."""
        return self.objective, -self.divergence


def distinct(episodes: Iterable[Episode]) -> list[Episode]:
    """The first episode with each action list."""
    first: dict[tuple[int, ...], Episode] = {}
    for episode in episodes:
        first.setdefault(tuple(episode.widths), episode)
    return list(first.values())


def best_first(episodes: Iterable[Episode]) -> list[Episode]:
    return distinct(sorted(episodes, key=lambda episode: episode.sort_key, reverse=True))
