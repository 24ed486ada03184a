"""Avoids a crash in PyTorch's CPU backend, which pruning makes likely because it leaves layers with few channels."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
CONVOLUTIONS = (torch.conv2d, torch.conv_transpose2d, aten.conv2d.default, aten.conv_transpose2d.input)
# The number of floats in the widest vector registers.
VECTOR_WIDTH = 16


class SafeNarrowConvolutions(TorchFunctionMode):
    """In this context, a strided 1 x 1 convolution with few channels runs in the channels-first layout.

    In the channels-last layout, oneDNN's weight gradient for it corrupts memory (torch 2.14, AVX2, under 8 inputs).
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in CONVOLUTIONS and len(args) > 1:
            x, weight, *others = args
            stride = others[1] if len(others) > 1 else kwargs.get("stride", 1)
            is_strided = max(stride if isinstance(stride, tuple | list) else [stride]) > 1
            if is_strided and x.is_cpu and weight.shape[2:] == (1, 1) and min(weight.shape[:2]) < VECTOR_WIDTH:
                # `clone`, unlike `contiguous`, also restrides a tensor whose layout is ambiguous.
                args = (*(each.clone(memory_format=torch.contiguous_format) for each in (x, weight)), *others)
        return function(*args, **kwargs)
