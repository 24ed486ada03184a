"""`Outcomes`: what a scored plan costs and earns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from amc_env.analysis.search_space import SearchSpace
from amc_env.evaluation.metrics import Score
from amc_env.reward import Reward


@dataclass(frozen=True)
class Outcomes:
    """`latency` predicts a plan's share of the original's latency, and is None without a latency budget."""

    space: SearchSpace
    reward: Reward
    latency: Callable[[Sequence[int]], Any] | None = None

    def __call__(self, levels: Sequence[int], score: Score, samples: int) -> dict[str, Any]:
        """The last `info` of an episode, with "reward" and "objective". `score` was measured on `samples` samples."""
        macs, params = (int(self.space.costs[cost](levels)) for cost in ("macs", "params"))
        info = {
            "action_list": self.space.action_list(levels),
            "widths": list(levels),
            "accuracy": score.accuracy,
            "divergence": score.divergence,
            "macs": macs,
            "params": params,
            "pruning_ratio": 1 - macs / int(self.space.costs["macs"](self.space.sizes)),
        } | ({"latency": round(float(self.latency(levels)), 6)} if self.latency else {})
        reward = self.reward(info)
        objective = reward if callable(self.reward.kind) else self.reward.objective(info, samples)
        return info | {"reward": reward, "objective": objective}
