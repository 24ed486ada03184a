"""The pruning problem: network analysis, pruning, recovery, and the Gymnasium environment that agents search."""

from typing import TYPE_CHECKING

import gymnasium

from amc_env.base.lazy import on_first_use
from amc_env.constraints.budget import Budget
from amc_env.errors import (
    EmptyMaskError,
    InputError,
    MaskShapeError,
    NearChanceWarning,
    NotDistilledWarning,
    NotPromisedWarning,
    UnbalancedMaskError,
    UncountedWarning,
)

if TYPE_CHECKING:
    from amc_env.analysis.analyze import analyze
    from amc_env.deploy.weights import load_pruned
    from amc_env.env import PruningEnv
    from amc_env.oneshot.pruning import prune
    from amc_env.oneshot.shrinking import shrink
    from amc_env.scheduling.scheduler import schedule
    from amc_env.tuning.api import finetune
    from amc_env.wrappers import ResidualAction
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        analyze="analysis.analyze",
        load_pruned="deploy.weights",
        PruningEnv="env",
        ResidualAction="wrappers",
        finetune="tuning.api",
        prune="oneshot.pruning",
        schedule="scheduling.scheduler",
        shrink="oneshot.shrinking",
    )

__all__ = [
    "Budget",
    "EmptyMaskError",
    "InputError",
    "MaskShapeError",
    "NearChanceWarning",
    "NotDistilledWarning",
    "NotPromisedWarning",
    "PruningEnv",
    "ResidualAction",
    "UnbalancedMaskError",
    "UncountedWarning",
    "analyze",
    "finetune",
    "load_pruned",
    "prune",
    "schedule",
    "shrink",
]

gymnasium.register("amc_env/Pruning-v0", entry_point="amc_env.env:PruningEnv")
gymnasium.register("amc_env/Pruning-v1", entry_point="amc_env.stepwise_env:StepwisePruningEnv")
