"""Exporting networks to ONNX, and running them in ONNX Runtime. The packages for both are optional dependencies."""

import contextlib
import copy
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from amc_env.data.batch import Batch
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, export_program, output_tensors, run_example, suppress_output

PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# PyTorch's dynamo exporter writes no opset below this. The older TorchScript exporter does, and is 20 times faster.
MIN_DYNAMO_OPSET = 18
BATCH_AXIS = "batch"
LOG_FATAL_ONLY = 4


def require_onnx(purpose: str) -> None:
    for package in PACKAGES:
        try:
            found = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            found = None
        if found is None:
            raise InputError(f"{purpose} needs {package}: run `pip install {' '.join(PACKAGES)}`")


def io_names(kind: str, count: int) -> list[str]:
    """The names of an ONNX graph's inputs or outputs: "input" for one, and "input_0", "input_1", ... for several."""
    return [kind] if count == 1 else [f"{kind}_{number}" for number in range(count)]


def to_onnx(model: nn.Module, example: Batch, opset: int | None, free_batch: bool) -> Any:
    """Export `model` as a `ModelProto`. For a dynamic batch axis (`free_batch`), give `TRACED_BATCH` samples."""
    try:
        if opset is not None and opset < MIN_DYNAMO_OPSET:
            proto = _torchscript_export(model, example, opset, free_batch)
        else:
            with suppress_output():
                program = (
                    export_program(model, example)
                    if free_batch
                    else torch.export.export(model, example.args, example.kwargs)
                )
            proto = _dynamo_export(program, _io_names(model, example), opset, free_batch)
    except InputError:
        raise
    except Exception as error:  # each exporter has many errors of its own
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        remedy = "give a later --opset, or none" if opset else "use the torch runtime and the pt2 format"
        raise InputError(f"the network cannot be written as ONNX ({first_line(error)[:160]}): {remedy}") from error
    written = next(entry.version for entry in proto.opset_import if not entry.domain)
    if opset not in (None, written):
        raise InputError(f"PyTorch cannot write opset {opset} for this network: give --opset {written}, or none")
    return proto


def onnx_for_timing(model: nn.Module, example: Batch) -> bytes:
    """An ONNX file with the fixed shapes of `example`. The faster TorchScript exporter is tried first."""
    with contextlib.suppress(Exception):
        return bytes(_torchscript_export(model, example, MIN_DYNAMO_OPSET - 1, False).SerializeToString())
    return bytes(to_onnx(model, example, None, False).SerializeToString())


def _io_names(model: nn.Module, example: Batch) -> dict[str, Any]:
    outputs = output_tensors(run_example(model, example))
    return {"input_names": io_names("input", len(example.tensors)), "output_names": io_names("output", len(outputs))}


def _dynamo_export(program: ExportedProgram, io_names: dict[str, Any], opset: int | None, free_batch: bool) -> Any:
    with suppress_output():
        exported = torch.onnx.export(program, opset_version=opset, external_data=False, verbose=False, **io_names)
    assert exported is not None
    proto = exported.model_proto
    graph = proto.graph
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param if free_batch else ""
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if batch and axis.dim_param == batch:
                axis.dim_param = BATCH_AXIS
    for node in graph.node:  # remove stack traces, which would reveal the user's paths
        del node.metadata_props[:]
    return proto


def _torchscript_export(model: nn.Module, example: Batch, opset: int, free_batch: bool) -> Any:
    import onnx

    io_names, buffer = _io_names(model, example), io.BytesIO()
    values = (*example.tensors, *output_tensors(run_example(model, example)))
    named = zip((*io_names["input_names"], *io_names["output_names"]), values, strict=True)
    axes = {name: {0: BATCH_AXIS} for name, value in named if free_batch and value.shape[:1] == (TRACED_BATCH,)}
    export: Any = torch.onnx.export
    with suppress_output(), _suppress_native_stdout(), torch.random.fork_rng(devices=[]):
        copies = example.map(Tensor.clone)
        export(
            _traceable(model),
            copies.args,
            buffer,
            kwargs=copies.kwargs,
            dynamo=False,
            opset_version=opset,
            dynamic_axes=axes,
            **io_names,
        )
    return onnx.load_from_string(buffer.getvalue())


def _traceable(model: nn.Module) -> nn.Module:
    """`model`, or a copy whose fx graphs call the Python form of each ATen operator that takes a tensor's size.

    The TorchScript tracer records a size passed to an ATen operator as a constant, which would fix the batch size.
    """
    if not any(isinstance(module, fx.GraphModule) for module in model.modules()):
        return model
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, fx.GraphModule):
            sizes = set()
            for node in module.graph.nodes:
                name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
                if name == "sym_size":
                    node.op, node.target = "call_method", "size"
                    sizes.add(node)
                elif not sizes.isdisjoint(node.all_input_nodes):
                    if name is None:  # arithmetic on sizes
                        sizes.add(node)
                    elif hasattr(Tensor, name) and isinstance(node.args[0], fx.Node):
                        node.op, node.target = "call_method", name
                    else:
                        node.target = getattr(torch, name, node.target)
            module.recompile()
    return model


@contextlib.contextmanager
def _suppress_native_stdout() -> Iterator[None]:
    """Redirect file descriptor 1, because on failure the TorchScript tracer prints its whole graph from C++."""
    sys.stdout.flush()
    saved, devnull = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
        os.close(devnull)


def session(content: bytes, threads: int = 0) -> Callable[..., Sequence[np.ndarray]]:
    """An ONNX Runtime session, as a function from input to output arrays. With 0 `threads`, the runtime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, LOG_FATAL_ONLY
    # Otherwise idle threads keep spinning, and slow down the next session that is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        inference = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot load the network ({first_line(error)[:160]}): try another --opset, or PyTorch"
        ) from error
    inputs = [value.name for value in inference.get_inputs()]
    # Exporters omit unused inputs, so each input's position is read from its name.
    indices = {name: int(name.partition("_")[2] or 0) for name in inputs}
    return lambda *arrays: inference.run(None, {name: arrays[index] for name, index in indices.items()})
