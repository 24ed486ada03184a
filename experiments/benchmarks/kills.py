"""Commands killed at random moments and resumed, against the same commands left alone."""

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

HEADER = ["command", "kills", "runs finished", "with the same log, network and curves"]
# Of the 50 kills, each agent and each kind of fine-tuning gets this many.
KILLS = dict(zip((*AGENTS, "finetune", "finetune --gradual"), (10, 8, 8, 6, 3, 3, 6, 6), strict=True))
SEARCH = ["--model", "resnet", "--calibration-images", "64", "--validation-images", "96", "--quiet"]
EPISODES = 16


@dataclass(frozen=True)
class Outcome:
    kills: int
    finished: int
    same: int


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, kills) in enumerate(KILLS.items()):
            if name in AGENTS:
                line = ["search", *SEARCH, "--agent", name, "--episodes", str(EPISODES)]
            else:
                line = [*name.split(), str(Path(scratch, "0", "whole")), "--epochs", "3", "--quiet"]
                line += ["--data", str(_few_images(Path(scratch, "few.npz")))]
            outcome = kill_and_resume(line, Path(scratch, str(number)), kills, random.Random(number))
            label = f"`search --agent {name}`" if name in AGENTS else f"`{name}`"
            yield [label, str(outcome.kills), str(outcome.finished), str(outcome.same)]


def kill_and_resume(line: Sequence[str], folder: Path, kills: int, chance: random.Random) -> Outcome:
    """`line` is a command and its flags. Each kill is a SIGKILL, at an even draw from the time of a whole run."""
    _attempt([line[0], "--help"], None)  # the first process pays for the imports
    start = time.perf_counter()
    _attempt([*line, "--out", str(folder / "whole")], None)
    seconds, done, runs = time.perf_counter() - start, 0, list[Path]()
    while done < kills:
        runs.append(run := folder / str(len(runs)))
        while not _attempt(
            [line[0], "--resume", str(run), "--quiet"]
            if (run / "config.json").exists()
            else [*line, "--resume", str(run)],
            chance.uniform(0, seconds) if done < kills else None,
        ):
            done += 1
    return Outcome(done, len(runs), sum(_contents(run) == _contents(folder / "whole") for run in runs))


def _attempt(line: Sequence[str], seconds: float | None) -> bool:
    """Whether it ended by itself. Forked with its imports made, so that the kills fall on the work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "experiments.jobs.search", "experiments.jobs.finetune"])
    process = context.Process(target=_quietly, args=(line,))
    process.start()
    process.join(seconds)
    was_alive = process.is_alive()
    process.kill()
    process.join()
    if not was_alive and process.exitcode:
        raise RuntimeError(f"`amc {' '.join(line)}` failed: its own message is above")
    return not was_alive


def _quietly(line: Sequence[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    raise SystemExit(run_command(importlib.import_module(f"experiments.{line[0]}").main, line[1:]))


def _contents(run: Path) -> list[object]:
    curves = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    points = {tag: [(event.step, event.value) for event in curves.Scalars(tag)] for tag in curves.Tags()["scalars"]}
    files = ("episodes.jsonl", "epochs.jsonl", "pruned.safetensors", "agent.safetensors")
    return [points, *((run / name).read_bytes() for name in files if (run / name).exists())]


def _few_images(path: Path) -> Path:
    with np.load(EMBEDDED_DATA / "train.npz") as arrays:
        np.savez(path, x=arrays["x"][:400], y=arrays["y"][:400])
    return path
