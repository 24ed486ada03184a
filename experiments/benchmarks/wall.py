"""Budget enforcement: how many extreme or random action sequences end over budget, and the most budget left unused."""

from collections.abc import Iterator

import numpy as np
import torch

from amc_env import Budget, analyze
from amc_env.analysis.choices import choices_for
from amc_env.problem.build_wall import build_wall
from amc_env.settings import WidthSettings
from models.loading.zoo import ARCHITECTURES

# Each network's input channels and image side.
NETWORKS = {
    "resnet": (1, 28),
    "mobilenet": (1, 28),
    "vgg": (1, 28),
    "plain20": (3, 32),
    "resnet20": (3, 32),
    "resnet56": (3, 32),
}
BUDGETS = (0.2, 0.3, 0.5, 0.7, 0.9)
SEQUENCES = 200
HEADER = ["network", "sequences", "over budget", "max unused budget, % of the original's MACs"]


def rows() -> Iterator[list[str]]:
    generator = np.random.default_rng(0)
    for name, (channels, side) in NETWORKS.items():
        analysis = analyze(ARCHITECTURES[name].build(channels, 10), torch.zeros(1, channels, side, side))
        choices, unused = choices_for(analysis, WidthSettings()), []
        for budget in BUDGETS:
            wall = build_wall(analysis, choices, Budget(macs=budget))
            ratios = generator.uniform(size=(SEQUENCES, len(analysis.groups)))
            ratios[::2] = ratios[::2].round()
            ratios[0], ratios[1] = 0, 1
            final_levels = [wall.project(wanted) for wanted in ratios * analysis.widths]
            unused += list(budget - analysis.costs["macs"](np.array(final_levels)) / analysis.macs)
        yield [name, f"{len(unused):,}", str(sum(share < 0 for share in unused)), f"{100 * max(unused):.2f}"]
