"""Networks as ONNX files, and running those in ONNX Runtime. Both packages are an extra."""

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
# PyTorch's present exporter writes no opset below this. Its tracing one does, and takes a twentieth of the time.
MIN_MODERN_OPSET = 18
BATCH_AXIS = "batch"
ONLY_FATAL = 4


def require_onnx(purpose: str) -> None:
    for package in PACKAGES:
        try:
            found = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            found = None
        if found is None:
            raise InputError(f"{purpose} needs {package}: run `pip install {' '.join(PACKAGES)}`")


def names(kind: str, count: int) -> list[str]:
    return [kind] if count == 1 else [f"{kind}_{number}" for number in range(count)]


def to_onnx(model: nn.Module, example: Batch, opset: int | None, free_batch: bool) -> Any:
    """The `ModelProto`. With `free_batch`, `example` is a batch of `TRACED_BATCH`."""
    try:
        if opset is not None and opset < MIN_MODERN_OPSET:
            proto = _traced(model, example, opset, free_batch)
        else:
            with suppress_output():
                program = (
                    export_program(model, example)
                    if free_batch
                    else torch.export.export(model, example.args, example.kwargs)
                )
            proto = _translated(program, _interface(model, example), opset, free_batch)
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
    """A file to be timed, for these very shapes."""
    with contextlib.suppress(Exception):
        return bytes(_traced(model, example, MIN_MODERN_OPSET - 1, False).SerializeToString())
    return bytes(to_onnx(model, example, None, False).SerializeToString())


def _interface(model: nn.Module, example: Batch) -> dict[str, Any]:
    outputs = output_tensors(run_example(model, example))
    return {"input_names": names("input", len(example.tensors)), "output_names": names("output", len(outputs))}


def _translated(program: ExportedProgram, interface: dict[str, Any], opset: int | None, free_batch: bool) -> Any:
    with suppress_output():
        exported = torch.onnx.export(program, opset_version=opset, external_data=False, verbose=False, **interface)
    assert exported is not None
    proto = exported.model_proto
    graph = proto.graph
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param if free_batch else ""
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if batch and axis.dim_param == batch:
                axis.dim_param = BATCH_AXIS
    for node in graph.node:  # stack traces, which name the user's folders
        del node.metadata_props[:]
    return proto


def _traced(model: nn.Module, example: Batch, opset: int, free_batch: bool) -> Any:
    import onnx

    interface, buffer = _interface(model, example), io.BytesIO()
    values = (*example.tensors, *output_tensors(run_example(model, example)))
    named = zip((*interface["input_names"], *interface["output_names"]), values, strict=True)
    axes = {name: {0: BATCH_AXIS} for name, value in named if free_batch and value.shape[:1] == (TRACED_BATCH,)}
    export: Any = torch.onnx.export
    with suppress_output(), _silenced(), torch.random.fork_rng(devices=[]):
        copies = example.map(Tensor.clone)
        export(
            _traceable(model),
            copies.args,
            buffer,
            kwargs=copies.kwargs,
            dynamo=False,
            opset_version=opset,
            dynamic_axes=axes,
            **interface,
        )
    return onnx.load_from_string(buffer.getvalue())


def _traceable(model: nn.Module) -> nn.Module:
    """The tracer takes the sizes given to an ATen operator for constants, but not those given to its Python form."""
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
def _silenced() -> Iterator[None]:
    """When it fails, the tracer prints its whole graph from C++."""
    sys.stdout.flush()
    saved, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
        os.close(nowhere)


def session(content: bytes, threads: int = 0) -> Callable[..., Sequence[np.ndarray]]:
    """A function from the input arrays to the output arrays. With 0 `threads`, the runtime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, ONLY_FATAL
    # Idle threads would otherwise spin on, and slow the session whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        running = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot load the network ({first_line(error)[:160]}): try another --opset, or PyTorch"
        ) from error
    inputs = [value.name for value in running.get_inputs()]
    # An exporter leaves out an input that nothing reads.
    places = [int(name.partition("_")[2] or 0) for name in inputs]
    return lambda *arrays: running.run(None, {name: arrays[place] for name, place in zip(inputs, places, strict=True)})
