"""Reading a run folder, finished or not."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agents.loop.episode import Episode, best_first, distinct
from agents.run.layout import BEST, CONFIG, EPISODES
from amc_env.base.files import check_format
from amc_env.errors import InputError
from amc_env.reward import Reward


@dataclass(frozen=True)
class Run:
    """A run folder's content. `best` is `best.json`, or None if the run has no result yet.

    `candidates` holds the candidates as episodes, from best to worst. The first is the run's result.
    """

    path: Path
    config: dict[str, Any]
    best: dict[str, Any] | None
    episodes: list[Episode]
    candidates: list[Episode]

    def ranking(self) -> list[Episode]:
        """The distinct action lists: the candidates as the full refit ranked them, then the rest by objective."""
        return distinct(self.candidates + best_first(self.episodes))


def read_config(path: Path) -> dict[str, Any]:
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} is not a run folder: give the folder that holds {CONFIG} and {EPISODES}")
    with _reading(path / CONFIG) as file:
        config: dict[str, Any] = _parse_record(file.read_text(), file)
        config["groups"] = [{key: group[key] for key in ("name", "original_width")} for group in config["groups"]]
    return config


def read_run(path: Path, config: dict[str, Any] | None = None) -> Run:
    """`config` takes the place of the stored one."""
    config = config or read_config(path)
    if config.get("sweep"):
        budgets = sorted(file.parent.name for file in path.glob(f"*/{CONFIG}"))
        raise InputError(f"{path} is a sweep: give the run of one of its budgets ({', '.join(budgets) or 'none yet'})")
    with _reading(path / EPISODES) as file:
        # What follows the last newline is a line still being written.
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        records = [_parse_record(line.decode(), file) for line in lines]
        episodes = [Episode.from_record(_with_objective(record, config)) for record in records]
    with _reading(path / BEST) as file:
        best = _parse_record(file.read_text(), file) if file.exists() else None
        numbered, rows = {episode.episode: episode for episode in episodes}, best["finalists"] if best else []
        candidates = [_as_episode(numbered[row["episode"]], row, config) for row in rows if row["episode"] in numbered]
    return Run(path, config, best, episodes, candidates)


@contextmanager
def _reading(file: Path) -> Iterator[Path]:
    try:
        yield file
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or search again") from error


def _with_objective(record: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """An older release logged no objective. Until its run is resumed, it ranks by reward, as that release did."""
    if "objective" in record:
        return record
    if "scored_samples" not in config:
        return record | {"objective": record["reward"]}
    reward = Reward(config["reward"], is_user_metric=bool(config.get("metric")))
    return record | {"objective": reward.objective(record, config["scored_samples"])}


def _as_episode(episode: Episode, row: dict[str, Any], config: dict[str, Any]) -> Episode:
    """The candidate in `row` as an episode. Its levels may have been changed by a latency budget or `--max-drop`."""
    if row["widths"] == episode.widths:
        return episode
    ratios = [level / group["original_width"] for level, group in zip(row["widths"], config["groups"], strict=True)]
    stored = {key: row[key] for key in ("widths", "reward", "macs", "params")}
    return replace(episode, action_list=ratios, objective=row["merit"], **stored)


def _parse_record(text: str, file: Path) -> Any:
    record = json.loads(text)
    check_format(record["format"], file)
    return record
