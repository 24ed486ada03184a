"""A fake GPU. It computes on the CPU, but refuses to mix with CPU tensors, and counts host synchronisations."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
# On a real GPU, these operators also accept CPU tensors.
ACCEPTS_CPU_TENSORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
SYNCHRONISING = (
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten._linalg_check_errors.default,
    aten.equal.default,
)


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise RuntimeError("a DeviceTensor is used outside `with PretendDevice()`")

    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendDevice(TorchDispatchMode):
    syncs = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        is_on_device, target = any(isinstance(tensor, DeviceTensor) for tensor in tensors), kwargs.get("device")
        if not is_on_device and (
            target != DEVICE or any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in tensors)
        ):
            return function(*args, **kwargs)
        if (
            is_on_device
            and function not in ACCEPTS_CPU_TENSORS
            and any(t.ndim and not isinstance(t, DeviceTensor) for t in tensors)
        ):
            raise RuntimeError(f"{function} expected all tensors to be on the same device")
        if function is aten.index.Tensor and not isinstance(args[0], DeviceTensor):
            raise RuntimeError("indices should be on the CPU or on the device of the indexed tensor")
        is_leaving = target is not None and target != DEVICE
        self.syncs += function in SYNCHRONISING or (is_leaving and function is aten._to_copy.default)
        cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.values_, (args, kwargs))
        result = function(*cpu_args, **cpu_kwargs | ({} if target is None else {"device": "cpu"}))
        if is_leaving or (function is aten.copy_.default and not isinstance(args[0], DeviceTensor)):
            return result
        return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result))
