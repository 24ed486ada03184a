"""Runs `torch.export` with a dynamic batch size and no console output. Errors name the user's line of code."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import config as fx_config
from torch.utils._pytree import tree_leaves

from amc_env.data.batch import Batch
from amc_env.errors import InputError, first_line

Example = Tensor | tuple[Any, ...] | Batch
# A batch of 1 would be traced as a constant.
TRACED_BATCH = 2
LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), contextlib.__file__, "<")


def example_batch(example: Example, size: int = TRACED_BATCH) -> Batch:
    """The example's first sample repeated `size` times, as new float32 tensors on the CPU.

    A tensor whose first axis is not the batch's, such as a mask shared by all samples, is copied whole.
    """
    if not isinstance(example, Batch):
        example = Batch(tuple(example) if isinstance(example, tuple | list) else (example,))
    sizes = [len(tensor) for tensor in example.tensors if tensor.ndim]
    if not sizes or not sizes[0]:
        raise InputError("the example contains no samples: give an input tensor, or a tuple of forward's arguments")

    def prepare(value: Tensor) -> Tensor:
        value = value.detach().cpu()
        value = torch.cat([value[:1]] * size) if value.ndim and len(value) == sizes[0] else value.clone()
        return value.float() if value.is_floating_point() else value

    return example.without_target().map(prepare)


def run_example(model: Callable[..., Any], example: Batch) -> Any:
    """The network's output, with a fixed seed. It runs on copies, because `forward` may write into its input."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return example.map(Tensor.clone).feed(model)


def output_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def export_program(model: nn.Module, example: Batch, sources: bool = False) -> ExportedProgram:
    """Export `model`. With `sources`, each node records its file and line, which a saved model should not reveal."""
    shapes = torch.export.ShapesCollection()
    for value in example.tensors:
        if value.ndim and len(value) == TRACED_BATCH:
            shapes[value] = {0: Dim.AUTO}
    try:
        with suppress_output(), mock.patch.object(fx_config, "do_not_emit_stack_traces", not sources):
            call = model, example.args, example.kwargs
            return torch.export.export(*call, dynamic_shapes=shapes.dynamic_shapes(*call))
    except Exception as error:  # the user's forward can raise anything
        raise InputError(
            f"torch.export cannot trace the network{failing_line(error)} ({first_line(error)[:160]}): "
            "make forward's control flow depend on shapes alone, never on the values in a tensor"
        ) from error


def failing_line(error: BaseException) -> str:
    """The text " at FILE:LINE `code`" for the innermost frame in the user's code, or an empty string."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(LIBRARY_FOLDERS):
            return f" at {Path(frame.filename).name}:{frame.lineno} `{frame.line}`"
    return ""


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    """Silence logging, warnings and stderr. The exporter prints whole graphs on failure, and warns about itself."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
