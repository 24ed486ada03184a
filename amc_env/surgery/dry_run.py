"""The dry run: cuts a copy of the user's module, and checks that its own `forward` still works.

The trace is not enough. It cannot tell a hard-coded width, as in `view(-1, 512)`, from one that is computed, and it
omits code that runs only in training mode.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amc_env.base.copying import copy_module, set_mode_, working_copy
from amc_env.base.outputs import output_tensors
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.errors import InputError, first_line
from amc_env.graph.blocks import Block
from amc_env.graph.export import TRACED_BATCH, example_batch, failing_line, run_example
from amc_env.graph.groups import Group
from amc_env.graph.sublayers import SublayerFinder
from amc_env.parts.choosing import Traced
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.module import cut_module
from amc_env.surgery.plan import Plan, interleave
from amc_env.surgery.program import Program
from amc_env.surgery.size_attributes import Attributes, Candidates, Kind

# The relative L2 error up to which two outputs match.
TOLERANCE = 1e-3
HARD_CODED_HINT = "if forward hard-codes this width, use flatten(1) or the tensor's own shape"
HEADS_HINT = "if forward derives the heads' size from its input's width, keep that size and reshape with -1"
Prunable = TypeVar("Prunable", bound=Group | Block)


class DryRun:
    """Checks that the pruned module runs, and gives the same outputs as the trace pruned by the same plan.

    `model` is a working copy of the whole network, and `example` is an input for its traced module.
    """

    def __init__(self, model: nn.Module, traced: Traced, program: Program) -> None:
        self._model, self.scope, self.program = model, traced.scope, program
        self.example = _perturbed(traced.inputs, program)
        self._whole_example = traced.example if self.scope.wiring else self.example
        original = output_tensors(run_example(self.scope.traced_(copy_module(model, share=True)), self.example))
        self._shapes = [output.shape for output in original]
        # A check that even the unpruned module fails is skipped.
        self._matches_trace = outputs_match(original, self.example.feed(FoldedNetwork(program).outputs))
        self._runs_in_training = _training_error_(copy_module(model), self._whole_example) is None
        self._has_backward: bool | None = None
        self.known_failures: dict[str, str] = {}

    def with_attributes(self, attributes: Attributes) -> "DryRun":
        """The dry run of a program that also changes these size attributes."""
        other = copy.copy(self)
        other.program = self.program.with_attributes(attributes)
        return other

    def repaired(self, groups: Sequence[Group]) -> "DryRun":
        """With the size attributes that let `groups` be cut. Of groups that the same code handles, one is tried.

        If no attributes help some heads, all such heads count as failing. Trying each would take two dry runs.
        """
        found, widths, hopeless = dict(self.program.channels.attributes), self._probed_widths(), dict[str, str]()
        tried: dict[object, tuple[Collection[Kind], str | None]] = {}
        for group in (group for group in groups if group in widths):
            candidates = Candidates(self._model, self.program, group)
            if (candidates.kinds or group.has_heads) and candidates.signature not in tried:
                plan = self._plan({group: widths[group]}, ())
                kinds = candidates.search(partial(self._works_with, plan))
                tried[candidates.signature] = (
                    kinds or (),
                    self._failure(plan) if kinds is None and group.has_heads else None,
                )
            kinds, failure = tried.get(candidates.signature, ((), None))
            found |= candidates.of(kinds)
            hopeless |= {group.name: failure} if failure else {}
        if found.keys() == self.program.channels.attributes.keys() and not hopeless:
            return self
        repaired = self.with_attributes(found)
        repaired.known_failures = self.known_failures | hopeless
        return repaired

    def passes(self) -> bool:
        """Whether `locks` would find no more than the `known_failures`. This takes one dry run."""
        return self._failure(self._plan(self._probed_widths(), ())) is None

    @property
    def sublayer_finder(self) -> SublayerFinder:
        traced = self.scope.traced_(copy_module(self._model, share=True))
        return SublayerFinder(traced, self.example, self.program.trace, self.program.channels)

    def locks(self) -> dict[str, str]:
        """The groups that fail a dry run with about a third of every group removed, with the reasons.

        The cut is deep so that any arithmetic with a width changes the outputs noticeably. It differs between groups to
        expose a `forward` that assumes two widths are equal.
        """
        return self.known_failures | self.failing_groups(self._probed_widths())

    def undroppable(self, blocks: Sequence[Block]) -> dict[str, str]:
        """Those of `blocks` that cannot be dropped, with the reasons.

        One may fail the dry run because `forward` passes it extra arguments, or reads its attributes.
        """
        names = Counter(id(module) for _, module in self._model.named_modules(remove_duplicate=False))
        shared = [
            block.name for block in blocks if any(names[id(self._model.get_submodule(m))] > 1 for m in block.modules)
        ]
        others = [block for block in blocks if block.name not in shared]
        failing = find_failing(others, lambda some: self._failure(Plan({}, tuple(some))))
        return dict.fromkeys(shared, "it is registered under two names") | failing

    def failing_groups(self, widths: Mapping[Group, int], dropped: Sequence[Block] = ()) -> dict[str, str]:
        """The groups that make the dry run fail at these widths, with the reasons."""
        cut = [group for group, width in widths.items() if width < group.width]
        return find_failing(cut, lambda some: self._failure(self._plan({g: widths[g] for g in some}, dropped)))

    def dummy_model(self, widths: Mapping[Group, int], dropped: Sequence[Block]) -> nn.Module:
        """A module with these widths. It keeps each group's first channels, and is not refitted."""
        return cut_module(self._model, self.program, self.program.select(self._plan(widths, dropped)))

    def _probed_widths(self) -> dict[Group, int]:
        widths = {}
        for index, group in enumerate(group for group in self.program.groups if group.lock is None):
            units = group.width // group.step
            widths[group] = group.step * max(units - max(units // 3, 1) - index % 3, min(2, units - 1))
        return {group: width for group, width in widths.items() if group.name not in self.known_failures}

    def _works_with(self, plan: Plan, attributes: Attributes) -> bool:
        return self.with_attributes(attributes)._failure(plan) is None

    def _plan(self, widths: Mapping[Group, int], dropped: Sequence[Block]) -> Plan:
        kept = {group.name: self._first_channels(group, width) for group, width in widths.items()}
        return Plan(kept, tuple(block for block in dropped if block.groups[0] in kept))

    def _first_channels(self, group: Group, width: int) -> tuple[int, ...]:
        """The group's first `width` channels, with the same share taken from each of its parts."""
        channels = self.program.channels
        parts = torch.from_numpy(channels.parts[channels.span(group)])
        return tuple(sorted(interleave(torch.arange(group.width), parts, group.width // group.step)[:width].tolist()))

    def _failure(self, plan: Plan) -> str | None:
        """The reason why the module fails under `plan`, or None if it works."""
        narrower = cut_module(self._model, self.program, self.program.select(plan))
        what, hint = ("at a smaller width", f": {HARD_CODED_HINT}") if plan.kept else ("without it", "")
        if plan.kept and all(group.has_heads for group in self.program.groups if group.name in plan.kept):
            hint = f": {HEADS_HINT}"
        if self.scope.version == FIRST_ANALYSIS and not _attention_widths(narrower) <= _attention_widths(self._model):
            return "nn.MultiheadAttention takes only its full width"
        try:
            if self.scope.wiring:
                run_example(narrower, example_batch(self._whole_example, 1))
            outputs = output_tensors(run_example(self.scope.traced_(narrower), self.example))
            expected = self.example.feed(FoldedNetwork(self.program, plan).outputs)
        except Exception as error:  # the user's forward can raise anything
            return f"a dry run {what} fails{failing_line(error)} ({first_line(error)[:80]}){hint}"
        if [output.shape for output in outputs] != self._shapes:
            return f"a dry run {what} changes the output's shape{hint}"
        if self._matches_trace and not outputs_match(outputs, expected):
            return "a dry run gives wrong outputs: forward calculates with this width, or branches on it"
        if self.scope.output is not None:  # in training mode, the chosen output may be absent
            narrower = cut_module(self._model, self.program, self.program.select(plan))
        if self._runs_in_training and (failure := _training_error_(narrower, self._whole_example)):
            return f"a dry run fails in training mode{failing_line(failure)} ({first_line(failure)[:80]})"
        # An identity returns its input itself. A later in-place operation may overwrite it, although backward needs it.
        if plan.dropped and not _back_propagates(narrower, self._whole_example) and self._original_back_propagates():
            return "without this block, an in-place operation breaks the backward pass"
        return None

    def _original_back_propagates(self) -> bool:
        """The first call runs a backward pass, and later calls reuse its result."""
        if self._has_backward is None:
            self._has_backward = _back_propagates(self._model, self._whole_example)
        return self._has_backward


@torch.no_grad()
def check_runs_on(device: torch.device, model: nn.Module, samples: Batch) -> None:
    try:
        example_batch(samples).feed(working_copy(model, device))
    except Exception as error:  # the user's forward can raise anything
        raise InputError(
            f"the network does not run on {device} ({first_line(error)[:160]}): let forward make its tensors on its "
            "input's device, or give --device cpu"
        ) from error


def find_failing(
    items: Sequence[Prunable], failure_of: Callable[[Sequence[Prunable]], str | None], passing: Sequence[Prunable] = ()
) -> dict[str, str]:
    """By bisection, the `items` to leave out so that the rest pass together, by name and with the reasons.

    `failure_of` returns the reason why a set of items fails, or None. The `passing` items are part of every set tried.
    """
    reason = failure_of([*passing, *items]) if items else None
    if reason is None:
        return {}
    if len(items) == 1:
        return {items[0].name: reason}
    first, second = items[: len(items) // 2], items[len(items) // 2 :]
    found = find_failing(first, failure_of, passing)
    return found | find_failing(second, failure_of, [*passing, *(item for item in first if item.name not in found)])


def outputs_match(first: list[Tensor], second: list[Any]) -> bool:
    """Whether each pair of tensors agrees within `TOLERANCE`. Infinities, such as masked scores, must be equal."""

    def is_near(a: Tensor, b: Tensor) -> bool:
        a, b = (x.double().masked_fill(a.isinf() & (a == b), 0) for x in (a, b))
        return bool(torch.dist(a, b) <= TOLERANCE * a.norm() + 1e-12) and bool(a.isfinite().all())

    others = output_tensors(second)
    return len(first) == len(others) and all(
        a.shape == b.shape and is_near(a, b) for a, b in zip(first, others, strict=True)
    )


def _attention_widths(model: nn.Module) -> set[tuple[str, int]]:
    return {(name, each.embed_dim) for name, each in model.named_modules() if isinstance(each, nn.MultiheadAttention)}


def _perturbed(example: Batch, program: Program) -> Batch:
    """The example with noise added and at another batch size, so that no check passes by chance, as on zeros."""
    generator = torch.Generator().manual_seed(0)
    batch = example_batch(example, TRACED_BATCH + bool(program.trace.batched))

    def add_noise(value: Tensor) -> Tensor:
        return value + torch.rand(value.shape, generator=generator) if value.is_floating_point() else value

    return batch.map(add_noise)


def _training_error_(model: nn.Module, example: Batch) -> Exception | None:
    """Switch `model` to training mode, where auxiliary heads run, and return the error that it raises, if any."""
    try:
        run_example(set_mode_(model, True), example)
    except Exception as error:
        return error
    return None


def _back_propagates(model: nn.Module, example: Batch) -> bool:
    try:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            outputs = output_tensors(
                example.map(Tensor.clone).feed(set_mode_(copy_module(model), True).requires_grad_())
            )
            torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    except Exception:  # the user's forward can raise anything
        return False
    return True
