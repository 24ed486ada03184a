"""Records the calls of submodules while the whole network runs."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten

from amc_env.base.outputs import CONSTANTS, output_tensors, plain_output
from amc_env.base.reads import TensorReads
from amc_env.data.batch import Batch
from amc_env.graph.export import run_checked


@dataclass
class Call:
    """One call of the submodule `name`. `leaves` and `spec` are its flattened (args, kwargs).

    A tensor among `leaves` is a copy, because the network may overwrite it later. `sources` has, by a leaf's index, the
    earlier call and the index among its `outputs` of a tensor that was passed on unchanged.
    """

    name: str
    leaves: list[Any]
    spec: TreeSpec
    sources: dict[int, tuple[int, int]] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)


def record_calls(
    model: nn.Module, names: Collection[str], example: Batch, reads: TensorReads | None = None
) -> tuple[list[Call], Any]:
    """The calls of the submodules `names`, none inside another, and the network's output.

    `reads` records what the code around those submodules computes with.
    """
    calls, origins = list[Call](), dict[tuple[int, int], tuple[int, int]]()
    reads = reads or TensorReads()

    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        reads.is_paused = True
        leaves, spec = tree_flatten((args, kwargs))
        keys = {index: (id(leaf), leaf._version) for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        calls.append(Call(name, copies, spec, {index: origins[key] for index, key in keys.items() if key in origins}))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        calls[-1].outputs = output_tensors(plain_output(output))
        origins.update({(id(y), y._version): (len(calls) - 1, index) for index, y in enumerate(calls[-1].outputs)})
        reads.is_paused = False

    with ExitStack() as hooks:
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(after))
        return calls, run_checked(model, example)


def call_shapes(model: nn.Module, example: Batch) -> dict[str, list[list[Any]]]:
    """For each submodule that is called, and each call, the leaves of its arguments, with shapes for tensors."""
    found: dict[str, list[list[Any]]] = {}

    def record(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        leaves = tree_flatten((args, kwargs))[0]
        described = [x.shape if isinstance(x, Tensor) else x if isinstance(x, CONSTANTS) else type(x) for x in leaves]
        found.setdefault(name, []).append(described)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        run_checked(model, example)
    return found
