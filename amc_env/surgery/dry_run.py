"""Try cuts on the user's own module. An export cannot tell a literal width from a computed one."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amc_env.base.copying import copy_module, working_copy
from amc_env.data.batch import Batch
from amc_env.errors import InputError, first_line
from amc_env.graph.blocks import Block
from amc_env.graph.export import TRACED_BATCH, example_batch, failing_line, output_tensors, run_example
from amc_env.graph.groups import Group
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.module import cut_module
from amc_env.surgery.plan import Plan, interleave
from amc_env.surgery.program import Program

TOLERANCE = 1e-3
LITERAL = "if forward holds this width as a number, use flatten(1) or the tensor's own shape"
Part = TypeVar("Part", bound=Group | Block)


class DryRun:
    """Whether the module, once narrower, still runs and computes what its trace does."""

    def __init__(self, model: nn.Module, example: Batch, program: Program) -> None:
        self._model, self._program = model, program
        self.example = _varied(example, program)
        original = output_tensors(run_example(model, self.example))
        self._shapes = [output.shape for output in original]
        self._repeatable = outputs_match(original, self.example.feed(FoldedNetwork(program).outputs))
        self._trains = _training_error_(copy_module(model), self.example) is None

    def locks(self) -> dict[str, str]:
        """The groups that cannot be cut, with the reasons.

        The cuts are deep, so that a formula with the width in it shows, and unequal, so that two widths which
        `forward` takes for one another come apart.
        """
        widths = {}
        for index, group in enumerate(group for group in self._program.groups if group.lock is None):
            units = group.width // group.step
            widths[group] = group.step * max(units - max(units // 3, 1) - index % 3, min(2, units - 1))
        return self.failing_groups(widths)

    def droppable(self, blocks: Sequence[Block]) -> tuple[Block, ...]:
        """Not one that has two names, nor one that `forward` gives more than an identity takes, or reads from."""
        names = Counter(id(module) for _, module in self._model.named_modules(remove_duplicate=False))
        blocks = [block for block in blocks if names[id(self._model.get_submodule(block.name))] == 1]
        failing = find_failing(blocks, lambda some: self._failure(Plan({}, tuple(some))))
        return tuple(block for block in blocks if block.name not in failing)

    def failing_groups(self, widths: Mapping[Group, int], dropped: Sequence[Block] = ()) -> dict[str, str]:
        """The groups that keep the module from working at these widths, with the reasons."""
        cut = [group for group, width in widths.items() if width < group.width]
        return find_failing(cut, lambda some: self._failure(self._plan({g: widths[g] for g in some}, dropped)))

    def dummy_model(self, widths: Mapping[Group, int], dropped: Sequence[Block]) -> nn.Module:
        """A module of this size, whose channels are not chosen and not refitted."""
        return cut_module(self._model, self._program, self._program.select(self._plan(widths, dropped)))

    def _plan(self, widths: Mapping[Group, int], dropped: Sequence[Block]) -> Plan:
        kept = {group.name: self._first(group, width) for group, width in widths.items()}
        return Plan(kept, tuple(block for block in dropped if block.groups[0] in kept))

    def _first(self, group: Group, width: int) -> tuple[int, ...]:
        channels = self._program.channels
        parts = torch.from_numpy(channels.parts[channels.span(group)])
        return tuple(sorted(interleave(torch.arange(group.width), parts, group.width // group.step)[:width].tolist()))

    def _failure(self, plan: Plan) -> str | None:
        narrower = cut_module(self._model, self._program, self._program.select(plan))
        try:
            outputs = output_tensors(run_example(narrower, self.example))
            expected = self.example.feed(FoldedNetwork(self._program, plan).outputs)
        except Exception as error:  # the user's forward can raise anything
            return f"a trial cut fails{failing_line(error)} ({first_line(error)[:80]}): {LITERAL}"
        if [output.shape for output in outputs] != self._shapes:
            return f"a trial cut changes the output's shape: {LITERAL}"
        if self._repeatable and not outputs_match(outputs, expected):
            return "a trial cut changes what forward computes: it calculates with this width, or branches on it"
        if self._trains and (failure := _training_error_(narrower, self.example)):
            return f"a trial cut fails in training mode{failing_line(failure)} ({first_line(failure)[:80]})"
        # An identity hands on a tensor that the gradient needs, and the next layer may write into it.
        if plan.dropped and not _back_propagates(narrower, self.example) and self._back_propagates:
            return "without this block, training fails at an operation in place"
        return None

    @cached_property
    def _back_propagates(self) -> bool:
        return _back_propagates(self._model, self.example)


@torch.no_grad()
def check_runs_on(device: torch.device, model: nn.Module, samples: Batch) -> None:
    try:
        samples[:2].at_least_two().feed(working_copy(model, device))
    except Exception as error:  # the user's forward can raise anything
        raise InputError(
            f"the network does not run on {device} ({first_line(error)[:160]}): let forward make its tensors on its "
            "input's device, or give --device cpu"
        ) from error


def find_failing(
    parts: Sequence[Part], attempt: Callable[[Sequence[Part]], str | None], safe: Sequence[Part] = ()
) -> dict[str, str]:
    """By bisection, those of `parts` that fail the `attempt` along with the `safe` ones, and their reasons."""
    reason = attempt([*safe, *parts]) if parts else None
    if reason is None:
        return {}
    if len(parts) == 1:
        return {parts[0].name: reason}
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    found = find_failing(first, attempt, safe)
    return found | find_failing(second, attempt, [*safe, *(part for part in first if part.name not in found)])


def outputs_match(first: list[Tensor], second: list[Any]) -> bool:
    """Infinite entries, such as masked scores, must be equal."""

    def is_near(a: Tensor, b: Tensor) -> bool:
        a, b = (x.double().masked_fill(a.isinf() & (a == b), 0) for x in (a, b))
        return bool(torch.dist(a, b) <= TOLERANCE * a.norm() + 1e-12) and bool(a.isfinite().all())

    others = output_tensors(second)
    return len(first) == len(others) and all(
        a.shape == b.shape and is_near(a, b) for a, b in zip(first, others, strict=True)
    )


def _varied(example: Batch, program: Program) -> Batch:
    """The example at another batch size and under noise, so that neither a blank one nor a coincidence misleads."""
    generator = torch.Generator().manual_seed(0)
    batch = example_batch(example, TRACED_BATCH + bool(program.trace.batched))

    def shake(value: Tensor) -> Tensor:
        return value + torch.rand(value.shape, generator=generator) if value.is_floating_point() else value

    return batch.map(shake)


def _training_error_(model: nn.Module, example: Batch) -> Exception | None:
    """Auxiliary heads run only in training mode, so the trace does not hold them."""
    try:
        run_example(model.train(), example)
    except Exception as error:
        return error
    return None


def _back_propagates(model: nn.Module, example: Batch) -> bool:
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            outputs = output_tensors(example.map(Tensor.clone).feed(copy_module(model).train().requires_grad_()))
            torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    except Exception:  # the user's forward can raise anything
        return False
    return True
