"""The training loop that `train`, `finetune` and a search's distillation share."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amc_env.base.devices import retry_on_oom
from amc_env.base.progress import Progress
from amc_env.data.batch import Batch
from amc_env.data.sizes import by_size
from amc_env.data.training_set import TrainingSet
from amc_env.tuning.narrow_convolutions import SafeNarrowConvolutions


class NonFiniteError(ArithmeticError):
    """The loss or a weight became NaN or infinite."""


def one_cycle(progress: float, warm_up: float, is_linear: bool = False) -> float:
    """The learning rate as a share of its peak: a linear warm-up, then cosine or linear decay to 0."""
    if progress < warm_up:
        return progress / warm_up
    decayed = (progress - warm_up) / (1 - warm_up)
    return 1 - decayed if is_linear else (1 + math.cos(math.pi * decayed)) / 2


class TrainingLoop(ABC):
    """A subclass provides `loss`, `warm_up`, and an `optimizer` whose parameter groups have a `peak` learning rate.

    An epoch depends only on the seed, the epoch's number, the weights and the optimizer's state. So a resumed run gives
    the same result as an uninterrupted one.
    """

    optimizer: Optimizer
    warm_up: float
    decays_linearly = False

    def __init__(self, training_set: TrainingSet, epochs: int, batch_size: int, seed: int) -> None:
        self.training_set, self.epochs, self.seed = training_set, epochs, seed
        self._steps, self._micro_batch = math.ceil(len(training_set) / batch_size), batch_size

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The mean loss over the batch."""

    def split(self, batch: Batch, max_count: int) -> list[Batch]:
        """The batch in parts of one size each, with at most `max_count` samples."""
        return [
            alike[indices]
            for _, alike in by_size(batch, len(batch))
            for indices in torch.arange(len(alike)).tensor_split(math.ceil(len(alike) / max_count))
        ]

    def after_step(self, progress: float) -> None:  # noqa: B027
        """Called after each optimizer step. `progress` is the share of all steps that are done."""

    def run_epoch(self, epoch: int, progress: Progress) -> float:
        """Train for one epoch, and return its mean loss. `epoch` counts from 1."""
        with progress.bar(f"Epoch {epoch} of {self.epochs}", self._steps) as bar:
            return self._run_epoch(epoch, bar)

    def _run_epoch(self, epoch: int, bar: Any) -> float:
        total, steps = 0.0, self.epochs * self._steps
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed * 100_003 + epoch)
            for done, batch in enumerate(self.training_set.shuffled(self._steps), 1):
                step = (epoch - 1) * self._steps + done
                loss = retry_on_oom(lambda size: self._backward(batch, size), self._micro_batch)  # noqa: B023
                if not math.isfinite(loss):
                    raise NonFiniteError(f"the loss became {loss} in epoch {epoch}")
                for group in self.optimizer.param_groups:
                    group["lr"] = group["peak"] * one_cycle((step - 0.5) / steps, self.warm_up, self.decays_linearly)
                self.optimizer.step()
                self.after_step(step / steps)
                total += loss
                bar.set_postfix_str(f"loss {total / done:.4f}", refresh=False)
                bar.update()
        if not all(tensor.isfinite().all() for group in self.optimizer.param_groups for tensor in group["params"]):
            raise NonFiniteError(f"the weights became NaN in epoch {epoch}")
        return total / self._steps

    @torch.enable_grad()
    def _backward(self, batch: Batch, micro_batch: int) -> float:
        """Accumulate the batch's gradients in parts of at most `micro_batch` samples, and return its loss."""
        self._micro_batch, total = micro_batch, 0.0
        self.optimizer.zero_grad()
        for part in self.split(batch, micro_batch):
            with SafeNarrowConvolutions():
                loss = self.loss(part) * (len(part) / len(batch))
            loss.backward()
            total += loss.item()
        return total
