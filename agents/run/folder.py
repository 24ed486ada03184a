"""Writing a run folder, new or resumed."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from agents.loop.episode import Episode
from agents.run.layout import BEST, CONFIG, DISTILLATION, EPISODES, REPORT, to_json
from agents.run.location import RunLocation
from agents.run.reading import read_run
from agents.run.report import render_report
from agents.run.resuming import check_episodes
from agents.run.tensorboard_logger import TensorBoardLogger
from agents.selection.candidates import Candidate
from agents.selection.result import Result
from amc_env.base import event_file
from amc_env.base.files import FORMAT, atomic_write
from amc_env.base.folders import locked
from amc_env.data.batch import Batch
from amc_env.deploy.programs import PROGRAM, SAMPLES, program_files, samples_bytes
from amc_env.deploy.pt2 import check_opens, opens
from amc_env.deploy.weights import FILE_NAME, load_pruned, save_pruned
from amc_env.errors import ChangedResultWarning, TraceError
from amc_env.evaluation.metrics import Score
from amc_env.problem.setup import Setup
from amc_env.surgery.plan import Plan

PREPROCESSING_KEYS = ("mean", "std", "resize")
# The entries of `best.json` that `pruned.safetensors` repeats.
PLAN_KEYS = ("action_list", "groups", "dropped", "input")


@contextlib.contextmanager
def open_run(location: RunLocation | None, setup: Setup, episodes: int) -> Iterator["RunFolder | None"]:
    if location is None:
        yield None
        return
    with locked(location.path):
        folder = RunFolder(location, setup, episodes)
        try:
            yield folder
        except Exception as error:
            if not isinstance(error, OSError):  # after a full disk, the run can be resumed
                folder.remove_if_empty()
            raise


class RunFolder:
    """An open run. `logged` are the episodes that it already held.

    When a finished run is extended, its earlier result is the `incumbent`, which competes with the new candidates. It
    is stored in `config.json` under "defending", as the `widths` of that result and of its `origin` episode.
    """

    def __init__(self, location: RunLocation, setup: Setup, episodes: int) -> None:
        self.path, self._setup = location.path, setup
        self._config, stored = location.configs(setup)
        run, self._is_new = stored and read_run(self.path, self._config), stored is None
        self.logged, self._best = (run.episodes, run.best) if run else ([], None)
        check_episodes(self.path, len(self.logged), episodes)
        complete = self._best if self._best and not self._best["interrupted"] else None
        # Without --episodes, a complete run may have stopped early.
        wanted = self._config.get("episodes")
        self.is_finished = complete is not None and wanted in (None, complete.get("episodes", len(self.logged)))
        self.incumbent: dict[str, list[int]] | None = self._config.get("defending")
        if self.is_finished:
            return
        if complete:
            levels, origin = [group["width"] for group in complete["groups"]], self.logged[complete["episode"]]
            self.incumbent = self._config["defending"] = {"widths": levels, "origin": origin.widths}
            # An older `best.json` has no episode count, so `is_finished` uses the log's length. Store the count before
            # the log grows, or an extension that is killed after its last episode would look finished.
            if "episodes" not in complete:
                atomic_write(self.path / BEST, to_json(complete | {"episodes": len(self.logged)}))
        atomic_write(self.path / CONFIG, to_json(self._config))
        with (self.path / EPISODES).open("a+b") as log:  # drop a last line that was only partly written
            log.seek(0)
            log.truncate(log.read().rfind(b"\n") + 1)
        self._logger = TensorBoardLogger(self.path, [decision.name for decision in setup.analysis.decisions])
        self._episodes: list[Episode] = []

    def remove_if_empty(self) -> None:
        """Delete a new run that has no episodes, so that the same --out can be given again."""
        if self._is_new and not self._episodes:
            shutil.rmtree(self.path / event_file.FOLDER)
            for name in (CONFIG, EPISODES):
                (self.path / name).unlink()

    def record(self, episode: Episode, metrics: Mapping[str, float]) -> None:
        if episode.episode >= len(self.logged):
            with (self.path / EPISODES).open("a") as log:
                log.write(json.dumps({"format": FORMAT, **asdict(episode)}) + "\n")
                log.flush()
                os.fsync(log.fileno())
        self._episodes.append(episode)
        self._logger.record(episode, metrics)

    def checkpoint(self, plan: Plan) -> Path:
        return self.path / DISTILLATION.format(plan=plan.digest().hex()[:8])

    def stored_result(self) -> Result:
        """The finished run's result. A program that is missing or damaged is written again."""
        assert self._best is not None
        pruned = load_pruned(self._setup.model, self.path)
        if not has_programs(self.path, self._best):
            write_programs(self.path, self._best, pruned, self._setup.example)
        return Result.of(pruned, self._best, self.path)

    def save_result(self, result: Result, ranked: Sequence[Candidate], interrupted: bool) -> list[str]:
        """Returns the names of the programs written."""
        setup, shapes = self._setup, self._setup.example.sample_shapes
        self._logger.draw("ratios/delivered", result.action_list, len(self._episodes) - 1)
        numbers = {tuple(episode.widths): episode.episode for episode in reversed(self._episodes)}
        candidates = [{"episode": numbers[tuple(each.origin)], **self._describe(each)} for each in ranked]
        # The report plots the result among the episodes, so it is scored on their samples.
        as_episode = Score(result.after["validation_accuracy"], result.after["divergence"])
        if not setup.user_metric:
            as_episode = setup.splits.episode.score_module(result.model, setup.device)
        preprocessing = {key: self._config.get(key) for key in PREPROCESSING_KEYS}
        preprocessing |= {"no_transform_input": True} if self._config.get("no_transform_input") else {}
        best = {
            "format": FORMAT,
            "episode": candidates[0]["episode"],
            "episodes": len(self._episodes),
            "interrupted": interrupted,
            "before": result.before,
            "after": result.after,
            **({"floor": result.floor} if result.floor else {}),
            "as_episode": asdict(as_episode),
            "action_list": result.action_list,
            "groups": result.groups,
            "dropped": result.dropped,
            "input": {"shape": shapes[0], "shapes": shapes, **preprocessing},
            "locked": setup.analysis.locks(),
            **({"parts": result.parts, "parts_reason": setup.analysis.scope.reason} if result.parts else {}),
            "finalists": candidates,
        }
        programs = write_result(self.path, self._config, best, self._episodes, result.model, setup.model, setup.example)
        if not interrupted:
            for checkpoint in self.path.glob(DISTILLATION.format(plan="*")):
                checkpoint.unlink()
        return programs

    def _describe(self, candidate: Candidate) -> dict[str, Any]:
        """An entry of "finalists" in `best.json`, where the objective has the key "merit"."""
        row = {"widths": candidate.levels, "merit": candidate.objective, "reward": candidate.reward}
        row |= asdict(candidate.score)
        row |= {name: int(cost(candidate.levels)) for name, cost in self._setup.analysis.costs.items()}
        if candidate.timing:
            row |= {"latency": candidate.timing.share, "latency_ms": candidate.timing.ms}
        if candidate.timing or not candidate.is_within_budget:
            row["within_budget"] = candidate.is_within_budget
        return row


def write_result(
    path: Path,
    config: Mapping[str, Any],
    best: Mapping[str, Any],
    episodes: list[Episode],
    pruned: nn.Module,
    original: nn.Module,
    example: Batch,
) -> list[str]:
    """Delete `best.json` first and write it last, so that its presence marks a complete set of result files.

    A run that Ctrl-C stopped has them too, with "interrupted" set in `best.json`. Returns the programs' names.
    """
    programs = _programs(best, pruned, example)
    best = {**best, "programs": list(programs)}
    report = render_report(path, config, best, episodes, type(original).__name__)
    (path / BEST).unlink(missing_ok=True)
    save_pruned(path / FILE_NAME, pruned, original, {key: best[key] for key in PLAN_KEYS if key in best})
    for name, content in programs.items():
        atomic_write(path / name, content)
    if PROGRAM in programs:
        atomic_write(path / SAMPLES, samples_bytes(example))
    atomic_write(path / REPORT, report)
    atomic_write(path / BEST, to_json(best))
    return list(programs)


def has_programs(path: Path, best: Mapping[str, Any]) -> bool:
    return all(opens(path / Path(name).name) for name in best.get("programs", [PROGRAM]))


def write_programs(path: Path, best: Mapping[str, Any], pruned: nn.Module, example: Batch) -> None:
    for name, content in _programs(best, pruned, example).items():
        atomic_write(path / name, content)


def _programs(best: Mapping[str, Any], pruned: nn.Module, example: Batch) -> dict[str, bytes]:
    """The run's `.pt2` files. One that does not open is left out, so that the weights are not lost with it."""
    parts, try_whole = best.get("parts", []), not best.get("parts_reason")
    programs = program_files(pruned, example, {"input": best["input"]}, parts, try_whole)
    for name in list(programs):
        try:
            check_opens(programs[name])
        except TraceError as error:
            del programs[name]
            warnings.warn(
                f"{name} is not written, because {error}: use load_pruned", ChangedResultWarning, stacklevel=1
            )
    return programs
