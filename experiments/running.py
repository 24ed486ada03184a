"""What `search` and `apply` share: posing the problem, and opening the run folder."""

import itertools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from agents.run.folder import RunFolder, check_unused
from amc_env.errors import NearChanceWarning
from amc_env.formatting import short_count
from amc_env.inputs import sample_shapes
from amc_env.latency.limit import timing_plan
from amc_env.options import option
from amc_env.problem import Problem
from amc_env.scoring import check_labels
from amc_env.settings import ProblemSettings
from experiments.source import Loaded, Source, load
from models.user_code import load_function


@dataclass(frozen=True)
class Output:
    out: Path | None = option("a new or empty folder (default: runs/MODEL-N)", None, type=Path, metavar="DIR")
    allow_chance: bool = option("go on even if the unpruned network scores near chance", False)
    quiet: bool = option("show no progress", False)


@dataclass(frozen=True)
class OwnFunctions:
    metric: str | None = option(
        "a function of the model that returns a number, higher for better, in place of the accuracy",
        None,
        metavar="FILE.py:FUNCTION",
    )
    timer: str | None = option(
        "a function from an ONNX file's path to its milliseconds on your device, in place of this machine's clock",
        None,
        metavar="FILE.py:FUNCTION",
    )


def pose(source: Source, own: OwnFunctions, settings: ProblemSettings, output: Output) -> tuple[Loaded, Problem]:
    """Load and check everything. Nothing is written yet."""
    if output.out is not None:
        check_unused(output.out)
    evaluate, timer = (load_function(name) if name else None for name in (own.metric, own.timer))
    loaded = load(source, settings.calibration_images + settings.validation_images, settings.seed)
    with warnings.catch_warnings(action="ignore" if output.allow_chance else "error", category=NearChanceWarning):
        problem = Problem(loaded.model, loaded.train, settings, loaded.validation, evaluate, timer)
    if loaded.test is not None:
        problem.check_test(loaded.test)
    if problem.exam.samples.y is not None:
        for labels in loaded.label_ranges:
            check_labels(labels, problem.exam.reference[0].shape[1])
    return loaded, problem


def open_run(loaded: Loaded, problem: Problem, output: Output, finalists: int = 1) -> RunFolder:
    name = re.sub(r"\W+", "-", Path(loaded.source.model).name)
    numbered = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    folder = RunFolder(output.out or next(path for path in numbered if not path.exists()), problem, loaded.describe())
    analysis, shape = problem.analysis, " x ".join(map(str, sample_shapes(problem.calibration.x)[0]))
    plan = timing_plan(problem.stopwatch, problem.budget, finalists)
    print(
        f"Network  {loaded.source.model}: {short_count(analysis.macs)} MACs, {short_count(analysis.params)} "
        f"parameters, {len(analysis.groups)} groups to cut, {len(analysis.locked)} locked\n"
        f"Input    {shape}, scaled to [0, 1], {loaded.preprocessing}\n"
        f"Images   {len(problem.calibration):,} to calibrate, {len(problem.exam):,} to validate\n"
        + (f"Latency  {plan}\n" if plan else "")
        + f"Run      {folder.path}",
        flush=True,
    )
    return folder
