"""Turns the tracker's constraints into groups: the sets of channels whose width is one decision.

1. Tied ids become one channel.
2. Interchangeable channels form a *part*: they occur equally often in the same tensors, locks and balances.
3. Parts that a balance connects form one group, in which every part keeps the same share of its channels. Any other
   part is a group by itself.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from amc_env.graph.tracker import Channels, LayerChannels, Producer, Product, SizeArgument, Tracker


@dataclass(frozen=True)
class Group:
    """Channels that are kept or cut together. The group is named after the first layer that produces them.

    `producers` are the layers that create the channels, and `layers` all modules whose tensors narrow with them. `lock`
    is the reason why the group cannot be cut, if there is one. The width must stay a multiple of `step`, which is above
    1 if the group has several parts that must keep the same share, such as the groups of a convolution. With
    `has_heads`, each of its channels is an attention head, or the heads that share one key.
    """

    name: str
    width: int
    producers: tuple[str, ...]
    layers: tuple[str, ...]
    lock: str | None = None
    step: int = 1
    has_heads: bool = False


@dataclass(frozen=True)
class ChannelMap:
    """The `Tracker`'s records, renumbered so that tied ids are equal and each group's ids are consecutive.

    `starts` has each group's first id, by the group's name. `parts` and `mixed` are indexed by id: the label of the
    channel's part, and whether it shares a statistic with other channels. The other fields are as in `Tracker`.
    `attributes` has the channels whose number a module holds in an attribute, by (module, attribute).
    """

    starts: dict[str, int]
    parts: np.ndarray
    mixed: np.ndarray
    cuts: dict[str, dict[int, Channels]]
    values: dict[str, Channels]
    sizes: dict[str, list[SizeArgument]]
    layer_channels: dict[str, LayerChannels]
    producers: dict[str, Producer]
    balances: dict[str, list[np.ndarray]]
    products: dict[str, Product]
    attributes: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.parts)

    def span(self, group: Group) -> slice:
        """The range of the group's channel ids."""
        return slice(self.starts[group.name], self.starts[group.name] + group.width)

    def occurs_in(self, group: Group, ids: np.ndarray) -> bool:
        """Whether any of `ids` is a channel of the group."""
        span = self.span(group)
        return bool(((ids >= span.start) & (ids < span.stop)).any())

    def layer_width(self, group: Group) -> int:
        """How many outputs of its first layer the group holds. Tied channels count once in `group.width`."""
        ids, span = self.producers[group.producers[0]].ids, self.span(group)
        return int(((ids >= span.start) & (ids < span.stop)).sum())


def find_groups(tracker: Tracker) -> tuple[tuple[Group, ...], ChannelMap]:
    """All groups, locked or not, in the order in which their channels were created."""
    roots = tracker.roots()
    parts = _label_parts(tracker, roots)
    channels = np.unique(roots)
    representatives = _merge_balanced_parts(tracker, parts[roots], parts.max(initial=0) + 1)[parts[channels]]
    members: dict[int, list[int]] = defaultdict(list)
    for channel, representative in zip(channels.tolist(), representatives.tolist(), strict=True):
        members[representative].append(channel)
    order = np.array([channel for member_ids in members.values() for channel in member_ids], dtype=np.int64)
    widths = [len(member_ids) for member_ids in members.values()]
    new_ids = np.zeros(len(roots), dtype=np.int64)
    new_ids[order] = np.arange(len(order))

    channel_map = _renumber(tracker, new_ids[roots], parts[order])
    group_of = np.repeat(np.arange(len(widths)), widths)
    starts = np.cumsum([0, *widths]).tolist()

    def groups_in(ids: np.ndarray) -> list[int]:
        return list(np.unique(group_of[ids]).tolist())

    producers: dict[int, list[str]] = defaultdict(list)
    layers: dict[int, dict[str, None]] = defaultdict(dict)
    locks: dict[int, str] = {}
    for layer, producer in channel_map.producers.items():
        for index in groups_in(producer.ids):
            producers[index].append(layer)
    for tensor, cuts in channel_map.cuts.items():
        if tensor in tracker.trace.state:
            for index in groups_in(np.concatenate([cut.ids for cut in cuts.values()])):
                layers[index][tensor.rpartition(".")[0] or tensor] = None
    for ids, reason in tracker.locks:
        for index in groups_in(new_ids[roots[ids]]):
            locks.setdefault(index, reason)

    with_heads = {index for product in channel_map.products.values() for index in groups_in(product.ids)}
    groups = []
    for index in sorted(producers):  # channels without a producer are never cut, and form no group
        name, start, width = producers[index][0], starts[index], widths[index]
        if name in channel_map.starts:  # the layer produces several groups: append this one's first output index
            name += f"@{np.flatnonzero(group_of[channel_map.producers[name].ids] == index)[0]}"
        units = math.gcd(*np.unique(channel_map.parts[start : start + width], return_counts=True)[1].tolist())
        indivisible = (
            "it has one channel"
            if width == 1
            else "its parts must keep equal shares, but their widths have no common factor"
        )
        lock = locks.get(index, indivisible if units == 1 else None)
        names = tuple(producers[index]), tuple(layers[index])
        groups.append(Group(name, width, *names, lock, width // units, index in with_heads))
        channel_map.starts[name] = start
    return tuple(groups), channel_map


def _label_parts(tracker: Tracker, roots: np.ndarray) -> np.ndarray:
    """A part label for each root id, by partition refinement.

    Two channels get the same label if they occur equally often in every cut, lock, piece and balanced row. So all
    channels of a part cost the same, and a cost depends on the widths alone, not on which channels are kept.
    """
    occurrences = [
        *(cut.ids for cuts in tracker.cuts.values() for cut in cuts.values()),
        *(ids for ids, _ in tracker.locks),
        *tracker.boundaries,
        *(piece.ids for pieces in tracker.pieces.values() for piece in pieces),
        *(row for matrices in tracker.balances.values() for rows in matrices for row in rows),
    ]
    parts, next_part = np.zeros(len(roots), dtype=np.int64), 1
    for ids in occurrences:
        channels, counts = np.unique(roots[ids], return_counts=True)
        labels, refined = np.unique(parts[channels] * (len(ids) + 1) + counts, return_inverse=True)
        parts[channels] = next_part + refined
        next_part += len(labels)
    return parts


def _merge_balanced_parts(tracker: Tracker, part_of: np.ndarray, count: int) -> np.ndarray:
    """For each of the `count` part labels, the label that represents its group. `part_of` maps ids to labels.

    All parts in one balance are merged, because its rows stay equal if each of those parts keeps the same share.
    """
    representatives = np.arange(count)
    for matrices in tracker.balances.values():
        for rows in matrices:
            joined = np.unique(representatives[part_of[rows]])
            representatives[np.isin(representatives, joined)] = joined[0]
    return representatives


def _renumber(tracker: Tracker, new_ids: np.ndarray, parts: np.ndarray) -> ChannelMap:
    mixed = np.zeros(len(parts), dtype=bool)
    for ids in tracker.mixed:
        mixed[new_ids[ids]] = True
    return ChannelMap(
        {},
        parts,
        mixed,
        {n: {a: replace(c, ids=new_ids[c.ids]) for a, c in cuts.items()} for n, cuts in tracker.cuts.items() if cuts},
        {name: replace(channels, ids=new_ids[channels.ids]) for name, channels in tracker.values.items()},
        {name: [replace(size, ids=new_ids[size.ids]) for size in sizes] for name, sizes in tracker.sizes.items()},
        {
            name: LayerChannels(new_ids[s.inputs], new_ids[s.outputs], s.groups)
            for name, s in tracker.layer_channels.items()
        },
        {name: replace(producer, ids=new_ids[producer.ids]) for name, producer in tracker.producers.items()},
        {name: [new_ids[rows] for rows in matrices] for name, matrices in tracker.balances.items()},
        {name: replace(product, ids=new_ids[product.ids]) for name, product in tracker.products.items()},
    )
