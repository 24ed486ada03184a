"""`EvaluationSet`: samples with the original network's predictions, against which other networks are scored."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from amc_env.base.copying import copy_module, working_copy
from amc_env.base.devices import CPU, retry_on_oom
from amc_env.base.outputs import output_tensors, plain_output
from amc_env.data.batch import Batch
from amc_env.data.reading import Data, Reader
from amc_env.data.sizes import by_size, check_structure, resized, sample_at
from amc_env.data.value_checks import HUGE, check_finite, has_huge_values, overflow
from amc_env.errors import InputError
from amc_env.evaluation.language import LanguageModel, as_language_model
from amc_env.evaluation.metrics import Metric, Score, call_user_metric_, check_labels, measure_accuracy
from amc_env.evaluation.output_layout import Output
from amc_env.evaluation.task import NO_FLOATS, Classification, Task, infer_task
from amc_env.graph.export import example_batch, run_checked

Network = Callable[..., Any]


@dataclass(frozen=True)
class EvaluationSet:
    """`reference` holds the original's `Task.predictions` for `samples`, on the CPU.

    The samples keep their labels only if the task is a `Classification`. `prepare` makes a module into a network that
    takes them. With `needs_module`, a `FoldedNetwork` cannot be scored in a module's place.
    """

    task: Task
    samples: Batch
    reference: list[Tensor]
    batch_size: int
    prepare: Callable[[nn.Module, torch.device], nn.Module] = working_copy
    needs_module: bool = False
    device: torch.device = CPU

    @classmethod
    def build(
        cls,
        original: Network,
        samples: Batch,
        batch_size: int,
        user_metric: Metric | None = None,
        needs_accuracy: bool = False,
        by_channel: bool = True,
        layout: tuple[Output, ...] | None = None,
        vocabularies: Collection[int] = (),
    ) -> Self:
        """Infer the task, and run the original on all samples. Without `by_channel`, no output gets a scale.

        With the `vocabulary_sizes` of the network, the task may be a `LanguageModel`.
        """
        first = sample_at(samples, 0)
        probe = resized(samples[:2], first.sample_shapes).at_least_two()
        pair = run_checked(original, probe)
        if layout is None:
            task = infer_task(pair, samples.target, user_metric, needs_accuracy)
        elif outputs := Task(layout=layout).outputs(pair, 2):
            labels = None if layout[0].varying and not needs_accuracy else samples.target
            task = replace(infer_task(outputs, labels, user_metric, needs_accuracy), layout=layout)
            task = as_language_model(task, original, samples, vocabularies)
        else:
            raise InputError(NO_FLOATS)
        if by_channel and len(samples) > 2:
            three = run_checked(original, resized(samples[:3], first.sample_shapes))
            if layout is None:
                # A second batch size tells the batched outputs from those whose first axis happens to have that length.
                both = zip(*(output_tensors(plain_output(output)) for output in (pair, three)), strict=False)
                three = [tensor for two, tensor in both if two.shape[:1] == (2,)]
            task = task.by_channel(task.outputs(three, 3), len(samples))
        if isinstance(task, LanguageModel):
            batch_size = min(batch_size, task.max_batch)
        if not isinstance(task, Classification):
            samples = samples.without_target()
        reference = cls(task, samples, [], batch_size).predict(original)
        floats = [output for output in reference if output.is_floating_point()]
        is_huge = any((output.abs() >= HUGE).any() for output in floats)
        if not all(output.isfinite().all() for output in floats) or (is_huge and has_huge_values(samples)):
            raise overflow(samples)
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
        return replace(self, samples=self.samples.to(device), device=device)

    def without_user_metric(self) -> Self:
        return replace(self, task=replace(self.task, user_metric=None))

    def predict(self, network: Network) -> list[Tensor]:
        return retry_on_oom(lambda size: self._predict(network, size), self.batch_size)

    def score_predictions(self, predictions: list[Tensor]) -> Score:
        """The task's metric and divergence. The user's metric needs a module, so it is not applied here."""
        metric = self.task.metric(predictions, self.samples.target)
        return Score(metric, self.task.divergence(predictions, self.reference))

    def score(self, network: Network, as_module: Callable[[], nn.Module]) -> Score:
        """`as_module` builds a new module equal to `network`, for the user's metric and for `needs_module`."""
        return self._score(self.runnable(network, as_module), as_module)

    def runnable(self, network: Network, as_module: Callable[[], nn.Module]) -> Network:
        """`network` or, with `needs_module`, the equal module that `as_module` builds."""
        return self.prepare(as_module(), self.device) if self.needs_module else network

    def score_module(self, model: nn.Module, device: torch.device) -> Score:
        return self._score(self.prepare(model, device), lambda: copy_module(model))

    def accuracy_on(self, data: Data, network: Network) -> float:
        return measure_accuracy(network, data, self.task.layout[0].index if self.task.layout else 0, self.batch_size)

    def perplexities(self, network: Network, test: Data | None) -> dict[str, float]:
        """The entries of a language model's `before` or `after`. Empty for any other task."""
        if not isinstance(self.task, LanguageModel):
            return {}
        found = {"validation_perplexity": self.task.perplexity(self.predict(network))}
        return (
            found
            if test is None
            else found | {"test_perplexity": self.task.perplexity_on(test, network, self.batch_size)}
        )

    def check_test(self, test: Data, model: nn.Module) -> None:
        """Refuse test data that would fail after the search, or give a meaningless score."""
        reader = Reader.of(test)
        with torch.random.fork_rng(devices=[]):
            batch = next(iter(reader), None)
        if batch is None or (batch.target is None and self.classes):
            raise InputError("the test data is empty or has no class labels: give them, or leave the test data out")
        if self.classes or isinstance(self.task, LanguageModel):
            check_structure(batch, self.samples, "the test data's")
            if batch.sample_shapes != self.samples.sample_shapes:
                run_checked(working_copy(model), example_batch(batch))
        if self.classes:
            labels = reader.labels()
            check_labels(batch.target if labels is None else labels, self.classes)
        if not getattr(reader.data, "is_checked", False):
            with torch.random.fork_rng(devices=[]):
                for batch in reader:
                    check_finite(batch, "the test data")

    def _score(self, network: Network, as_module: Callable[[], nn.Module]) -> Score:
        score = self.score_predictions(self.predict(network))
        if self.task.user_metric is None:
            return score
        return replace(score, accuracy=call_user_metric_(self.task.user_metric, as_module()))

    @torch.no_grad()
    def _predict(self, network: Network, batch_size: int) -> list[Tensor]:
        parts, order = [], []
        for indices, batch in by_size(self.samples.without_target(), batch_size):
            reference = [rows[indices] for rows in self.reference] if isinstance(self.task, LanguageModel) else []
            parts.append([rows[: len(batch)] for rows in self.task.predict(network, batch.at_least_two(), reference)])
            order.append(indices)
        predictions = [torch.cat(rows).cpu() for rows in zip(*parts, strict=True)]
        return predictions if self.samples.sizes is None else [rows[torch.cat(order).argsort()] for rows in predictions]
