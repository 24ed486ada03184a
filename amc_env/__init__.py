"""The pruning problem: analyse a network, cut it, and search its widths as a Gymnasium environment."""

import gymnasium

from amc_env.analysis import analyze
from amc_env.cost.budget import Budget
from amc_env.deploy.weights import load_pruned
from amc_env.env import PruningEnv
from amc_env.errors import EmptyMaskError, InputError, MaskShapeError, NearChanceWarning, UnbalancedMaskError
from amc_env.pruning import prune
from amc_env.scheduling.scheduler import schedule
from amc_env.shrinking import shrink

__all__ = [
    "Budget",
    "EmptyMaskError",
    "InputError",
    "MaskShapeError",
    "NearChanceWarning",
    "PruningEnv",
    "UnbalancedMaskError",
    "analyze",
    "load_pruned",
    "prune",
    "schedule",
    "shrink",
]

gymnasium.register("amc_env/Pruning-v0", entry_point="amc_env.env:PruningEnv")
