"""Default sample and episode counts, scaled to the network's cost so that a search ends in minutes."""

from dataclasses import dataclass
from typing import Self

from amc_env.analysis.analyze import Analysis

# Work is counted as samples times the unpruned network's MACs. An episode is scored on as many samples as this much
# work allows, from 256 to 1000.
EPISODE_MACS = 16 * 10**9
# If 256 samples would take more work than this, an episode gets fewer, but at least 64.
MAX_EPISODE_MACS = 100 * 10**9
# A search gets as many episodes as this much work allows, up to 48 + 2 * decisions, and always from 24 to 80.
SEARCH_MACS = 5200 * 10**9
# A distillation sees as many samples as this much work allows, within `DISTILL_SAMPLES`. Training is often limited by
# memory rather than arithmetic, so here each byte of a sample's activations counts as `MACS_PER_BYTE`.
DISTILL_MACS = 4600 * 10**9
MACS_PER_BYTE = 20
DISTILL_SAMPLES = 1024, 32_768
# It sees each sample at most this many times.
MAX_REPEATS = 32


@dataclass(frozen=True)
class Defaults:
    """The default counts for one network.

    `episode_samples` validation samples score an episode, and `probe_samples` measure a sensitivity. The proxy refit is
    fitted on `proxy_samples` calibration samples. A search runs `episodes` episodes.
    """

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


def distill_samples(analysis: Analysis, available: int) -> int:
    """The default of `--distill-samples`, for training data of `available` samples."""
    work = analysis.macs + MACS_PER_BYTE * analysis.program.total_sample_bytes()
    return min(_clip(DISTILL_MACS // work, *DISTILL_SAMPLES), MAX_REPEATS * available)


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
