"""`Task`: which of a network's outputs count, and how a pruned network's are compared with the original's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.base.outputs import output_tensors, plain_output
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.evaluation.channel_scale import MAX_VALUES, ChannelScale, fixed_sample
from amc_env.evaluation.metrics import Metric, check_labels
from amc_env.evaluation.output_layout import Output

# Of a larger output without a `ChannelScale`, only this many values of each sample are compared.
COMPARED_VALUES = 4096
# In the loss, a variance is at least this share of the mean square. A nearly constant output would otherwise dominate.
MIN_VARIANCE = 1e-4
# An output whose size varies is compared at this many positions of each sample or more, with repeats if it has fewer.
MIN_POSITIONS = 64
GOLDEN_RATIO = (1 + 5**0.5) / 2
NO_FLOATS = "no output of the network is a batch of floats: return scores, not only class indices"
NO_LABELS = "use --reward divergence, which needs none, or a metric of your own (--metric, evaluate=)"


@dataclass(frozen=True)
class Task:
    """The general task: every float output should stay near the original's, and there is no built-in metric.

    A subclass gives particular outputs a meaning. `user_metric`, if given, is reported in place of `metric`.
    `scales` has a `ChannelScale` for some outputs, by their index. Any other output is compared as a whole tensor.
    `layout` lists the outputs that count. Without one, they are the floats that have a row for each sample.
    """

    user_metric: Metric | None = field(default=None, kw_only=True)
    scales: Mapping[int, ChannelScale] = field(default_factory=dict, kw_only=True)
    layout: tuple[Output, ...] | None = field(default=None, kw_only=True)

    def by_channel(self, outputs: Sequence[Tensor], samples: int) -> Self:
        """With an unfitted `ChannelScale` for each of these `outputs` that can have one on `samples` samples."""
        scales = {
            index: ChannelScale.for_output(varying.by_position(output, ())[0], samples, axis=2)
            if (varying := self._varying(index))
            else ChannelScale.for_output(output, samples)
            for index, output in enumerate(outputs)
        }
        return replace(self, scales={index: scale for index, scale in scales.items() if scale})

    def fitted(self, reference: Sequence[Tensor]) -> Self:
        """With the scales fitted to the original's `predictions`."""
        return replace(self, scales={index: scale.fitted(reference[index]) for index, scale in self.scales.items()})

    def outputs(self, output: Any, batch_size: int) -> list[Tensor]:
        """The tensors in `forward`'s result that count, each with the samples along axis 0."""
        tensors = output_tensors(plain_output(output))
        if self.layout is not None:
            return [each.batch_first(tensors[each.index], batch_size) for each in self.layout]
        return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.shape[:1] == (batch_size,)]

    def predictions(self, output: Any, batch_size: int, masks: Sequence[Tensor] = ()) -> list[Tensor]:
        """The values that are compared, as one samples x values matrix for each output. `masks` is `Batch.valid()`."""
        if not (outputs := self.outputs(output, batch_size)):
            raise InputError(NO_FLOATS)
        return [self._rows(index, tensor, masks) for index, tensor in enumerate(outputs)]

    def predict(self, network: Callable[..., Any], batch: Batch, reference: Sequence[Tensor] = ()) -> list[Tensor]:
        """The network's `predictions`. `reference` has the original's for the same samples, once they are known."""
        return self.predictions(batch.feed(network), len(batch), batch.valid())

    def divergence(self, predictions: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
        """The mean over the outputs of `ChannelScale.error`, or else of |p - r|^2 / |r - mean(r)|^2.

        r is the original's prediction, and p the pruned network's.
        """
        ratios = [self._divergence(i, *pair) for i, pair in enumerate(zip(predictions, reference, strict=True))]
        return sum(ratios) / len(ratios)

    def distillation_loss(
        self, student: Sequence[Tensor], teacher: Sequence[Tensor], masks: Sequence[Tensor] = ()
    ) -> Tensor:
        """The counterpart of the divergence for training, on the whole `outputs` of one batch."""
        pairs = enumerate(zip(student, teacher, strict=True))
        return torch.stack([self._loss(index, *pair, masks) for index, pair in pairs]).mean()

    def metric(self, predictions: Sequence[Tensor], target: Any) -> float | None:
        return None

    def _divergence(self, index: int, ours: Tensor, theirs: Tensor) -> float:
        if scale := self.scales.get(index):
            ratio = scale.error(scale.from_rows(ours), scale.from_rows(theirs))
        else:
            error, variance = self._error_and_variance(index, (ours - theirs).double(), theirs.double())
            ratio = error / variance.clamp_min(1e-30)
        return float(ratio.nan_to_num(1e30, 1e30))

    def _loss(self, index: int, ours: Tensor, theirs: Tensor, masks: Sequence[Tensor]) -> Tensor:
        if varying := self._varying(index):
            (ours, valid), (theirs, _) = (varying.by_position(tensor, masks) for tensor in (ours, theirs))
            ours, theirs = ours[valid][None], theirs[valid][None]
        if scale := self.scales.get(index):
            return scale.loss(scale.by_channel(ours), scale.by_channel(theirs))
        return relative_error(self._normalise(index, ours), self._normalise(index, theirs))

    def _varying(self, index: int) -> Output | None:
        return self.layout[index] if self.layout and self.layout[index].varying else None

    def _rows(self, index: int, output: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """If the output's size varies, every sample still gives equally many values, all from its real positions."""
        scale, varying = self.scales.get(index), self._varying(index)
        if varying is None:
            return scale.rows(output) if scale else self._positions(index, output.reshape(len(output), -1))
        values, valid = varying.by_position(output, masks)
        samples, channels = to_device_of(torch.arange(len(values))[:, None], values), values.shape[2]
        if scale:
            count = min(max(varying.positions, MIN_POSITIONS), MAX_VALUES // channels)
            return scale.rows(values[samples, _spread_over(valid, count)])
        some = torch.randint(channels, (COMPARED_VALUES,), generator=torch.Generator().manual_seed(0))
        return values[samples, _spread_over(valid, COMPARED_VALUES), to_device_of(some, values)]

    def _positions(self, index: int, rows: Tensor) -> Tensor:
        if rows.shape[1] <= COMPARED_VALUES:
            return rows
        return rows[:, to_device_of(fixed_sample(rows.shape[1], COMPARED_VALUES), rows)]

    def _error_and_variance(self, index: int, error: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        return error.square().sum(), (reference - reference.mean()).square().sum()

    def _normalise(self, index: int, output: Tensor) -> Tensor:
        return output


@dataclass(frozen=True)
class Classification(Task):
    """The first output holds the scores of `classes` classes, and the metric is top-1 accuracy.

    Adding a constant to all of a sample's scores changes no probability, so each sample's mean is removed before they
    are compared. This squared error ranks plans better than the KL divergence does on training images, where a few
    samples dominate the KL.
    """

    classes: int

    def by_channel(self, outputs: Sequence[Tensor], samples: int) -> Self:
        return replace(self, scales={i: scale for i, scale in super().by_channel(outputs, samples).scales.items() if i})

    def metric(self, predictions: Sequence[Tensor], target: Any) -> float:
        return int((predictions[0].argmax(1) == target).sum()) / len(target)

    def _positions(self, index: int, rows: Tensor) -> Tensor:
        return super()._positions(index, rows) if index else rows

    def _error_and_variance(self, index: int, error: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        if index:
            return super()._error_and_variance(index, error, reference)
        return error.var(1).sum(), reference.var(1).sum()

    def _normalise(self, index: int, output: Tensor) -> Tensor:
        return output if index else output - output.mean(1, keepdim=True)


def _spread_over(valid: Tensor, count: int) -> Tensor:
    """For each sample, `count` of its `valid` positions: one from each of `count` equal stretches of them."""
    steps = torch.arange(count, dtype=torch.float64)
    shares = (steps + steps * GOLDEN_RATIO % 1) / count  # the jitter avoids hitting one column of an image
    ranks = (shares * valid.sum(1, keepdim=True).cpu()).long()
    return (~valid).byte().argsort(dim=1, stable=True).gather(1, to_device_of(ranks, valid))


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """The mean squared error over the variance of `theirs`."""
    variance, mean = torch.var_mean(theirs, correction=0)
    return F.mse_loss(ours, theirs) / (variance + MIN_VARIANCE * (variance + mean.square())).clamp_min(1e-12)


def infer_task(output: Any, target: Any, user_metric: Metric | None = None, needs_accuracy: bool = False) -> Task:
    """`Classification` if the labels fit the network's `output`, else the general task.

    With `needs_accuracy`, labels that are missing or do not fit raise InputError.
    """
    try:
        return Classification(_count_classes(output_tensors(output)[0], target), user_metric=user_metric)
    except InputError:
        if needs_accuracy:
            raise
        return Task(user_metric=user_metric)


def _count_classes(scores: Tensor, labels: Tensor | None) -> int:
    if labels is None:
        raise InputError(f"accuracy needs one class index for each sample, and the data has none: {NO_LABELS}")
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise InputError(
            f"accuracy needs class scores, and one sample's output is {tuple(scores.shape[1:])}: {NO_LABELS}"
        )
    check_labels(labels, scores.shape[1])
    return scores.shape[1]
