"""`ChannelScale`: compares an output channel by channel, and most closely where the original responds."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from amc_env.base.devices import to_device_of

# Of a larger output, only as many positions are compared as give this many values for each sample.
MAX_VALUES = 8192
# More channels than this are a vocabulary or an embedding, whose channels share one scale.
MAX_CHANNELS = 1024
# A channel's variance cannot be estimated from fewer values than this.
MIN_VALUES = 16
# A channel's variance is raised by this share of a typical channel's, so that one that never responds adds no noise.
VARIANCE_FLOOR = 0.01
# In the loss, the weight of a position at which the original does not respond.
BACKGROUND = 0.1


@dataclass(frozen=True, eq=False)
class ChannelScale:
    """The `axis` of an output's channels, and each channel's `mean` and `deviation` in the original, as columns.

    Errors are measured in `unit`, the deviation between samples at one position. It leaves out what the position alone
    determines, such as the cell's centre in a box's coordinates.
    """

    axis: int
    mean: Tensor
    deviation: Tensor
    unit: Tensor

    @classmethod
    def for_output(cls, output: Tensor, samples: int, axis: int | None = None) -> Self | None:
        """An unfitted scale, or None if the output has too many channels, or too few values in `samples` samples."""
        output = output[:, None] if output.ndim == 1 else output
        axis = axis or _channel_axis(output.float())
        channels = output.shape[axis]
        if not 0 < channels <= MAX_CHANNELS or samples * output[0].numel() < MIN_VALUES * channels:
            return None
        return cls(axis, torch.zeros(channels, 1), torch.ones(channels, 1), torch.ones(channels, 1))

    def by_channel(self, output: Tensor) -> Tensor:
        """The output as samples x channels x positions."""
        moved = output if output.ndim == 1 else output.movedim(self.axis, 1)
        return moved.reshape(len(output), len(self.mean), -1).float()

    def rows(self, output: Tensor) -> Tensor:
        """The compared values, as samples x values: every channel at a fixed sample of the positions."""
        values, count = self.by_channel(output), MAX_VALUES // len(self.mean)
        if values.shape[2] > count:
            values = values[..., to_device_of(fixed_sample(values.shape[2], count), values)]
        return values.flatten(1)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (len(self.mean), -1))

    def fitted(self, reference: Tensor) -> Self:
        """With the statistics of the original's `rows`."""
        values = self.from_rows(reference)
        variance, mean = torch.var_mean(values, (0, 2), correction=0)
        between_samples = values.var(0, correction=0).mean(1) if len(values) >= MIN_VALUES else variance
        is_probability = (values.amin((0, 2)) > 0) & (values.amax((0, 2)) <= 1) & (variance > 0)
        deviation, unit = (_with_floor(each, mean, is_probability).sqrt() for each in (variance, between_samples))
        return replace(self, mean=mean[:, None], deviation=deviation[:, None], unit=unit[:, None])

    def error(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """A weighted mean of ((ours - theirs) / unit)^2. Both are samples x channels x positions.

        With r the `_response` of the larger of the two values, the weight is (1 + r^2) (1 + sqrt(mean of r^2 over the
        position's channels)). So a detector's few cells with an object, whether missed or invented, outweigh its many
        empty ones. The sum is divided by that of the original's own weights.
        """

        def weights(values: Tensor) -> Tensor:
            squares = self._response(values).square()
            return (1 + squares) * (1 + squares.mean(1, keepdim=True).sqrt())

        return (weights(torch.maximum(ours, theirs)) * self._squares(ours, theirs)).sum() / weights(theirs).sum()

    def loss(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """As `error`, but with one weight for all of a position's channels, from the original's mean squared response.

        Trained on the weights of `error`, a network raises its scores wherever it is unsure.
        """
        weights = BACKGROUND + self._response(theirs).square().mean(1, keepdim=True)
        return (weights * self._squares(ours, theirs)).mean() / weights.mean()

    def _squares(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return ((ours - theirs) / to_device_of(self.unit, ours)).square()

    def _response(self, values: Tensor) -> Tensor:
        """max(value - mean, 0) / deviation. It is 0 for an output with one position, such as an embedding."""
        mean, deviation = to_device_of(self.mean, values), to_device_of(self.deviation, values)
        return ((values - mean) / deviation).clamp_min(0) * (values.shape[2] > 1)


def _with_floor(variance: Tensor, mean: Tensor, is_probability: Tensor) -> Tensor:
    """A probability's floor is set by the largest variance among the probabilities, and any other's by the median."""
    others = variance[~is_probability & (variance > 1e-8 * mean.square())]
    median = others.quantile(0.5) if len(others) else variance.max()
    typical = torch.where(is_probability, (variance * is_probability).max(), median)
    # The last two terms cover a constant channel, whose rounding errors would otherwise count.
    return variance + VARIANCE_FLOOR * typical + 1e-8 * mean.square() + 1e-30


def _channel_axis(output: Tensor) -> int:
    """Of the first and the last axis longer than 1, the one with the larger differences between neighbours.

    Neighbouring pixels are alike, and neighbouring channels are not. If axis 1 has length 1, as in a mask, it is the
    single channel, unless another axis clearly holds channels.
    """
    axes = [axis for axis in range(1, output.ndim) if output.shape[axis] > 1] or [1]
    differences = {axis: float(output.diff(dim=axis).square().mean()) for axis in (axes[0], axes[-1])}
    roughest = max(differences, key=differences.__getitem__)
    is_clear = differences[roughest] > 4 * min(differences.values())
    return roughest if output.shape[1] > 1 or is_clear else 1


@lru_cache(maxsize=16)
def fixed_sample(size: int, count: int) -> Tensor:
    """The same `count` indices below `size` for every network."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:count].clone()
