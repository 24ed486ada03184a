"""What `search` and `apply` share: posing the problem, and opening the run folder."""

import itertools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from agents.run.folder import RunFolder, check_unused
from amc_env.errors import NearChanceWarning
from amc_env.formatting import short_count
from amc_env.options import option
from amc_env.problem import Problem
from amc_env.settings import ProblemSettings
from experiments.source import Loaded, Source, load


@dataclass(frozen=True)
class Output:
    out: Path | None = option("a new or empty folder (default: runs/MODEL-N)", None, type=Path, metavar="DIR")
    allow_chance: bool = option("go on even if the unpruned network scores near chance", False)
    quiet: bool = option("show no progress", False)


def pose(source: Source, settings: ProblemSettings, output: Output) -> tuple[Loaded, Problem]:
    """Load and check everything. Nothing is written yet."""
    if output.out is not None:
        check_unused(output.out)
    loaded = load(source)
    with warnings.catch_warnings(action="ignore" if output.allow_chance else "error", category=NearChanceWarning):
        return loaded, Problem(loaded.model, loaded.train, settings, loaded.validation)


def open_run(loaded: Loaded, problem: Problem, output: Output) -> RunFolder:
    name = re.sub(r"\W+", "-", loaded.source.model)
    numbered = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    folder = RunFolder(output.out or next(path for path in numbered if not path.exists()), problem, loaded.describe())
    analysis, shape = problem.analysis, " x ".join(map(str, problem.calibration.x.shape[1:]))
    print(
        f"Network  {loaded.source.model}: {short_count(analysis.macs)} MACs, {short_count(analysis.params)} "
        f"parameters, {len(analysis.groups)} groups to cut, {len(analysis.locked)} locked\n"
        f"Input    {shape}, scaled to [0, 1], {loaded.preprocessing}\n"
        f"Images   {len(problem.calibration):,} to calibrate, {len(problem.exam):,} to validate\n"
        f"Run      {folder.path}",
        flush=True,
    )
    return folder
