"""Reading a run folder, finished or not."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from agents.loop.rollout import Episode, by_reward, distinct
from agents.run.layout import BEST, CONFIG, EPISODES
from amc_env.base.files import check_format
from amc_env.errors import InputError


@dataclass(frozen=True)
class Run:
    """`finalists` are the refitted episodes, the delivered one first. `best` is `best.json`, once there is one."""

    path: Path
    config: dict[str, Any]
    best: dict[str, Any] | None
    episodes: list[Episode]
    finalists: list[Episode]

    def ranking(self) -> list[Episode]:
        """The distinct action lists: the finalists as the refit ranked them, then the rest by reward."""
        return distinct(self.finalists + by_reward(self.episodes))


def read_config(path: Path) -> dict[str, Any]:
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} is not a run folder: give the folder that holds {CONFIG} and {EPISODES}")
    with _reading(path / CONFIG) as file:
        config: dict[str, Any] = _record(file.read_text(), file)
        config["groups"] = [{key: group[key] for key in ("name", "original_width")} for group in config["groups"]]
    return config


def read_run(path: Path) -> Run:
    config = read_config(path)
    if config.get("sweep"):
        points = sorted(point.parent.name for point in path.glob(f"*/{CONFIG}"))
        raise InputError(f"{path} is a sweep: give the run of one of its budgets ({', '.join(points) or 'none yet'})")
    with _reading(path / EPISODES) as file:
        # What follows the last newline is a line still being written.
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        records = [_record(line.decode(), file) for line in lines]
        episodes = [Episode(**{f.name: row[f.name] for f in fields(Episode) if f.name in row}) for row in records]
    with _reading(path / BEST) as file:
        best = _record(file.read_text(), file) if file.exists() else None
        numbered, rows = {episode.episode: episode for episode in episodes}, best["finalists"] if best else []
        finalists = [_refitted(numbered[row["episode"]], row, config) for row in rows if row["episode"] in numbered]
    return Run(path, config, best, episodes, finalists)


@contextmanager
def _reading(file: Path) -> Iterator[Path]:
    try:
        yield file
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or search again") from error


def _refitted(episode: Episode, row: dict[str, Any], config: dict[str, Any]) -> Episode:
    """A finalist that was tightened has other widths than its episode."""
    if row["widths"] == episode.widths:
        return episode
    ratios = [width / group["original_width"] for width, group in zip(row["widths"], config["groups"], strict=True)]
    return replace(episode, action_list=ratios, **{key: row[key] for key in ("widths", "reward", "macs", "params")})


def _record(text: str, file: Path) -> Any:
    record = json.loads(text)
    check_format(record["format"], file)
    return record
