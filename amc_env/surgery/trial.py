"""Try the cuts on the user's own module. An export cannot tell a literal width from a computed one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from amc_env.copying import copy_module
from amc_env.errors import first_line
from amc_env.graph.export import TRACED_BATCH, as_arguments, failing_line, output_tensors, run_example
from amc_env.graph.groups import Group
from amc_env.plan import Plan, interleave
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.module import cut_module
from amc_env.surgery.program import Program

TOLERANCE = 1e-3
LITERAL = "if forward holds this width as a number, use flatten(1) or the tensor's own shape"


def find_failures(model: nn.Module, arguments: tuple[Any, ...], program: Program) -> dict[str, str]:
    """For each group whose cut breaks the module, the reason."""
    arguments = varied(arguments, program)
    original = output_tensors(run_example(model, arguments))
    repeatable = agree(original, FoldedNetwork(program).outputs(*arguments))
    trains = _training_error(copy_module(model, share=True), arguments) is None

    def attempt(groups: Sequence[Group]) -> str | None:
        # Unequal cuts, so that two widths which forward takes for one another come apart.
        plan = Plan({group.name: _without(group, 1 + index % 3, program) for index, group in enumerate(groups)})
        narrower = cut_module(model, program, program.select(plan), share=True)
        try:
            outputs = output_tensors(run_example(narrower, arguments))
            expected = FoldedNetwork(program, plan).outputs(*arguments)
        except Exception as error:  # the user's forward can raise anything
            return f"a trial cut fails{failing_line(error)} ({first_line(error)[:80]}): {LITERAL}"
        if [output.shape for output in outputs] != [output.shape for output in original]:
            return f"a trial cut changes the output's shape: {LITERAL}"
        if repeatable and not agree(outputs, expected):
            return "a trial cut changes what forward computes: it calculates with this width"
        if trains and (failure := _training_error(narrower, arguments)):
            return f"a trial cut fails in training mode{failing_line(failure)} ({first_line(failure)[:80]})"
        return None

    return _bisect([], [group for group in program.groups if group.lock is None], attempt)


def varied(arguments: tuple[Any, ...], program: Program) -> tuple[Any, ...]:
    """The example at another batch size and under noise, so that neither a blank one nor a coincidence misleads."""
    generator = torch.Generator().manual_seed(0)
    batch = as_arguments(arguments, TRACED_BATCH + bool(program.trace.batched))

    def shake(value: Tensor) -> Tensor:
        return value + torch.rand(value.shape, generator=generator) if value.is_floating_point() else value

    return tuple(tree_map_only(Tensor, shake, batch))


def _without(group: Group, steps: int, program: Program) -> tuple[int, ...]:
    parts, units = torch.from_numpy(program.channels.parts[program.channels.span(group)]), group.width // group.step
    order = interleave(torch.arange(group.width), parts, units)
    return tuple(sorted(order[min(steps, units - 1) * group.step :].tolist()))


def _bisect(safe: list[Group], groups: list[Group], attempt: Callable[[Sequence[Group]], str | None]) -> dict[str, str]:
    """Add to `safe` those of `groups` that can be cut along with it, and give the others' reasons."""
    reason = attempt(safe + groups) if groups else None
    if reason is None:
        safe += groups
        return {}
    if len(groups) == 1:
        return {groups[0].name: reason}
    half = len(groups) // 2
    return _bisect(safe, groups[:half], attempt) | _bisect(safe, groups[half:], attempt)


def _training_error(model: nn.Module, arguments: tuple[Any, ...]) -> Exception | None:
    """Auxiliary heads run only in training mode, so the trace does not hold them."""
    try:
        run_example(model.train(), arguments)
    except Exception as error:
        return error
    return None


def agree(first: list[Tensor], second: list[Any]) -> bool:
    return all(
        a.shape == b.shape and torch.dist(a.double(), b.double()) <= TOLERANCE * a.double().norm() + 1e-12
        for a, b in zip(first, output_tensors(second), strict=True)
    )
