"""Kill commands at random moments and resume them, then compare their output with an uninterrupted run's."""

import importlib
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agents.settings import AGENTS
from experiments.cli.command import run_command
from models.loading.zoo import EMBEDDED_DATA

HEADER = ["command", "kills", "runs finished", "identical to the uninterrupted run"]
CASES = (*AGENTS, "finetune", "finetune --gradual")
# The number of kills for each case. A case that is not listed gets `DEFAULT_KILLS`.
KILLS = {"ddpg": 10, "sac": 8, "evolution": 8, "sensitivity": 3, "uniform": 3}
DEFAULT_KILLS = 6
SEARCH = ["--model", "resnet", "--calibration-images", "64", "--validation-images", "96", "--quiet"]
SEARCH += ["--distill-samples", "256"]
EPISODES = 16


@dataclass(frozen=True)
class Outcome:
    kills: int
    finished: int
    identical: int


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        for number, name in enumerate(CASES):
            if name in AGENTS:
                command = ["search", *SEARCH, "--agent", name, "--episodes", str(EPISODES)]
            else:
                command = [*name.split(), str(Path(scratch, "0", "uninterrupted")), "--epochs", "3", "--quiet"]
                command += ["--data", str(_few_images(Path(scratch, "few.npz")))]
            kills = KILLS.get(name, DEFAULT_KILLS)
            outcome = kill_and_resume(command, Path(scratch, str(number)), kills, random.Random(number))
            label = f"`search --agent {name}`" if name in AGENTS else f"`{name}`"
            yield [label, str(outcome.kills), str(outcome.finished), str(outcome.identical)]


def kill_and_resume(command: Sequence[str], folder: Path, kills: int, generator: random.Random) -> Outcome:
    """Start and resume runs of `command`, a command and its flags, until `kills` SIGKILLs have been sent.

    Each kill comes after a delay drawn uniformly between 0 and the duration of an uninterrupted run.
    """
    _attempt([command[0], "--help"], None)  # start the fork server, so that its imports are not timed
    start = time.perf_counter()
    _attempt([*command, "--out", str(folder / "uninterrupted")], None)
    seconds, killed, runs = time.perf_counter() - start, 0, list[Path]()
    while killed < kills:
        runs.append(run := folder / str(len(runs)))
        while not _attempt(
            [command[0], "--resume", str(run), "--quiet"]
            if (run / "config.json").exists()
            else [*command, "--resume", str(run)],
            generator.uniform(0, seconds) if killed < kills else None,
        ):
            killed += 1
    return Outcome(killed, len(runs), sum(_contents(run) == _contents(folder / "uninterrupted") for run in runs))


def _attempt(command: Sequence[str], seconds: float | None) -> bool:
    """Run the command, kill it after `seconds`, and return whether it had finished by then.

    The process is forked with its modules already imported, so that the kills land in the work and not in the imports.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "experiments.jobs.search", "experiments.jobs.finetune"])
    process = context.Process(target=_run_without_stdout, args=(command,))
    process.start()
    process.join(seconds)
    was_alive = process.is_alive()
    process.kill()
    process.join()
    if not was_alive and process.exitcode:
        raise RuntimeError(f"`amc {' '.join(command)}` failed: see its error above")
    return not was_alive


def _run_without_stdout(command: Sequence[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    raise SystemExit(run_command(importlib.import_module(f"experiments.{command[0]}").main, command[1:]))


def _contents(run: Path) -> list[object]:
    curves = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    points = {tag: [(event.step, event.value) for event in curves.Scalars(tag)] for tag in curves.Tags()["scalars"]}
    files = ("episodes.jsonl", "epochs.jsonl", "pruned.safetensors", "agent.safetensors")
    return [points, *((run / name).read_bytes() for name in files if (run / name).exists())]


def _few_images(path: Path) -> Path:
    with np.load(EMBEDDED_DATA / "train.npz") as arrays:
        np.savez(path, x=arrays["x"][:400], y=arrays["y"][:400])
    return path
