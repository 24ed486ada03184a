"""The pruning problem: analyse a network, cut it, and search its widths as a Gymnasium environment."""

from typing import TYPE_CHECKING

import gymnasium

from amc_env.cost.budget import Budget
from amc_env.errors import (
    EmptyMaskError,
    InputError,
    MaskShapeError,
    NearChanceWarning,
    NotPromisedWarning,
    UnbalancedMaskError,
)
from amc_env.lazy import on_first_use

if TYPE_CHECKING:
    from amc_env.analysis import analyze
    from amc_env.deploy.weights import load_pruned
    from amc_env.env import PruningEnv
    from amc_env.finetuning import finetune
    from amc_env.pruning import prune
    from amc_env.scheduling.scheduler import schedule
    from amc_env.shrinking import shrink
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        analyze="analysis",
        load_pruned="deploy.weights",
        PruningEnv="env",
        finetune="finetuning",
        prune="pruning",
        schedule="scheduling.scheduler",
        shrink="shrinking",
    )

__all__ = [
    "Budget",
    "EmptyMaskError",
    "InputError",
    "MaskShapeError",
    "NearChanceWarning",
    "NotPromisedWarning",
    "PruningEnv",
    "UnbalancedMaskError",
    "analyze",
    "finetune",
    "load_pruned",
    "prune",
    "schedule",
    "shrink",
]

gymnasium.register("amc_env/Pruning-v0", entry_point="amc_env.env:PruningEnv")
