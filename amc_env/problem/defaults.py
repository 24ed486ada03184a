"""How much a search does by default: more for many groups, less for a heavy network, so that it ends in minutes."""

from dataclasses import dataclass

# The work, in MACs of the original, that an episode's scoring would like, and the most that it gets.
WANTED_EPISODE_MACS = 16 * 10**9
MAX_EPISODE_MACS = 100 * 10**9
SEARCH_MACS = 5200 * 10**9


@dataclass(frozen=True)
class Defaults:
    episode_images: int
    matching_images: int
    probe_images: int
    episodes: int

    @classmethod
    def for_network(cls, macs: int, groups: int) -> "Defaults":
        macs = max(macs, 1)
        images = min(_within(WANTED_EPISODE_MACS // macs, 256, 1000), max(MAX_EPISODE_MACS // macs, 64))
        return cls(
            episode_images=images,
            matching_images=_within(images // 4, 24, 64),
            probe_images=_within(images // 2, 32, 128),
            episodes=_within(min(SEARCH_MACS // (images * macs), 48 + 2 * groups), 24, 80),
        )


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
