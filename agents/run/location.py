"""`RunLocation`: where a run is written, and the `config.json` that belongs there."""

import contextlib
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from agents.run.reading import read_config
from agents.run.resuming import check_same, fingerprints
from amc_env.base.devices import num_threads
from amc_env.base.files import FORMAT
from amc_env.base.folders import check_unused, is_unused
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.constraints.budget import Budget
from amc_env.errors import InputError
from amc_env.problem.setup import Setup

LIBRARIES = (
    "amc-prune",
    "torch",
    "torchvision",
    "numpy",
    "gymnasium",
    "stable-baselines3",
    "onnxruntime",
    "transformers",
)


@dataclass(frozen=True)
class RunLocation:
    """`source` has the entries of `config.json` that give the network, the data and their preprocessing."""

    path: Path
    source: Mapping[str, Any]
    resume: bool = False

    def for_budget(self, budget: Budget) -> "RunLocation":
        """The subfolder for one budget of a sweep."""
        name = "_".join(budget.texts()).replace("=", "-")
        return replace(self, path=self.path / name, source={**self.source, "budget": budget.texts(), "sweep": []})

    def threads(self) -> contextlib.AbstractContextManager[None]:
        """Use the thread count that the run began with: another count rounds sums differently, and changes the log."""
        return num_threads((self._stored() or {}).get("threads", torch.get_num_threads()))

    def analysis_version(self) -> int:
        """The version that the run began with, because its log has a level for each of that version's groups."""
        stored = self._stored()
        version = NEWEST_ANALYSIS if stored is None else stored.get("analysis", FIRST_ANALYSIS)
        if version not in range(FIRST_ANALYSIS, NEWEST_ANALYSIS + 1):
            raise InputError(f"{self.path} was searched by a newer amc-prune: upgrade to resume it")
        return int(version)

    def as_begun(self, setup: Setup) -> Setup:
        """With as many episode samples as the run began with, so that new scores compare with the logged ones."""
        size = (self._stored() or {}).get("scored_samples")
        return replace(setup, splits=setup.splits.with_episode_size(size)) if size else setup

    def configs(self, setup: Setup) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The new content of `config.json`, and the stored one if the run is resumed. Raises if the two conflict."""
        config = {
            "format": FORMAT,
            **self.source,
            **{name: value for name, value in setup.settings.describe().items() if name not in self.source},
            "analysis": setup.analysis.scope.version,
            "groups": [{"name": d.name, "original_width": d.size} for d in setup.analysis.decisions],
            "scored_samples": len(setup.splits.episode),
            "fingerprints": fingerprints(setup),
            "threads": torch.get_num_threads(),
            "versions": _versions(),
        }
        if stored := self._stored():
            check_same(self.path, stored, config, setup)
            return stored | config, stored
        check_unused(self.path)
        return config, None

    def _stored(self) -> dict[str, Any] | None:
        return read_config(self.path) if self.resume and not is_unused(self.path) else None


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # an extra that is absent, or a checkout that is not installed
            versions[name] = None
    return versions
