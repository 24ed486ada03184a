"""Groups: the sets of channels whose number is one decision."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from amc_env.graph.tracker import Channels, LayerChannels, Producer, Size, Tracker


@dataclass(frozen=True)
class Group:
    """Channels that are kept or cut together. It is named after the first layer that writes them.

    Its width is always a multiple of `step`, which is above 1 where several parts must keep equal shares.
    """

    name: str
    width: int
    producers: tuple[str, ...]
    layers: tuple[str, ...]
    lock: str | None = None
    step: int = 1


@dataclass(frozen=True)
class ChannelMap:
    """The tracker's findings, with every channel renumbered so that a group's are a run from `starts[name]`.

    `parts` labels, for each channel, the part of its group that it lies in. The other fields are the `Tracker`'s.
    """

    starts: dict[str, int]
    parts: np.ndarray
    mixed: np.ndarray
    cuts: dict[str, dict[int, Channels]]
    values: dict[str, Channels]
    sizes: dict[str, list[Size]]
    layer_channels: dict[str, LayerChannels]
    producers: dict[str, Producer]
    balances: dict[str, list[np.ndarray]]

    @property
    def count(self) -> int:
        return len(self.parts)

    def span(self, group: Group) -> slice:
        return slice(self.starts[group.name], self.starts[group.name] + group.width)


def find_groups(tracker: Tracker) -> tuple[tuple[Group, ...], ChannelMap]:
    roots = tracker.roots()
    parts = _alike_channels(tracker, roots)
    channels = np.unique(roots)
    representatives = _join_balanced(tracker, parts[roots], parts.max(initial=0) + 1)[parts[channels]]
    members: dict[int, list[int]] = defaultdict(list)
    for channel, representative in zip(channels.tolist(), representatives.tolist(), strict=True):
        members[representative].append(channel)
    order = np.array([channel for run in members.values() for channel in run], dtype=np.int64)
    widths = [len(run) for run in members.values()]
    numbers = np.zeros(len(roots), dtype=np.int64)
    numbers[order] = np.arange(len(order))

    found = _renumber(tracker, numbers[roots], parts[order])
    group_of = np.repeat(np.arange(len(widths)), widths)
    starts = np.cumsum([0, *widths]).tolist()

    def groups_in(ids: np.ndarray) -> list[int]:
        return list(np.unique(group_of[ids]).tolist())

    producers: dict[int, list[str]] = defaultdict(list)
    layers: dict[int, dict[str, None]] = defaultdict(dict)
    locks: dict[int, str] = {}
    for layer, producer in found.producers.items():
        for index in groups_in(producer.ids):
            producers[index].append(layer)
    for tensor, cuts in found.cuts.items():
        if tensor in tracker.trace.state:
            for index in groups_in(np.concatenate([cut.ids for cut in cuts.values()])):
                layers[index][tensor.rpartition(".")[0] or tensor] = None
    for ids, reason in tracker.locks:
        for index in groups_in(numbers[roots[ids]]):
            locks.setdefault(index, reason)

    groups = []
    for index in sorted(producers):  # channels that no layer writes are never cut, and need no name
        name, start, width = producers[index][0], starts[index], widths[index]
        if name in found.starts:
            name += f"@{np.flatnonzero(group_of[found.producers[name].ids] == index)[0]}"
        choices = math.gcd(*np.unique(found.parts[start : start + width], return_counts=True)[1].tolist())
        indivisible = (
            "it has one channel" if width == 1 else "its parts must keep equal shares, and no share divides all"
        )
        lock = locks.get(index, indivisible if choices == 1 else None)
        groups.append(Group(name, width, tuple(producers[index]), tuple(layers[index]), lock, width // choices))
        found.starts[name] = start
    return tuple(groups), found


def _alike_channels(tracker: Tracker, roots: np.ndarray) -> np.ndarray:
    """Label the channels by how often each occurs in every cut, lock and piece.

    Within a part any channel costs what any other does, so a cost depends on the widths alone.
    """
    occurrences = [
        *(cut.ids for cuts in tracker.cuts.values() for cut in cuts.values()),
        *(ids for ids, _ in tracker.locks),
        *(piece.ids for pieces in tracker.pieces.values() for piece in pieces),
        *(row for matrices in tracker.balances.values() for rows in matrices for row in rows),
    ]
    parts, next_part = np.zeros(len(roots), dtype=np.int64), 1
    for ids in occurrences:
        channels, counts = np.unique(roots[ids], return_counts=True)
        kinds, refined = np.unique(parts[channels] * (len(ids) + 1) + counts, return_inverse=True)
        parts[channels] = next_part + refined
        next_part += len(kinds)
    return parts


def _join_balanced(tracker: Tracker, part_of: np.ndarray, count: int) -> np.ndarray:
    """For each part, one part of its group. Rows stay equal if all their parts keep the same share."""
    representatives = np.arange(count)
    for matrices in tracker.balances.values():
        for rows in matrices:
            joined = np.unique(representatives[part_of[rows]])
            representatives[np.isin(representatives, joined)] = joined[0]
    return representatives


def _renumber(tracker: Tracker, numbers: np.ndarray, parts: np.ndarray) -> ChannelMap:
    mixed = np.zeros(len(parts), dtype=bool)
    for ids in tracker.mixed:
        mixed[numbers[ids]] = True
    return ChannelMap(
        {},
        parts,
        mixed,
        {n: {a: replace(c, ids=numbers[c.ids]) for a, c in cuts.items()} for n, cuts in tracker.cuts.items() if cuts},
        {name: replace(channels, ids=numbers[channels.ids]) for name, channels in tracker.values.items()},
        {name: [replace(size, ids=numbers[size.ids]) for size in sizes] for name, sizes in tracker.sizes.items()},
        {
            name: LayerChannels(numbers[s.inputs], numbers[s.outputs], s.groups)
            for name, s in tracker.layer_channels.items()
        },
        {name: replace(producer, ids=numbers[producer.ids]) for name, producer in tracker.producers.items()},
        {name: [numbers[rows] for rows in matrices] for name, matrices in tracker.balances.items()},
    )
