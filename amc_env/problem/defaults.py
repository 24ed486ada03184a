"""Default sample and episode counts, scaled to the network's cost so that a search ends in minutes."""

import math
from dataclasses import dataclass, replace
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
# A transformer's calibration and its validation each get as many samples as this much work allows.
TRANSFORMER_MACS = 1600 * 10**9
MIN_CALIBRATION_TOKENS, PROXY_TOKENS = 24_000, 3072
MIN_LABELLED = 256
# A transformer's error comes from a few samples, and on a hundred its noise exceeds the differences between plans. So
# an episode gets a third of the validation's work, for up to this many samples.
TRANSFORMER_EPISODE_SAMPLES = 320
# Where every token has an output, as in a language model, samples are counted in tokens.
VALIDATION_TOKENS, EPISODE_TOKENS, PROBE_TOKENS = 8192, 2048, 1024
# A transformer's distillation sees this many tokens, as far as this much work allows.
DISTILL_TOKENS, TRANSFORMER_DISTILL_MACS = 2**18, 4 * DISTILL_MACS
# With more decisions than this, the probes take so long that the least of `DISTILL_SAMPLES` falls in proportion.
SHALLOW_DECISIONS = 16
# A language model learns from every token of a sample, so it needs fewer samples.
LANGUAGE_DISTILL_MACS, MIN_LANGUAGE_SAMPLES = 2 * DISTILL_MACS, 64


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

    @classmethod
    def of(cls, analysis: Analysis, is_language_model: bool) -> Self:
        defaults, tokens = cls.for_network(analysis.macs, len(analysis.decisions)), attended_tokens(analysis)
        if not tokens:
            return defaults
        # A transformer's layers are wide, and it gives them few rows for each sample.
        defaults = replace(defaults, proxy_samples=_clip(PROXY_TOKENS // tokens, 4, 128))
        if not is_language_model:
            samples = max(defaults.episode_samples, _clip(2 * MAX_EPISODE_MACS // analysis.macs, 64, 128))
            more = _clip(TRANSFORMER_MACS // 3 // analysis.macs, samples, max(samples, TRANSFORMER_EPISODE_SAMPLES))
            return replace(defaults, episode_samples=more, probe_samples=max(defaults.probe_samples, samples // 2))
        counts = (max(total // tokens, 2) for total in (EPISODE_TOKENS, PROBE_TOKENS))
        return replace(defaults, episode_samples=next(counts), probe_samples=next(counts))


def attended_tokens(analysis: Analysis) -> int:
    """The number of tokens in a sample of a transformer, or 0 for a network without attention."""
    program = analysis.program
    layers = (layer for group in program.groups if group.has_heads for layer in program.consumers(group))
    return max((layer.positions for layer in layers), default=0)


def sample_limits(analysis: Analysis, has_labels: bool) -> tuple[int, int] | None:
    """The most calibration and validation samples that a transformer gets by default. None for other networks."""
    if not (tokens := attended_tokens(analysis)):
        return None
    affordable = TRANSFORMER_MACS // max(analysis.macs, 1)
    calibration = max(affordable, math.ceil(MIN_CALIBRATION_TOKENS / tokens))
    if has_labels:
        return calibration, max(affordable, MIN_LABELLED)
    return calibration, max(affordable // 4, math.ceil(VALIDATION_TOKENS / tokens), 16)


def distill_samples(analysis: Analysis, available: int, is_language_model: bool) -> int:
    """The default of `--distill-samples`, for training data of `available` samples."""
    work = analysis.macs + MACS_PER_BYTE * analysis.program.total_sample_bytes()
    count = _clip(DISTILL_MACS // work, *DISTILL_SAMPLES)
    if tokens := attended_tokens(analysis):
        least = DISTILL_SAMPLES[0] * SHALLOW_DECISIONS // max(len(analysis.decisions), SHALLOW_DECISIONS)
        most = _clip(TRANSFORMER_DISTILL_MACS // work, least, DISTILL_SAMPLES[1])
        count = _clip(DISTILL_TOKENS // tokens, DISTILL_MACS // work, most)
    if is_language_model:
        count = min(count, max(LANGUAGE_DISTILL_MACS // work, MIN_LANGUAGE_SAMPLES))
    return min(count, MAX_REPEATS * available)


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)
