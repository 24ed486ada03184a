"""Steps shared by the commands that write a run folder: loading and checking the inputs, and printing a header."""

import itertools
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from agents.run.location import RunLocation
from amc_env.base.formatting import format_shape, short_count
from amc_env.errors import InputError, NearChanceWarning
from amc_env.evaluation.metrics import check_labels
from amc_env.latency.constraint import describe_timing
from amc_env.problem.setup import Setup, check_inputs
from amc_env.settings import ProblemSettings
from experiments.cli.command import Parser, as_flags
from experiments.cli.flags import STORED_SOURCE, Output, Source, UserFunctions
from experiments.cli.loaded import Loaded, absolute_reference, split_public
from experiments.cli.source import load
from models.loading.hugging_face import PREFIX
from models.loading.user_code import load_function


def load_and_check(
    source: Source, functions: UserFunctions, settings: ProblemSettings, output: Output, version: int
) -> tuple[Loaded, Setup]:
    """Load the network, the data and the user's functions, and validate them. Nothing is written to disk."""
    evaluate, timer = (load_function(name) if name else None for name in (functions.metric, functions.timer))
    max_samples = settings.calibration_images + settings.validation_images
    loaded = load(source, max_samples, settings.seed, settings.is_balanced, version)
    with warnings.catch_warnings(action="ignore" if output.allow_chance else "error", category=NearChanceWarning):
        setup = check_inputs(loaded.model, loaded.train, settings, loaded.validation, evaluate, timer, version)
    setup.checked_test(loaded.test)
    if classes := setup.splits.validation.classes:
        for labels in loaded.label_ranges:
            check_labels(labels, classes)
    return loaded, setup


def with_stored_sources(run: Path, config: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Complete the `given` flags with the run's stored model, data, metric and timer, whose files must still exist."""
    names = [*STORED_SOURCE, *(field.name for field in fields(UserFunctions))]
    stored = {name: config[name] for name in names if config.get(name) is not None and given.get(name) is None}
    if "model" not in config:
        stored = {}
        if not (given.get("model") and given.get("data")):
            raise InputError(f"{run} was searched from Python: give --model FILE.py:FUNCTION, --weights and --data")
    for name, value in stored.items():
        if name in ("model", "metric", "timer") and str(value).rpartition(":")[0].endswith(".py"):
            file = Path(value.rpartition(":")[0])
        elif name == "model" and str(value).startswith(PREFIX) and Path(value.removeprefix(PREFIX)).is_absolute():
            file = Path(value.removeprefix(PREFIX))
        elif name in ("weights", "data"):
            file = split_public(str(value))[1]
        else:
            continue
        if not file.exists():
            raise InputError(f"{file}, the {name} of {run}, does not exist: give its new location with --{name}")
    typed = {name: value for name, value in given.items() if value is not None}
    return Parser("search", None, Source, UserFunctions).given(as_flags(stored)) | typed


def location_for(loaded: Loaded, functions: UserFunctions, out: Path | None, resume: bool = False) -> RunLocation:
    """The run's location: `out`, or else the first unused `runs/MODEL-N`."""
    name = re.sub(r"\W+", "-", Path(loaded.source.model.removeprefix(PREFIX)).name)
    numbered = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    references = {flag: reference and absolute_reference(reference) for flag, reference in asdict(functions).items()}
    return RunLocation(
        out or next(path for path in numbered if not path.exists()), loaded.describe() | references, resume
    )


def announce(loaded: Loaded, setup: Setup, run: Path, candidates: int = 1) -> None:
    analysis, shape = setup.analysis, format_shape(setup.example.sample_shapes[0])
    timing = describe_timing(setup.profiler, setup.constraints.budget, candidates)
    print(
        f"Network  {loaded.source.model}: {short_count(analysis.macs)} MACs, {short_count(analysis.params)} "
        f"parameters, {len(analysis.decisions)} prunable groups, {len(analysis.locked_decisions)} locked\n"
        f"Input    {shape}, {loaded.normalisation}\n"
        f"{loaded.noun:<9}{len(setup.calibration):,} for calibration, {len(setup.splits.validation):,} for validation"
        + (f", {len(setup.splits.held_out):,} held out to check --max-drop\n" if len(setup.splits.held_out) else "\n")
        + "".join(f"{label:<9}{line}\n" for label, line in (*loaded.notices, *setup.notices()))
        + (f"Latency  {timing}\n" if timing else "")
        + (f"Device   {setup.device}\n" if setup.settings.device != "cpu" else "")
        + f"Run      {run}",
        flush=True,
    )
