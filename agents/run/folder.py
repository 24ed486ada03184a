"""Writing a run folder. docs/files.md describes each file."""

import json
import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from agents.delivery import Result
from agents.episodes import Episode
from agents.finals import Finalist
from agents.run.board import Board
from agents.run.report import render_report
from amc_env.deploy.files import FORMAT, write_whole
from amc_env.deploy.program import program_bytes
from amc_env.deploy.weights import FILE_NAME, save_pruned
from amc_env.errors import InputError
from amc_env.inputs import sample_shapes
from amc_env.problem import Problem

CONFIG, EPISODES, BEST, PROGRAM, BOARD = (
    "config.json",
    "episodes.jsonl",
    "best.json",
    "model.pt2",
    "tensorboard",
)
REPORT = "report.html"
PREPARATION = ("mean", "std", "resize")
LIBRARIES = ("amc-prune", "torch", "torchvision", "numpy", "gymnasium", "stable-baselines3", "cmaes", "onnxruntime")


def check_unused(out: str | os.PathLike[str]) -> None:
    path = Path(out)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is in use and is never overwritten: give --out a new or empty folder")


class RunFolder:
    """`source` says where a command got the network and the data, and how it normalised the images."""

    def __init__(self, out: str | os.PathLike[str], problem: Problem, source: Mapping[str, Any] | None = None) -> None:
        self.path, self._problem = Path(out), problem
        source = source or {}
        shapes = sample_shapes(problem.calibration.x)
        self._input = {"shape": shapes[0], "shapes": shapes, **{key: source.get(key) for key in PREPARATION}}
        groups = [{"name": group.name, "original_width": group.width} for group in problem.analysis.groups]
        self._config = {
            "format": FORMAT,
            **source,
            **problem.settings.describe(),
            "groups": groups,
            "versions": _versions(),
        }
        check_unused(self.path)
        self._is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / EPISODES).touch(exist_ok=False)  # of two runs that race for the folder, one fails here
        write_whole(self.path / CONFIG, to_json(self._config))
        self._board = Board(self.path / BOARD, [group.name for group in problem.analysis.groups])
        self._episodes: list[Episode] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._board.close()
        if not self._episodes:  # nothing was found, so the same --out can be given again
            shutil.rmtree(self.path / BOARD)
            for name in (CONFIG, EPISODES):
                (self.path / name).unlink()
            if self._is_new:
                self.path.rmdir()

    def record(self, episode: Episode, figures: Mapping[str, float]) -> None:
        with (self.path / EPISODES).open("a") as log:
            log.write(json.dumps({"format": FORMAT, **asdict(episode)}) + "\n")
        self._episodes.append(episode)
        self._board.record(episode, figures)

    def deliver(self, result: Result, table: list[Finalist], interrupted: bool) -> None:
        """`best.json` is written last, so a folder that has it is complete."""
        problem = self._problem
        plan = {
            "action_list": result.action_list,
            "groups": result.groups,
            "dropped": result.dropped,
            "input": self._input,
        }
        save_pruned(self.path / FILE_NAME, result.model, problem.model, plan)
        write_whole(self.path / PROGRAM, program_bytes(result.model, problem.calibration.x, {"input": self._input}))
        self._board.draw("ratios/delivered", result.action_list, len(self._episodes) - 1)
        numbers = {tuple(episode.widths): episode.episode for episode in reversed(self._episodes)}
        finalists = [{"episode": numbers[tuple(entry.origin)], **self._describe(entry)} for entry in table]
        best = {
            "format": FORMAT,
            "episode": finalists[0]["episode"],
            "interrupted": interrupted,
            "before": result.before,
            "after": result.after,
            **plan,
            "locked": [{"name": g.name, "width": g.width, "reason": g.lock} for g in problem.analysis.locked],
            "finalists": finalists,
        }
        report = render_report(self.path, self._config, best, problem, result, self._episodes, table[0])
        write_whole(self.path / REPORT, report)
        write_whole(self.path / BEST, to_json(best))

    def _describe(self, entry: Finalist) -> dict[str, Any]:
        counts = {name: int(cost(entry.widths)) for name, cost in self._problem.analysis.costs.items()}
        row = {"widths": entry.widths, "merit": entry.merit, "reward": entry.reward, **asdict(entry.score), **counts}
        if entry.timing:
            row |= {
                "latency": entry.timing.share,
                "latency_ms": entry.timing.ms,
                "within_budget": entry.is_within_budget,
            }
        return row


def to_json(content: Mapping[str, Any]) -> str:
    """A line for each key, and for each record in a list: indenting everything would give each channel one."""

    def dump(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(dump, value)) + "\n  ]"
        return json.dumps(value, default=lambda number: number.item())

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {dump(value)}" for key, value in content.items()) + "\n}\n"


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout that is not installed
            versions[name] = None
    return versions
