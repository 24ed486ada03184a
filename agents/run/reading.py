"""Reading a run folder, finished or not."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from agents.episodes import Episode, by_reward, distinct
from agents.run.folder import BEST, CONFIG, EPISODES
from amc_env.deploy.files import check_format
from amc_env.errors import InputError


@dataclass(frozen=True)
class Run:
    """`finalists` has the numbers of the refitted episodes, the delivered one first."""

    config: dict[str, Any]
    episodes: list[Episode]
    finalists: list[int]

    def ranking(self) -> list[Episode]:
        """The distinct action lists: the finalists as the refit ranked them, then the rest by reward."""
        refitted = [episode for number in self.finalists for episode in self.episodes if episode.episode == number]
        return distinct(refitted + by_reward(self.episodes))


def read_run(path: Path) -> Run:
    if not (path / CONFIG).is_file() or not (path / EPISODES).is_file():
        raise InputError(f"{path} is not a run folder: give the folder that holds {CONFIG} and {EPISODES}")
    file = path / CONFIG
    try:
        config = _record(file.read_text(), file)
        config["groups"] = [{key: group[key] for key in ("name", "original_width")} for group in config["groups"]]
        file = path / EPISODES
        # What follows the last newline is a line still being written.
        records = [_record(line, file) for line in file.read_text().split("\n")[:-1]]
        episodes = [Episode(**{field.name: record[field.name] for field in fields(Episode)}) for record in records]
        file = path / BEST
        finalists = [row["episode"] for row in _record(file.read_text(), file)["finalists"]] if file.exists() else []
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or search again") from error
    return Run(config, episodes, finalists)


def _record(text: str, file: Path) -> Any:
    record = json.loads(text)
    check_format(record["format"], file)
    return record
