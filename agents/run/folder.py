"""Writing a run folder, new or resumed."""

import contextlib
import json
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from agents.loop.rollout import Episode
from agents.run.layout import BEST, CONFIG, EPISODES, PROGRAM, REPORT, to_json
from agents.run.reading import read_config, read_run
from agents.run.report import render_report
from agents.run.resuming import check_episodes, check_same, fingerprints
from agents.run.tensorboard_logger import TensorBoardLogger
from agents.selection.candidates import Finalist
from agents.selection.result import Result
from amc_env.base import event_file as curves
from amc_env.base.copying import working_copy
from amc_env.base.files import FORMAT, atomic_write
from amc_env.base.folders import check_unused, is_unused, locked
from amc_env.constraints.budget import Budget
from amc_env.data.batch import Inputs, sample_shapes
from amc_env.deploy.pt2 import program_bytes
from amc_env.deploy.weights import FILE_NAME, load_pruned, save_pruned
from amc_env.latency.timing import num_threads
from amc_env.problem.problem import Problem

PREPARATION = ("mean", "std", "resize")
PLAN = ("action_list", "groups", "dropped", "input")
LIBRARIES = ("amc-prune", "torch", "torchvision", "numpy", "gymnasium", "stable-baselines3", "cmaes", "onnxruntime")


@dataclass(frozen=True)
class RunLocation:
    """`source` says where a command got the network and the data, and how it normalised the images."""

    path: Path
    source: Mapping[str, Any]
    resume: bool = False

    def point(self, budget: Budget) -> "RunLocation":
        """Of one budget in a sweep."""
        name = "_".join(budget.texts()).replace("=", "-")
        return replace(self, path=self.path / name, source={**self.source, "budget": budget.texts(), "sweep": []})

    def threads(self) -> contextlib.AbstractContextManager[None]:
        """Sums on another number of threads differ in their last digits, so a run goes on with its own."""
        return num_threads((self._stored() or {}).get("threads", torch.get_num_threads()))

    def configs(self, problem: Problem) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What `config.json` is to hold, and what it held, once the two are known to agree."""
        config = {
            "format": FORMAT,
            **self.source,
            **{name: value for name, value in problem.settings.describe().items() if name not in self.source},
            "groups": [{"name": group.name, "original_width": group.width} for group in problem.analysis.groups],
            "fingerprints": fingerprints(problem),
            "threads": torch.get_num_threads(),
            "versions": _versions(),
        }
        if stored := self._stored():
            check_same(self.path, stored, config, problem)
            return stored | config, stored
        check_unused(self.path)
        return config, None

    def _stored(self) -> dict[str, Any] | None:
        return read_config(self.path) if self.resume and not is_unused(self.path) else None


@contextlib.contextmanager
def open_run(place: RunLocation | None, problem: Problem, episodes: int) -> Iterator["RunFolder | None"]:
    if place is None:
        yield None
        return
    with locked(place.path):
        folder = RunFolder(place, problem, episodes)
        try:
            yield folder
        except Exception as error:
            if not isinstance(error, OSError):  # a full disk can be resumed from
                folder.remove_if_empty()
            raise


class RunFolder:
    """`logged` are the episodes that it held.

    Once it is extended, `defending` has the widths that it had delivered, and those of the episode that they came from.
    """

    def __init__(self, place: RunLocation, problem: Problem, episodes: int) -> None:
        self.path, self._problem = place.path, problem
        self._config, stored = place.configs(problem)
        run, self._is_new = stored and read_run(self.path), stored is None
        self.logged, self._best = (run.episodes, run.best) if run else ([], None)
        check_episodes(self.path, len(self.logged), episodes)
        is_whole = self._best is not None and not self._best["interrupted"]
        self.is_finished = (
            is_whole and self._best is not None and self._best.get("episodes", len(self.logged)) == episodes
        )
        self.defending: dict[str, list[int]] | None = self._config.get("defending")
        if self.is_finished:
            return
        if is_whole and self._best is not None:
            widths, origin = [group["width"] for group in self._best["groups"]], self.logged[self._best["episode"]]
            self.defending = self._config["defending"] = {"widths": widths, "origin": origin.widths}
            if "episodes" not in self._best:  # so that a longer log is not mistaken for a finished one
                atomic_write(self.path / BEST, to_json(self._best | {"episodes": len(self.logged)}))
        atomic_write(self.path / CONFIG, to_json(self._config))
        with (self.path / EPISODES).open("a+b") as log:
            log.seek(0)
            log.truncate(log.read().rfind(b"\n") + 1)
        self._board = TensorBoardLogger(self.path, [group.name for group in problem.analysis.groups])
        self._episodes: list[Episode] = []

    def remove_if_empty(self) -> None:
        """Nothing was found, so the same --out can be given again."""
        if self._is_new and not self._episodes:
            shutil.rmtree(self.path / curves.FOLDER)
            for name in (CONFIG, EPISODES):
                (self.path / name).unlink()

    def record(self, episode: Episode, figures: Mapping[str, float]) -> None:
        if episode.episode >= len(self.logged):
            with (self.path / EPISODES).open("a") as log:
                log.write(json.dumps({"format": FORMAT, **asdict(episode)}) + "\n")
                log.flush()
                os.fsync(log.fileno())
        self._episodes.append(episode)
        self._board.record(episode, figures)

    def result(self) -> Result:
        assert self._best is not None
        return Result.of(load_pruned(self._problem.model, self.path), self._best, self.path)

    def deliver(self, result: Result, table: list[Finalist], interrupted: bool) -> None:
        problem, shapes = self._problem, sample_shapes(self._problem.calibration.x)
        self._board.draw("ratios/delivered", result.action_list, len(self._episodes) - 1)
        numbers = {tuple(episode.widths): episode.episode for episode in reversed(self._episodes)}
        finalists = [{"episode": numbers[tuple(entry.origin)], **self._describe(entry)} for entry in table]
        # On other samples than the episodes', the delivered network would differ from them mostly by luck.
        among = problem.episode_exam.score(working_copy(result.model, problem.device))
        best = {
            "format": FORMAT,
            "episode": finalists[0]["episode"],
            "episodes": len(self._episodes),
            "interrupted": interrupted,
            "before": result.before,
            "after": result.after,
            **({"floor": result.floor} if result.floor else {}),
            "as_episode": asdict(table[0].score if problem.evaluate else among),
            "action_list": result.action_list,
            "groups": result.groups,
            "dropped": result.dropped,
            "input": {"shape": shapes[0], "shapes": shapes, **{key: self._config.get(key) for key in PREPARATION}},
            "locked": [{"name": g.name, "width": g.width, "reason": g.lock} for g in problem.analysis.locked],
            "finalists": finalists,
        }
        write_delivery(
            self.path, self._config, best, self._episodes, result.model, problem.model, problem.calibration.x
        )

    def _describe(self, entry: Finalist) -> dict[str, Any]:
        counts = {name: int(cost(entry.widths)) for name, cost in self._problem.analysis.costs.items()}
        row = {
            "widths": entry.widths,
            "merit": entry.objective,
            "reward": entry.reward,
            **asdict(entry.score),
            **counts,
        }
        if entry.timing:
            row |= {"latency": entry.timing.share, "latency_ms": entry.timing.ms}
        return row | ({"within_budget": entry.is_within_budget} if entry.timing or not entry.is_within_budget else {})


def write_delivery(
    path: Path,
    config: Mapping[str, Any],
    best: Mapping[str, Any],
    episodes: list[Episode],
    pruned: nn.Module,
    original: nn.Module,
    example: Inputs,
) -> None:
    """`best.json` goes first and comes last, so a folder that has it is complete, and all of one network."""
    program = program_bytes(pruned, example, {"input": best["input"]})
    report = render_report(path, config, best, episodes, type(original).__name__)
    (path / BEST).unlink(missing_ok=True)
    save_pruned(path / FILE_NAME, pruned, original, {key: best[key] for key in PLAN if key in best})
    atomic_write(path / PROGRAM, program)
    atomic_write(path / REPORT, report)
    atomic_write(path / BEST, to_json(best))


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout that is not installed
            versions[name] = None
    return versions
