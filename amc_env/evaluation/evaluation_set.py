"""`EvaluationSet`: samples with the original network's predictions, against which other networks are scored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from amc_env.base.copying import copy_module, plain_output, working_copy
from amc_env.base.devices import retry_on_oom
from amc_env.data.batch import Batch
from amc_env.data.reading import Data, batches, known_labels
from amc_env.data.samples import check_shapes
from amc_env.errors import InputError
from amc_env.evaluation.metrics import Metric, Score, call_user_metric_, check_labels
from amc_env.evaluation.task import Classification, Task, infer_task
from amc_env.graph.export import output_tensors

Network = Callable[..., Any]


@dataclass(frozen=True)
class EvaluationSet:
    """`reference` holds the original's `Task.predictions` for `samples`, on the CPU.

    The samples keep their labels only if the task is a `Classification`.
    """

    task: Task
    samples: Batch
    reference: list[Tensor]
    batch_size: int

    @classmethod
    def build(
        cls,
        original: Network,
        samples: Batch,
        batch_size: int,
        user_metric: Metric | None = None,
        needs_accuracy: bool = False,
        by_channel: bool = True,
    ) -> Self:
        """Infer the task, and run the original on all samples. Without `by_channel`, no output gets a scale."""
        pair = samples[:2].at_least_two().feed(original)
        task = infer_task(pair, samples.target, user_metric, needs_accuracy)
        if by_channel and len(samples) > 2:
            # A second batch size tells the batched outputs from those whose first axis happens to have that length.
            both = zip(*(output_tensors(plain_output(o)) for o in (pair, samples[:3].feed(original))), strict=False)
            batched = [three for two, three in both if two.shape[:1] == (2,)]
            task = task.by_channel(task.outputs(batched, 3), len(samples))
        if not isinstance(task, Classification):
            samples = samples.without_target()
        reference = cls(task, samples, [], batch_size).predict(original)
        if not all(output.isfinite().all() for output in reference):
            raise InputError("the network's outputs are not finite: check the data and the weights for NaN")
        return cls(task.fitted(reference), samples, reference, batch_size)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: slice | Tensor) -> Self:
        return replace(self, samples=self.samples[index], reference=[output[index] for output in self.reference])

    @property
    def classes(self) -> int | None:
        return self.task.classes if isinstance(self.task, Classification) else None

    def to(self, device: torch.device) -> Self:
        """Move the inputs only. A network's predictions then come back to the CPU in one transfer."""
        return replace(self, samples=self.samples.to(device))

    def clone(self) -> Self:
        """A compact copy, as `Batch.clone`."""
        return self[torch.arange(len(self))]

    def without_user_metric(self) -> Self:
        return replace(self, task=replace(self.task, user_metric=None))

    def predict(self, network: Network) -> list[Tensor]:
        return retry_on_oom(lambda size: self._predict(network, size), self.batch_size)

    def score_predictions(self, predictions: list[Tensor]) -> Score:
        """The task's metric and divergence. The user's metric needs a module, so it is not applied here."""
        metric = self.task.metric(predictions, self.samples.target)
        return Score(metric, self.task.divergence(predictions, self.reference))

    def score(self, network: Network, as_module: Callable[[], nn.Module]) -> Score:
        """`as_module` builds a new module equal to `network`. It is called only for the user's metric."""
        score = self.score_predictions(self.predict(network))
        if self.task.user_metric is None:
            return score
        return replace(score, accuracy=call_user_metric_(self.task.user_metric, as_module()))

    def score_module(self, model: nn.Module, device: torch.device) -> Score:
        return self.score(working_copy(model, device), lambda: copy_module(model))

    def check_test(self, test: Data) -> None:
        """Refuse test data that would fail after the search. This reads only its shapes and its range of labels."""
        with torch.random.fork_rng(devices=[]):
            batch = next(batches(test), None)
        if batch is None or (batch.target is None and self.classes):
            raise InputError("the test data is empty or has no class labels: give them, or leave the test data out")
        check_shapes(batch, self.samples, "test")
        if self.classes:
            labels = known_labels(test)
            check_labels(batch.target if labels is None else labels, self.classes)

    @torch.no_grad()
    def _predict(self, network: Network, batch_size: int) -> list[Tensor]:
        parts = []
        for batch in self.samples.without_target().split(batch_size):
            padded = batch.at_least_two()
            parts.append([rows[: len(batch)] for rows in self.task.predictions(padded.feed(network), len(padded))])
        return [torch.cat(rows).cpu() for rows in zip(*parts, strict=True)]
