"""Small networks of the kinds that users of pruning tools report, and the time that analysing a Swin takes."""

import runpy
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from agents import search
from amc_env import InputError, analyze, load_pruned
from amc_env.base.outputs import output_tensors, plain_output

FILE = "reported.py"
BUDGET = 0.6
HEADER = ["case", "MACs, %", "divergence", "reloads"]
ANALYSIS_HEADER = ["network", "forward pass at batch 32, s", "analysis, s", "forward passes"]


def find_cases(data: Path | None) -> Path:
    files = [folder / FILE for folder in (data, data.resolve().parent) if (folder / FILE).is_file()] if data else []
    if not files:
        raise InputError(f"the reported benchmark needs its cases: give --data a folder with {FILE} in it or beside it")
    return files[0]


def rows(file: Path) -> Iterator[list[str]]:
    """`file` defines `CASES`, which maps a name to a function that returns a network and its data."""
    with warnings.catch_warnings(action="ignore"):
        for name, build in runpy.run_path(str(file))["CASES"].items():
            yield [f"`{name}`", *_measure(build)]


def analysis_row() -> list[str]:
    model, x = torchvision.models.swin_t().eval(), torch.randn(32, 3, 224, 224)
    with torch.no_grad():
        model(x[:2])
        forward, analysis = _seconds(lambda: model(x)), _seconds(lambda: analyze(model, x))
    return ["swin_t", *(f"{value:.1f}" for value in (forward, analysis, analysis / forward))]


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _measure(build: Callable[[], tuple[nn.Module, Any]]) -> list[str]:
    torch.manual_seed(0)
    model, data = build()
    with tempfile.TemporaryDirectory() as out:
        try:
            result = search(model.eval(), data, BUDGET, agent="sensitivity", out=out, quiet=True)
        except InputError as error:
            return [f"refused: {error}", "", ""]
        reloaded = load_pruned(build()[0], out).eval()
    inputs = [x[:4] for x in data[0]] if isinstance(data, tuple) else [default_collate(list(data[:4]))]
    (before, _), (after, ours), (_, theirs) = (count_and_run(m, *inputs) for m in (model, result.model, reloaded))
    is_same = len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
    return [f"{100 * after / before:.1f}", f"{result.after['divergence']:.3f}", "yes" if is_same else "no"]


def count_and_run(model: nn.Module, *inputs: Any) -> tuple[int, list[Tensor]]:
    """PyTorch's count of the operations, and the outputs.

    Fused kernels are switched off, so that attention and LSTMs run as products that the counter knows. A deformable
    convolution is counted as the plain convolution with its weight.
    """
    as_plain = {torch.ops.torchvision.deform_conv2d: lambda x, w, *_, out_shape: 2 * out_shape.numel() * w[1:].numel()}
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=as_plain) as counter,
    ):
        output = model(*inputs)
    return counter.get_total_flops(), output_tensors(plain_output(output))
