"""Runs independent branches, called *lanes*, concurrently: on CUDA streams, or on threads."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

MAX_LANES = 4


class Lanes(nn.ModuleList):
    """Runs its modules concurrently, each on its own tuple of arguments. Export and tracing run them in sequence."""

    def forward(self, *arguments: Sequence[Any]) -> list[Any]:
        calls = list(zip(self, arguments, strict=True))
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return [lane(*given) for lane, given in calls]
        if device := next((x.device for x in arguments[0] if torch.is_tensor(x) and x.is_cuda), None):
            return _on_streams(calls, device)
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        others = [_threads(os.getpid()).submit(_run, lane, given, *modes) for lane, given in calls[1:]]
        return [self[0](*arguments[0]), *(other.result() for other in others)]


def _run(lane: nn.Module, arguments: Sequence[Any], is_inference: bool, has_grad: bool) -> Any:
    with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):  # these modes are thread-local
        return lane(*arguments)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(MAX_LANES - 1, "amc-lane")


@cache
def _streams(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device) for _ in range(MAX_LANES)]


def _on_streams(calls: list[tuple[nn.Module, Sequence[Any]]], device: torch.device) -> list[Any]:
    main, streams, results = torch.cuda.current_stream(device), _streams(device)[: len(calls)], []
    for (lane, arguments), stream in zip(calls, streams, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(lane(*arguments))
    for stream in streams:
        main.wait_stream(stream)
    for value in tree_leaves(results):
        if torch.is_tensor(value) and value.is_cuda:
            # Otherwise the lane's stream could reuse this memory while the main stream still reads it.
            value.record_stream(main)
    return results
