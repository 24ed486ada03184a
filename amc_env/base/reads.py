"""Records which tensors the running code computes with."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from amc_env.base.outputs import output_tensors


class TensorReads(TorchDispatchMode):
    """Inside this context, `tensor in reads` becomes true once an operator takes it. Reading its shape does not count.

    Nothing is recorded while `is_paused`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self._read: dict[int, Tensor] = {}  # the tensors are kept alive, so that no id is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_paused:
            self._read |= {id(tensor): tensor for tensor in output_tensors((args, kwargs))}
        return func(*args, **(kwargs or {}))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._read
