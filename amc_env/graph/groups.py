"""Groups: the sets of channels that fill the same tensors in the same way."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from amc_env.graph.tracker import Channels, Tracker


@dataclass(frozen=True)
class Group:
    """Channels that are kept or cut together. It is named after the first layer that writes them."""

    name: str
    width: int
    producers: tuple[str, ...]
    layers: tuple[str, ...]
    lock: str | None = None


@dataclass(frozen=True)
class ChannelMap:
    """Every channel of the network has a number; each group's are a run that begins at `starts[name]`.

    `cuts` says which channels lie along the axes of each parameter and buffer, `values` the same of activations.
    """

    starts: dict[str, int]
    count: int
    cuts: dict[str, tuple[Channels, ...]]
    values: dict[str, Channels]


def find_groups(tracker: Tracker) -> tuple[tuple[Group, ...], ChannelMap]:
    roots = tracker.roots()
    members = _alike_channels(tracker, roots)
    numbers = np.zeros(len(roots), dtype=np.int64)
    group_of = np.zeros(len(roots), dtype=np.int64)
    starts = np.cumsum([0, *map(len, members)])
    for index, channels in enumerate(members):
        numbers[channels] = np.arange(starts[index], starts[index + 1])
        group_of[channels] = index

    def groups_in(ids: np.ndarray) -> list[int]:
        return list(np.unique(group_of[roots[ids]]).tolist())

    producers: dict[int, list[str]] = defaultdict(list)
    layers: dict[int, dict[str, None]] = defaultdict(dict)
    locks: dict[int, str] = {}
    for layer, ids in tracker.producers.items():
        for index in groups_in(ids):
            producers[index].append(layer)
    for tensor, cuts in tracker.cuts.items():
        for index in groups_in(np.concatenate([cut.ids for cut in cuts])):
            layers[index][tensor.rpartition(".")[0] or tensor] = None
    for ids, reason in tracker.locks:
        for index in groups_in(ids):
            locks.setdefault(index, reason)

    groups: dict[str, Group] = {}
    for index, channels in enumerate(members):
        first = producers[index][0]
        name = first if first not in groups else f"{first}@{channels[0] - tracker.producers[first][0]}"
        lock = locks.get(index, "it has one channel" if len(channels) == 1 else None)
        groups[name] = Group(name, len(channels), tuple(producers[index]), tuple(layers[index]), lock)

    def renumber(channels: Channels) -> Channels:
        return Channels(channels.axis, numbers[roots[channels.ids]])

    return tuple(groups.values()), ChannelMap(
        dict(zip(groups, starts.tolist(), strict=False)),
        int(starts[-1]),
        {name: tuple(map(renumber, cuts)) for name, cuts in tracker.cuts.items()},
        {name: renumber(channels) for name, channels in tracker.values.items()},
    )


def _alike_channels(tracker: Tracker, roots: np.ndarray) -> list[np.ndarray]:
    """Partition the channels by how often each occurs in every cut and lock.

    Within a part any channel costs what any other does, so a cost depends on the widths alone.
    """
    parts = np.zeros(len(roots), dtype=np.int64)
    next_part = 1
    occurrences = [cut.ids for cuts in tracker.cuts.values() for cut in cuts] + [ids for ids, _ in tracker.locks]
    for ids in occurrences:
        channels, counts = np.unique(roots[ids], return_counts=True)
        kinds, refined = np.unique(parts[channels] * (len(ids) + 1) + counts, return_inverse=True)
        parts[channels] = next_part + refined
        next_part += len(kinds)
    members = defaultdict(list)
    for channel in np.unique(roots).tolist():
        members[parts[channel]].append(channel)
    return [np.array(channels) for channels in members.values()]
