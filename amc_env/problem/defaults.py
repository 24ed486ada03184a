"""Default sample and episode counts, scaled to the network's cost so that a search ends in minutes."""

from dataclasses import dataclass
from typing import Self

# Amounts of work, in MACs of the unpruned network: the usual and the maximum for one episode, and one search's total.
EPISODE_MACS = 16 * 10**9
MAX_EPISODE_MACS = 100 * 10**9
SEARCH_MACS = 5200 * 10**9


@dataclass(frozen=True)
class Defaults:
    """The samples that score an episode, that the proxy refit uses, and that score a probe; and the episodes."""

    episode_samples: int
    proxy_samples: int
    probe_samples: int
    episodes: int

    @classmethod
    def for_network(cls, macs: int, decisions: int) -> Self:
        macs = max(macs, 1)
        samples = min(_clip(EPISODE_MACS // macs, 256, 1000), max(MAX_EPISODE_MACS // macs, 64))
        return cls(
            episode_samples=samples,
            proxy_samples=_clip(samples // 4, 24, 64),
            probe_samples=_clip(samples // 2, 32, 128),
            episodes=_clip(min(SEARCH_MACS // (samples * macs), 48 + 2 * decisions), 24, 80),
        )


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
