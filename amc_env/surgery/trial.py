"""Try the cuts on the user's own module. An export cannot tell a literal width from a computed one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from amc_env.copying import copy_module
from amc_env.errors import first_line
from amc_env.graph.export import failing_line, run_example
from amc_env.graph.groups import Group
from amc_env.plan import Plan
from amc_env.surgery.folded import FoldedNetwork, Program
from amc_env.surgery.module import narrow_state, with_state

TOLERANCE = 1e-3
LITERAL = "if forward holds this width as a number, use flatten(1) or the tensor's own shape"


def find_failures(model: nn.Module, arguments: tuple[Any, ...], program: Program) -> dict[str, str]:
    """For each group whose cut breaks the module, the reason."""
    original = _tensors(run_example(model, arguments))
    repeatable = _agree(original, FoldedNetwork(program).outputs(*arguments))
    trains = _training_error(copy_module(model), arguments) is None

    def attempt(groups: Sequence[Group]) -> str | None:
        # Unequal cuts, so that two widths which forward takes for one another come apart.
        plan = Plan({g.name: tuple(range(min(1 + i % 3, g.width - 1), g.width)) for i, g in enumerate(groups)})
        narrower = with_state(model, narrow_state(program.trace.state, program.select(plan)))
        try:
            outputs = _tensors(run_example(narrower, arguments))
            expected = FoldedNetwork(program, plan).outputs(*arguments)
        except Exception as error:  # the user's forward can raise anything
            return f"a trial cut fails{failing_line(error)} ({first_line(error)[:80]}): {LITERAL}"
        if [output.shape for output in outputs] != [output.shape for output in original]:
            return f"a trial cut changes the output's shape: {LITERAL}"
        if repeatable and not _agree(outputs, expected):
            return "a trial cut changes what forward computes: it calculates with this width"
        if trains and (failure := _training_error(narrower, arguments)):
            return f"a trial cut fails in training mode{failing_line(failure)} ({first_line(failure)[:80]})"
        return None

    return _bisect([], [group for group in program.groups if group.lock is None], attempt)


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


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _agree(first: list[Tensor], second: list[Any]) -> bool:
    return all(
        a.shape == b.shape and torch.dist(a.double(), b.double()) <= TOLERANCE * a.double().norm() + 1e-12
        for a, b in zip(first, _tensors(second), strict=True)
    )
