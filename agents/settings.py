"""The settings of a search."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self

from amc_env.base.options import option, with_stored_names
from amc_env.constraints.budget import Budget, BudgetLike
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.settings import ProblemSettings, check_not_a_lost_function

TRAINED_AGENTS = ("ddpg", "sac")
FIXED_AGENTS = ("sensitivity", "uniform")
AGENTS = (*TRAINED_AGENTS, "evolution", "random", *FIXED_AGENTS)
MAX_EPISODES = 100_000
# As in AMC's paper: 100 episodes of warm-up, and 300 of learning.
COLD_EPISODES = 400
MAX_WORKERS = 1024
# `--max-drop` draws more validation images. Only this share guides the search: the rest are held out to check the drop.
MAX_DROP_IMAGES = 6000
SEARCH_SHARE = 0.3


@dataclass(frozen=True)
class SearchSettings(ProblemSettings):
    max_drop: float | None = option(
        "instead of a budget: find the cheapest network that loses at most this much accuracy",
        None,
        type=float,
        metavar="POINTS",
    )
    sweep: Sequence[BudgetLike] = option(
        "instead of a budget: search at each of these, and plot accuracy against cost", (), nargs="+", metavar="BUDGET"
    )
    agent: str | Callable[[Any], Any] = option(f"the search algorithm: {', '.join(AGENTS)}", "ddpg")
    episodes: int | None = option(
        f"number of episodes (default: until they stop gaining, up to 80; {COLD_EPISODES} with --prior none; "
        f"1 for {' and '.join(FIXED_AGENTS)})",
        None,
        type=int,
    )
    finalists: int = option("number of candidate plans that get the full refit", 2)
    start_from: str | os.PathLike[str] | None = option(
        "start from this run's trained agent; its budget and network may differ", None, type=Path, metavar="RUN"
    )
    workers: int | None = option("spread the search over this many processes, on Ray", None, type=int, metavar="N")
    ray_address: str | None = option(
        "address of your Ray cluster (default: start a local one)", None, metavar="HOST:PORT"
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        keywords = with_stored_names(keywords)
        goals = [name for name in ("budget", "max_drop", "sweep") if keywords.get(name) is not None]
        goals = [name for name in goals if name != "sweep" or _as_list(keywords[name])]
        if len(goals) > 1:
            raise InputError(f"{' and '.join(goals)} each say how far to prune: give one of them")
        keywords = {name: value for name, value in keywords.items() if name not in ("budget", "sweep") or name in goals}
        if goals == ["sweep"]:
            keywords["sweep"] = _as_list(keywords["sweep"])
            keywords["budget"] = keywords["sweep"][0]
        if goals == ["max_drop"]:
            keywords = {"validation_images": MAX_DROP_IMAGES, "budget": 1.0} | keywords
        return super().from_keywords(**keywords)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_a_lost_function("agent", self.agent)
        if isinstance(self.agent, type):
            raise InputError(
                f'agent is a class: give a function, as in lambda env: {self.agent.__name__}("MlpPolicy", env)'
            )
        if not callable(self.agent):
            check_choice("agent", self.agent, AGENTS)
        if self.prior == "none" and self.agent == "sensitivity":
            raise InputError("the sensitivity agent returns the prior, and --prior none has none: give another agent")
        if self.episodes is not None:
            check_whole_number("episodes", self.episodes, 1, MAX_EPISODES)
        check_whole_number("finalists", self.finalists, 1)
        if self.start_from is not None and self.agent not in TRAINED_AGENTS:
            agents = " or ".join(TRAINED_AGENTS)
            raise InputError(f"the {self.agent_name} agent has no policy to load from start_from: use {agents}")
        if not isinstance(self.start_from, str | os.PathLike | None):
            raise InputError(f"start_from is a {type(self.start_from).__name__}: give the path of a run folder")
        if self.max_drop is not None and not (isinstance(self.max_drop, Real) and 0 < self.max_drop < 100):
            raise InputError(f"max_drop is {self.max_drop!r}: give points of accuracy, above 0 and below 100")
        if len(set(self.sweep_budgets)) < len(self.sweep_budgets):
            raise InputError("the sweep lists a budget twice: give each once")
        if self.workers is not None:
            check_whole_number("workers", self.workers, 1, MAX_WORKERS)
        elif self.ray_address is not None:
            raise InputError("--ray-address has no effect without workers: give --workers N too")

    @property
    def agent_name(self) -> str:
        return self.agent if isinstance(self.agent, str) else "custom"

    @property
    def sweep_budgets(self) -> list[Budget]:
        return [self.read_budget(budget) for budget in self.sweep]

    @property
    def is_balanced(self) -> bool:
        """Whether samples are drawn evenly by class. `max_drop` must be checked in the data's own class proportions."""
        return self.max_drop is None

    def search_samples(self, count: int) -> int:
        return count if self.max_drop is None else max(round(SEARCH_SHARE * count), 1)

    def episode_count(self, default: int) -> int:
        return self.episodes or (
            1 if self.agent in FIXED_AGENTS else COLD_EPISODES if self.prior == "none" else default
        )

    def describe(self) -> dict[str, Any]:
        return (
            super().describe()
            | {"start_from": self.start_from and str(Path(self.start_from).resolve())}
            | {"sweep": [budget.texts() for budget in self.sweep_budgets]}
            | ({"budget": None} if self.sweep or self.max_drop else {})
        )


def _as_list(budgets: Any) -> list[Any]:
    budgets = budgets.tolist() if hasattr(budgets, "tolist") else budgets
    return list(budgets) if isinstance(budgets, list | tuple) else [budgets]
