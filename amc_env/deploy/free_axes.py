"""Exports a network so that it takes other image sizes and sequence lengths, where the module itself does."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.export import ExportedProgram

from amc_env.base.outputs import output_tensors
from amc_env.data.batch import Batch
from amc_env.data.sizes import resized
from amc_env.graph.export import export_program, run_example
from amc_env.surgery.dry_run import outputs_match

# For each input tensor, the names of its dynamic axes other than the batch's, by axis.
NamedAxes = Sequence[Mapping[int, str]]
NAMES = {1: ("sequence",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def export_resizable(model: nn.Module, example: Batch, blank: Batch) -> tuple[ExportedProgram, NamedAxes, bool]:
    """`model` must be a working copy. It is traced on `blank`, and checked on `example`, which has real values.

    An axis is dynamic only if the program then matches the module, both at the example's size and at another. The
    last result is false if the program refuses a size one larger that the module takes, as if `forward` branches on it.
    """
    if lengths := _other_lengths(model, example):
        with contextlib.suppress(Exception):  # the exporter and the program have many errors of their own
            tried = [[axis for tensor, axis in lengths if tensor == index] for index in range(len(example.tensors))]
            program = export_program(model, blank, axes=tried)
            axes, exported = _named_axes(program), program.module()
            run_example(exported, example[:1])
            other = _with_lengths(example, {key: length for key, length in lengths.items() if key[1] in axes[key[0]]})
            outputs = ([output_tensors(run_example(each, x)) for each in (model, exported)] for x in (example, other))
            if all(outputs_match(*pair) for pair in outputs):
                return program, axes, _takes_next_size(model, exported, example, axes)
    return export_program(model, blank), [{} for _ in example.tensors], True


def _takes_next_size(model: nn.Module, exported: nn.Module, example: Batch, axes: NamedAxes) -> bool:
    free = [(index, axis) for index, named in enumerate(axes) for axis in named]
    larger = _with_lengths(example, {(index, axis): example.tensors[index].shape[axis] + 1 for index, axis in free})
    try:
        expected = output_tensors(run_example(model, larger))
    except Exception:  # the module itself does not take this size
        return True
    with contextlib.suppress(Exception):
        return outputs_match(expected, output_tensors(run_example(exported, larger)))
    return False


def at_other_size(model: nn.Module, example: Batch, axes: NamedAxes) -> Batch:
    """The example with other lengths along `axes`, at which `model` runs."""
    lengths = _other_lengths(model, example, axes)
    return _with_lengths(example, lengths)


def _other_lengths(model: nn.Module, example: Batch, only: NamedAxes | None = None) -> dict[tuple[int, int], int]:
    """By (tensor, axis), a length other than the example's at which the network runs: double, or else half."""
    found: dict[tuple[int, int], int] = {}
    for members in _alike_axes(example.sample_shapes):
        members = [key for key in members if key not in found and (only is None or key[1] in only[key[0]])]
        length = example.tensors[members[0][0]].shape[members[0][1]] if members else 0
        for other in filter(None, (2 * length, length // 2)):
            with contextlib.suppress(Exception):  # the user's forward can raise anything
                run_example(model, _with_lengths(example, found | dict.fromkeys(members, other)))
                found |= dict.fromkeys(members, other)
                break
    return found


def _alike_axes(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[tuple[int, int]]]:
    """Each axis together with the other tensors' axes that probably change with it, as a mask's do, and then alone."""
    for index, shape in enumerate(shapes):
        for axis, length in enumerate(shape):
            members = []
            for number, other in enumerate(shapes):
                places = axis + len(other) - len(shape), axis
                members += [(number, at + 1) for at in places if 0 <= at < len(other) and other[at] == length][:1]
            if length > 1:
                yield from [members, [(index, axis + 1)]] if len(members) > 1 else [members]


def _with_lengths(example: Batch, lengths: Mapping[tuple[int, int], int]) -> Batch:
    shapes = enumerate(example.sample_shapes)
    return resized(example, [tuple(lengths.get((i, a), n) for a, n in enumerate(shape, 1)) for i, shape in shapes])


def _named_axes(program: ExportedProgram) -> NamedAxes:
    """Axes that must be equally long share a name."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    names: dict[str, str] = {}
    found = []
    for tensor in output_tensors(
        [values.get(name) for name in program.graph_signature.user_inputs if isinstance(name, str)]
    ):
        sizes = enumerate(tensor.shape)
        free = {a: str(n) for a, n in sizes if a and isinstance(n, torch.SymInt) and not n.node.expr.is_number}
        for symbol, name in zip(free.values(), NAMES.get(len(free), ["size"] * len(free)), strict=True):
            taken = sum(each.startswith(name) for each in names.values())
            names.setdefault(symbol, f"{name}_{taken + 1}" if taken else name)
        found.append({axis: names[symbol] for axis, symbol in free.items()})
    return found
