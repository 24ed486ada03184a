"""A device that computes on the CPU, but as a GPU refuses to mix with CPU tensors, and counts the waits for it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
# A GPU takes CPU tensors here too.
MIXING = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
WAITING = (
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten._linalg_check_errors.default,
    aten.equal.default,
)


class Far(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        far = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        far.values_ = values
        return far

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise RuntimeError("the pretended device is used outside its mode")

    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendDevice(TorchDispatchMode):
    waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        is_far, target = any(isinstance(tensor, Far) for tensor in tensors), kwargs.get("device")
        if not is_far and (target != DEVICE or any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in tensors)):
            return function(*args, **kwargs)
        if is_far and function not in MIXING and any(t.ndim and not isinstance(t, Far) for t in tensors):
            raise RuntimeError(f"{function} expected all tensors to be on the same device")
        if function is aten.index.Tensor and not isinstance(args[0], Far):
            raise RuntimeError("indices should be on the CPU or on the device of the indexed tensor")
        is_leaving = target is not None and target != DEVICE
        self.waits += function in WAITING or (is_leaving and function is aten._to_copy.default)
        near_args, near_kwargs = tree_map_only(Far, lambda far: far.values_, (args, kwargs))
        result = function(*near_args, **near_kwargs | ({} if target is None else {"device": "cpu"}))
        if is_leaving or (function is aten.copy_.default and not isinstance(args[0], Far)):
            return result
        return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, Far, result))
