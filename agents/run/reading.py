"""Reading a run folder, finished or not."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from agents.episodes import Episode, by_reward, distinct
from agents.run.folder import BEST, CONFIG, EPISODES
from amc_env.deploy.files import check_format
from amc_env.errors import InputError


@dataclass(frozen=True)
class Run:
    """`finalists` are the refitted episodes, the delivered one first."""

    config: dict[str, Any]
    episodes: list[Episode]
    finalists: list[Episode]

    def ranking(self) -> list[Episode]:
        """The distinct action lists: the finalists as the refit ranked them, then the rest by reward."""
        return distinct(self.finalists + by_reward(self.episodes))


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
        episodes = [
            Episode(**{f.name: record[f.name] for f in fields(Episode) if f.name in record}) for record in records
        ]
        file = path / BEST
        rows = _record(file.read_text(), file)["finalists"] if file.exists() else []
        numbered = {episode.episode: episode for episode in episodes}
        finalists = [_refitted(numbered[row["episode"]], row, config) for row in rows if row["episode"] in numbered]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: restore it from a copy, or search again") from error
    return Run(config, episodes, finalists)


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
