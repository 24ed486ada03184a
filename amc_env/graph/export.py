"""Runs `torch.export` with a dynamic batch size and no console output. Errors name the user's line of code."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._decomp import decompositions
from torch.export import Dim, ExportedProgram
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.fx import config as fx_config
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from amc_env.base.formatting import format_shape
from amc_env.data.batch import Batch
from amc_env.data.sizes import sample_at
from amc_env.errors import MEMORY_REMEDY, InputError, TraceError, first_line, is_out_of_memory

Example = Tensor | tuple[Any, ...] | Mapping[str, Any] | Batch
Axes = Sequence[Sequence[int]]
# A batch of 1 would be traced as a constant.
TRACED_BATCH = 2
LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), contextlib.__file__, "<")


def example_batch(example: Example, size: int = TRACED_BATCH) -> Batch:
    """The example's first sample repeated `size` times, as new float32 tensors on the CPU.

    A tensor whose first axis is not the batch's, such as a mask shared by all samples, is copied whole.
    """
    example = (
        example
        if isinstance(example, Batch)
        else Batch(tuple(example) if isinstance(example, tuple | list) else (example,))
    )
    example = example if example.sizes is None else sample_at(example, 0)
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


def export_program(
    model: nn.Module, example: Batch, sources: bool = False, axes: Axes | None = None
) -> ExportedProgram:
    """Export `model`, which must be a copy. `axes` lists, for each input tensor, the dynamic axes beside the batch's.

    With `sources`, each node records its file and line, which a saved model should not reveal.
    """
    _expire_cached_state_(model, example)
    shapes = torch.export.ShapesCollection()
    for value, others in zip(example.tensors, axes or [()] * len(example.tensors), strict=True):
        if value.ndim and len(value) == TRACED_BATCH:
            shapes[value] = dict.fromkeys((0, *others), Dim.AUTO)
    try:
        with (
            suppress_output(),
            mock.patch.object(fx_config, "do_not_emit_stack_traces", not sources),
            _repaired_lstm() if torch.__version__ < "2.14" else contextlib.nullcontext(),
            dynamic_sizes() if any(axes or ()) else contextlib.nullcontext(),
        ):
            call = model, example.args, example.kwargs
            program = torch.export.export(*call, dynamic_shapes=shapes.dynamic_shapes(*call))
    except Exception as error:  # the user's forward can raise anything
        raise TraceError(f"torch.export cannot trace the network{failing_line(error)}{_explain(error)}") from error
    # A comparison with the expired state must not bar a batch of 1. With only the batch axis dynamic, it never does.
    program._guards_code = [guard for guard in program._guards_code if not guard.endswith(".size()[0] != 1")]
    return program


@contextlib.contextmanager
def dynamic_sizes() -> Iterator[None]:
    """Keep the exporter from fixing an RNN's number of steps, or a feature map's size if it is 1 in the example."""
    try:
        with (
            shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
            register_lstm_while_loop_decomposition(),
            register_gru_while_loop_decomposition(),
        ):
            _forget_recurrent_kernels()
            yield
    finally:
        _forget_recurrent_kernels()


def _repaired_lstm() -> contextlib.AbstractContextManager[Any]:
    """torch 2.12 traces an LSTM's last states with one axis too many."""
    faulty = decompositions.one_layer_lstm

    def one_layer(x: Tensor, first_states: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        outputs, states = faulty(x, first_states, *args, **kwargs)
        return outputs, tuple(last.reshape(first.shape) for last, first in zip(states, first_states, strict=True))

    return mock.patch.object(decompositions, "one_layer_lstm", one_layer)


def _forget_recurrent_kernels() -> None:
    """An operator caches the decomposition that an earlier export used."""
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()


def _expire_cached_state_(model: nn.Module, example: Batch) -> None:
    """Run a single sample, so that whatever `forward` caches by its input's shape is computed again in the trace."""
    with contextlib.suppress(Exception):  # a `squeeze()` in `forward` may break a batch of 1
        run_example(model, example_batch(example, 1))


def _explain(error: Exception) -> str:
    """The cause of a failed export, and a way round it."""
    text, elsewhere = first_line(error), "or prune a part that can be traced, with --submodule"
    if isinstance(error, GuardOnDataDependentSymNode) or "data-dependent" in text:
        return f", where its control flow or a size depends on the values in a tensor: use torch.where, {elsewhere}"
    if "PackedSequence" in "".join(traceback.format_tb(error.__traceback__)) or "pack_padded" in failing_line(error):
        return f", because a packed sequence's size depends on its values: run the RNN on the padded batch, {elsewhere}"
    if "numpy" in text.lower() or "data pointer" in text:
        return f", which reads a tensor's memory outside PyTorch: use torch's functions there, {elsewhere}"
    return f" ({text[:160]}): rewrite that line with plain tensor operations, {elsewhere}"


def run_checked(model: Callable[..., Any], example: Batch, name: str = "network") -> Any:
    """`run_example`, with a failure reported as bad input."""
    try:
        return run_example(model, example)
    except InputError:
        raise
    except Exception as error:  # the user's forward can raise anything
        if is_out_of_memory(error):
            shapes = " and ".join(map(format_shape, example.sample_shapes))
            raise InputError(f"there is not enough memory to run the {name} on {shapes}: {MEMORY_REMEDY}") from error
        raise InputError(
            f"the {name} fails on its input{failing_line(error)} ({first_line(error)[:160]}): "
            "give a batch with the shape and type that it was trained on"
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
