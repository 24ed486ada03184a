"""Exporting networks to ONNX, and running them in ONNX Runtime. The packages for both are optional dependencies."""

import contextlib
import copy
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from amc_env.base.outputs import output_tensors
from amc_env.base.telemetry import turn_telemetry_off_
from amc_env.data.batch import Batch
from amc_env.deploy.free_axes import NamedAxes
from amc_env.deploy.onnx_storage import is_large, save_onnx
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, dynamic_sizes, export_program, run_example, suppress_output

PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# PyTorch's dynamo exporter writes no opset below this. The older TorchScript exporter does, and is 20 times faster.
MIN_DYNAMO_OPSET = 18
BATCH_AXIS = "batch"
LOG_FATAL_ONLY = 4


def require_onnx(purpose: str) -> None:
    turn_telemetry_off_()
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


def input_names(example: Batch) -> list[str]:
    """Inputs that the network takes by keyword or in a dict keep their names, if those differ. Others are numbered."""
    names = replace(example, parameters=()).names
    return names if all(names) and len(set(names)) == len(names) else io_names("input", len(names))


def to_onnx(model: nn.Module, example: Batch, opset: int | None, axes: NamedAxes | None) -> Any:
    """Export a `ModelProto`. With `axes`, those and the batch axis are dynamic: give `TRACED_BATCH` samples."""
    try:
        if opset is not None and opset < MIN_DYNAMO_OPSET:
            proto = _torchscript_export(model, example, opset, axes)
        else:
            with suppress_output():
                program = (
                    export_program(model, example, axes=[list(each) for each in axes])
                    if axes is not None
                    else torch.export.export(model, example.args, example.kwargs)
                )
            proto = _dynamo_export(program, _io_names(model, example), opset, axes)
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


def takes_any_size(proto: Any) -> bool:
    """Whether an input has a dynamic axis beside the batch's."""
    return any(axis.dim_param for value in proto.graph.input for axis in value.type.tensor_type.shape.dim[1:])


def onnx_for_timing(model: nn.Module, example: Batch) -> bytes:
    """An ONNX file with the fixed shapes of `example`. The faster TorchScript exporter is tried first."""
    if example.is_listed:
        raise InputError(
            "a network that takes a list of samples has no ONNX form: time it in torch, or give --submodule"
        )
    with contextlib.suppress(Exception):
        return bytes(_torchscript_export(model, example, MIN_DYNAMO_OPSET - 1, None).SerializeToString())
    if is_large(proto := to_onnx(model, example, None, None)):
        raise InputError("a network of over 2 GB cannot be timed as one ONNX file: time it in torch")
    return bytes(proto.SerializeToString())


def _io_names(model: nn.Module, example: Batch) -> dict[str, Any]:
    outputs = output_tensors(run_example(model, example))
    return {"input_names": input_names(example), "output_names": io_names("output", len(outputs))}


def _dynamo_export(
    program: ExportedProgram, io_names: dict[str, Any], opset: int | None, axes: NamedAxes | None
) -> Any:
    with suppress_output(), dynamic_sizes() if any(axes or ()) else contextlib.nullcontext():
        exported = torch.onnx.export(program, opset_version=opset, external_data=False, verbose=False, **io_names)
    assert exported is not None
    proto = exported.model_proto
    graph = proto.graph
    dims = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    names = {
        dims[name][axis].dim_param: axis_name
        for name, named in zip(io_names["input_names"], axes or (), strict=False)
        for axis, axis_name in {0: BATCH_AXIS, **named}.items()
        if name in dims and dims[name][axis].dim_param
    }
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = re.sub(r"\w+", lambda symbol: names.get(symbol[0], symbol[0]), axis.dim_param)
    for node in graph.node:  # remove stack traces, which would reveal the user's paths
        del node.metadata_props[:]
    return proto


def _torchscript_export(model: nn.Module, example: Batch, opset: int, axes: NamedAxes | None) -> Any:
    import onnx

    io_names = _io_names(model, example)
    values = (*example.tensors, *output_tensors(run_example(model, example)))
    named = zip((*io_names["input_names"], *io_names["output_names"]), values, strict=True)
    dynamic = {name: {0: BATCH_AXIS} for name, value in named if axes and value.shape[:1] == (TRACED_BATCH,)}
    for name, named_axes in zip(io_names["input_names"], axes or (), strict=False):
        dynamic[name] = {**dynamic.get(name, {}), **named_axes}
    export: Any = torch.onnx.export
    with (
        tempfile.TemporaryDirectory() as scratch,
        suppress_output(),
        _suppress_native_stdout(),
        torch.random.fork_rng(devices=[]),
    ):
        copies, file = example.map(Tensor.clone), os.path.join(scratch, "model.onnx")
        export(
            _traceable(model),
            copies.args,
            file,
            kwargs=copies.kwargs,
            dynamo=False,
            opset_version=opset,
            dynamic_axes=dynamic,
            **io_names,
        )
        return onnx.load(file)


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


def session(model: Any, threads: int = 0, names: Sequence[str] = ()) -> Callable[..., Sequence[np.ndarray]]:
    """An ONNX Runtime session, as a function from input to output arrays. With 0 `threads`, the runtime chooses.

    `model` is a `ModelProto` or its bytes. `names` are the `input_names`. Without them, the inputs are numbered.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, LOG_FATAL_ONLY
    # Otherwise idle threads keep spinning, and slow down the next session that is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if not isinstance(model, bytes) and is_large(model):
                save_onnx(Path(scratch, "model.onnx"), model)
                model = os.path.join(scratch, "model.onnx")
            elif not isinstance(model, bytes):
                model = model.SerializeToString()
            inference = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime cannot load the network ({first_line(error)[:160]}): try another --opset, or PyTorch"
        ) from error
    used = {value.name for value in inference.get_inputs()}  # exporters omit unused inputs

    def run(*arrays: np.ndarray) -> Any:
        named = zip(names or io_names("input", len(arrays)), arrays, strict=True)
        return inference.run(None, {name: array for name, array in named if name in used})

    return run
