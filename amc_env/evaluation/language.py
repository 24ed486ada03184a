"""`LanguageModel`: the task of a network that scores each next token."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc_env.data.batch import Batch
from amc_env.data.padding import valid_on
from amc_env.data.reading import Data, Reader
from amc_env.data.sizes import by_size
from amc_env.evaluation.task import Task

# The KL divergence is taken over the original's likeliest tokens at each position, with all others as one.
TOP_TOKENS = 64
# Scores for a whole vocabulary are large, so a batch has at most this many tokens.
BATCH_TOKENS = 2048


@dataclass(frozen=True)
class LanguageModel(Task):
    """The first output has the scores of the token after each of input number `tokens`, for at most `length` of them.

    The vocabulary's scores are never kept. The first of the `predictions` is each next token's negative log-likelihood.
    Three more follow those of the other outputs: which positions are real, and the log-probabilities and indices of
    the original's `TOP_TOKENS`. `other_masks` numbers those of a batch's masks that are for an encoder's input.
    """

    tokens: int
    length: int
    other_masks: frozenset[int]

    @property
    def max_batch(self) -> int:
        return max(BATCH_TOKENS // self.length, 1)

    def by_channel(self, outputs: Sequence[Tensor], samples: int) -> Self:
        return replace(self, scales={i: scale for i, scale in super().by_channel(outputs, samples).scales.items() if i})

    def valid(self, logits: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """Which positions are not padding."""
        own = [mask for index, mask in enumerate(masks) if index not in self.other_masks]
        valid = valid_on(own, logits.shape[1:2], may_resample=False)
        return logits.new_ones(logits.shape[:2], dtype=torch.bool) if valid is None else valid.to(logits.device)

    def predict(self, network: Callable[..., Any], batch: Batch, reference: Sequence[Tensor] = ()) -> list[Tensor]:
        (logits, *others), masks = self.outputs(batch.feed(network), len(batch)), batch.valid()
        log_probabilities, length = logits.log_softmax(2), logits.shape[1]
        if reference:
            indices = reference[-1][:, :length].to(logits.device).expand(len(batch), -1, -1)
        else:
            indices = logits.topk(min(TOP_TOKENS, logits.shape[2])).indices
        valid = self.valid(logits, masks)
        losses = _losses(log_probabilities, batch.tensors[self.tokens], valid)
        first, *last = (
            F.pad(each, (0, 0) * (each.ndim - 2) + (0, self.length - each.shape[1]))
            for each in (losses, valid, log_probabilities.gather(2, indices), indices)
        )
        return [first, *(self._rows(index, output, masks) for index, output in enumerate(others, 1)), *last]

    def divergence(self, predictions: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
        """The KL divergence from the original for each token, in nats, averaged with those of any other outputs."""
        ours, theirs = (_with_rest(each[-2][reference[-3]].double().exp()) for each in (predictions, reference))
        divergences = [float((theirs * (theirs / ours).log()).sum(1).mean().clamp_min(0).nan_to_num(1e30, 1e30))]
        divergences += [self._divergence(i, predictions[i], reference[i]) for i in range(1, len(reference) - 3)]
        return sum(divergences) / len(divergences)

    def perplexity(self, predictions: Sequence[Tensor]) -> float:
        valid = predictions[-3]
        return float((predictions[0].double().sum() / (valid[:, :-1] & valid[:, 1:]).sum().clamp_min(1)).exp())

    @torch.no_grad()
    def perplexity_on(self, data: Data, network: Callable[..., Any], batch_size: int) -> float:
        """Over all of `data`, which is streamed."""
        total = count = 0.0
        with torch.random.fork_rng(devices=[]):
            for part in (part for batch in Reader.of(data) for _, part in by_size(batch, batch_size)):
                logits = self.outputs(part.at_least_two().feed(network), max(len(part), 2))[0][: len(part)]
                valid = self.valid(logits, part.valid())
                total += float(_losses(logits.log_softmax(2), part.tensors[self.tokens], valid).sum())
                count += int((valid[:, :-1] & valid[:, 1:]).sum())
        return float(torch.tensor(total / max(count, 1)).exp())

    def _loss(self, index: int, ours: Tensor, theirs: Tensor, masks: Sequence[Tensor]) -> Tensor:
        if index:
            return super()._loss(index, ours, theirs, masks)
        valid = self.valid(ours, masks)
        ours, theirs = (each.flatten(0, 1) if valid.all() else each[valid] for each in (ours, theirs))
        target = theirs.softmax(1)
        return F.cross_entropy(ours, target) - torch.special.entr(target).sum() / len(target)


def vocabulary_sizes(model: nn.Module) -> set[int]:
    return {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}


@torch.no_grad()
def as_language_model(task: Task, network: Callable[..., Any], samples: Batch, vocabularies: Collection[int]) -> Task:
    """A `LanguageModel` if the first output scores a vocabulary, and no position sees a later token. Else `task`."""
    if not vocabularies or all(tensor.is_floating_point() for tensor in samples.tensors):
        return task
    pair = _longest(samples).at_least_two()
    logits = task.outputs(pair.map(Tensor.clone).feed(network), 2)[0]
    if logits.ndim != 3 or logits.shape[2] not in vocabularies:
        return task
    in_decoder = ["decoder" in name for name in pair.names]
    for index, tokens in enumerate(pair.tensors):
        if tokens.is_floating_point() or tokens.shape != logits.shape[:2] or any(m.index == index for m in pair.masks):
            continue
        others = frozenset(i for i, mask in enumerate(pair.masks) if in_decoder[mask.index] != in_decoder[index])
        length = samples.tensors[index].shape[1]
        found = LanguageModel(index, length, others, user_metric=task.user_metric, layout=task.layout)
        *earlier, last = found.valid(logits, pair.valid())[0].nonzero().flatten().tolist() or [0]
        changed = pair.map(Tensor.clone)
        changed.tensors[index][0, last] = tokens[0, last] == 0
        change = (task.outputs(changed.feed(network), 2)[0][0] - logits[0]).abs().amax(1)
        if earlier and change[earlier].max() < 1e-3 * change[last] and tokens.max() < logits.shape[2]:
            return found
    return task


def _longest(samples: Batch) -> Batch:
    largest = max((part for _, part in by_size(samples, len(samples))), key=lambda part: part.sample_bytes)
    lengths = sum((valid.flatten(1).sum(1).cpu() for valid in largest.valid()), torch.zeros(len(largest)))
    return largest[lengths.argmax()[None]]


def _losses(log_probabilities: Tensor, tokens: Tensor, valid: Tensor) -> Tensor:
    """Each next token's negative log-likelihood, and 0 where it or the token before it is padding."""
    following = tokens[:, 1:, None].to(log_probabilities.device).long()
    return -log_probabilities[:, :-1].gather(2, following)[..., 0] * (valid[:, :-1] & valid[:, 1:])


def _with_rest(probabilities: Tensor) -> Tensor:
    return torch.cat([probabilities, 1 - probabilities.sum(1, keepdim=True)], 1).clamp_min(1e-7)
