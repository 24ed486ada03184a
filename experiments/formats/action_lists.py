"""Action list files: `amc export` writes them, and `amc apply` reads exported or hand-written ones."""

import codecs
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from agents.loop.episode import Episode
from agents.run.folder import to_json
from amc_env.analysis.action_list import levels_for
from amc_env.analysis.analyze import Analysis
from amc_env.base.files import FORMAT, check_format
from amc_env.errors import InputError
from amc_env.settings import RecoverySettings
from experiments.cli.flags import STORED_SOURCE
from experiments.formats import sheets

# The settings that an exported file stores beside the ratios, so that `apply` reproduces the same weights.
STORED_SETTINGS = [*STORED_SOURCE, *(setting.name for setting in fields(RecoverySettings))]
COLUMNS = ["rank", "group", "original_width", "width", "preserve_ratio", "reward", "macs", "format", *STORED_SETTINGS]
# This comes last, so that the others keep their places.
COLUMNS += ["objective"]
SYNONYMS = {
    "layer": "group",
    "name": "group",
    "ratio": "preserve_ratio",
    "action": "preserve_ratio",
    "keep": "preserve_ratio",
}
MAX_BYTES = 64 * 2**20
FORMAT_HINT = "give a file from `amc export`, rows of `group,ratio`, or one ratio for each group"


@dataclass(frozen=True)
class Entry:
    """One line of an action list. It gives a preserve ratio, a width (the decision's level), or both."""

    name: str | None
    ratio: Any = None
    width: float | None = None
    original_width: float | None = None


@dataclass(frozen=True)
class ActionList:
    """`settings` are the exporting run's settings, by field name. A hand-written list usually has none."""

    entries: list[Entry]
    settings: dict[str, Any] = field(default_factory=dict)

    def levels(self, analysis: Analysis) -> list[int]:
        if all(entry.name is None and entry.width is None for entry in self.entries):
            return levels_for(analysis, [entry.ratio for entry in self.entries])
        original = {decision.name: decision.size for decision in analysis.decisions + analysis.locked_decisions}
        ratios: dict[str | None, Any] = {}
        for entry in _with_restored_names(self.entries, list(original)):
            if entry.name in ratios:
                raise InputError(f"the action list has {entry.name} twice: keep one line for each group")
            ratios[entry.name] = _ratio(entry, original.get(str(entry.name)))
        return levels_for(analysis, ratios)


def as_json(config: Mapping[str, Any], episodes: Sequence[Episode]) -> str:
    lists = [
        {
            "rank": rank,
            **{key: getattr(e, key) for key in ("episode", "objective", "reward", "macs", "params", "action_list")},
        }
        for rank, e in enumerate(episodes, 1)
    ]
    return to_json(
        {"format": FORMAT, "settings": _stored_settings(config), "groups": config["groups"], "action_lists": lists}
    )


def as_csv(config: Mapping[str, Any], episodes: Sequence[Episode]) -> str:
    """One row per rank and group. The scores, MACs, format and settings appear only in each list's first row."""
    rows = []
    for rank, episode in enumerate(episodes, 1):
        shared = {key: getattr(episode, key) for key in ("reward", "objective", "macs")}
        shared |= {"format": FORMAT, **_stored_settings(config)}
        if "text_column" in shared:
            shared["text_column"] = json.dumps(shared["text_column"], ensure_ascii=False)
        for group, width, ratio in zip(config["groups"], episode.widths, episode.action_list, strict=True):
            row = {
                "rank": rank,
                "group": group["name"],
                "width": width,
                "preserve_ratio": ratio,
                **group,
                **shared,
            }
            rows.append([row.get(column) for column in COLUMNS])
            shared = {}
    return sheets.write([COLUMNS, *rows])


def read_action_list(path: Path, rank: int | None = None) -> ActionList:
    """Read the list with this `rank`, or by default the file's best list."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is not a file of action lists: {FORMAT_HINT}")
    text = _decode(path.read_bytes()).strip()
    try:
        if text.startswith(("{", "[")):
            lists = _from_json(json.loads(text, object_pairs_hook=_reject_duplicate_keys), path)
        else:
            lists = _from_sheet(text, path)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else f"cannot be read ({str(error)[:100]})"
        raise InputError(f"{path} {cause}: {FORMAT_HINT}") from error
    if not lists:
        raise InputError(f"{path} holds no action list: {FORMAT_HINT}")
    if rank is not None and rank not in lists:
        raise InputError(f"{path} has no rank {rank}: give --rank one of {', '.join(map(str, sorted(lists)))}")
    return lists[min(lists) if rank is None else rank]


def _stored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: config[name] for name in STORED_SETTINGS if config.get(name) not in (None, [], ())}
    return {name: value for name, value in given.items() if value is not False}


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {key!r} twice")
    return dict(pairs)


def _from_json(content: Any, path: Path) -> dict[int, ActionList]:
    def number(value: Any) -> Any:
        return sheets.number(value) if isinstance(value, str) else value

    def entry(group: Mapping[str, Any], ratio: Any) -> Entry:
        name = None if group.get("name") is None else str(group["name"])
        return Entry(name, *map(number, (ratio, group.get("width"), group.get("original_width"))))

    if isinstance(content, dict) and "format" in content:
        check_format(int(content["format"]), path)
        content = {key: value for key, value in content.items() if key != "format"}
    if not isinstance(content, dict) or not {"action_list", "action_lists"} & set(content):
        content = {"action_list": content}
    lists = {}
    for position, record in enumerate(content.get("action_lists", [content]), 1):
        ratios = record["action_list"]
        if isinstance(ratios, dict):
            entries = [Entry(name, number(value)) for name, value in ratios.items()]
        else:
            groups = content.get("groups") or [{}] * len(ratios)
            if len(groups) != len(ratios):
                raise ValueError(f"{len(ratios)} ratios for {len(groups)} groups")
            entries = list(map(entry, groups, ratios))
        if entries:
            settings = _stored_settings(content.get("settings", {}))
            lists[int(record.get("rank", position))] = ActionList(entries, settings)
    return lists


def _from_sheet(text: str, path: Path) -> dict[int, ActionList]:
    records = sheets.read_records(text, SYNONYMS, {"group", "preserve_ratio", "width"})
    if records is None:
        records = sheets.read_pairs(text, "group", "preserve_ratio")
    lists: dict[int, ActionList] = {}
    rank = 1
    for line, record in records:
        try:
            numbers = {
                key: sheets.number(record[key]) for key in COLUMNS[:1] + COLUMNS[2:5] + ["format"] if key in record
            }
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}; write a ratio as 0.5 or 50%") from error
        if not {"preserve_ratio", "width"} & set(numbers):
            raise InputError(f"{path}, line {line} has no preserve ratio or width: give one, or remove the line")
        check_format(int(numbers.get("format", FORMAT)), path)
        rank = int(numbers.get("rank", rank))
        action_list = lists.setdefault(rank, ActionList([]))
        sizes = (numbers.get(key) for key in ("width", "original_width"))
        action_list.entries.append(Entry(record.get("group"), numbers.get("preserve_ratio"), *sizes))
        action_list.settings.update(_stored_settings(record))
    return lists


def _with_restored_names(entries: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    """A spreadsheet takes a name such as 1.0 or 1.10 for a number, and saves it as 1 or 1.1."""

    def value(name: str | None) -> float | str | None:
        return sheets.number(name) if name and re.fullmatch(r"\d+([.,]\d+)?", name) else name

    restored, rows_of, names_of = list(entries), defaultdict(list), defaultdict(list)
    for row, entry in enumerate(entries):
        rows_of[value(entry.name)].append(row)
    for name in names:
        names_of[value(name)].append(name)
    for number, rows in rows_of.items():
        given, known = [entries[row].name for row in rows], names_of[number]
        if not known or (len(set(given)) == len(given) and set(given) <= set(known)):
            continue
        if len(known) > len(rows):
            raise InputError(f"the group {given[0]} may be {' or '.join(known)}: save the group column as text")
        if len(known) == len(rows):  # an exported list has them in the network's order
            for row, name in zip(rows, known, strict=True):
                restored[row] = replace(entries[row], name=name)
    return restored


def _ratio(entry: Entry, original: int | None) -> Any:
    """The entry's preserve ratio, checked against its width and the group's `original` width."""
    if entry.name is None:
        raise InputError("a line of the action list names no group: name the group on every line")
    if original is None:  # an unknown name, which `levels_for` reports
        return entry.ratio
    if entry.original_width not in (None, original):
        raise InputError(
            f"the action list gives {entry.name} an original width of {entry.original_width} but it has {original}: "
            "give the --model that the list was made for"
        )
    if entry.width is None:
        return entry.ratio
    if isinstance(entry.ratio, float | int) and abs(entry.ratio * original - entry.width) > max(0.5, 0.005 * original):
        raise InputError(
            f"{entry.name} has width {entry.width:g} of {original} but preserve ratio {entry.ratio:g}: "
            "clear one of the two"
        )
    if entry.width % 1:
        raise InputError(f"the width of {entry.name} is {entry.width}: give a whole number of channels")
    return entry.width / original
