"""Pickling tasks for the workers."""

import importlib
import io
import operator
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from amc_env.errors import InputError, first_line

LIBRARY_PATHS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def pack(value: Any, key_of: Callable[[Any], int | None] = lambda part: None) -> bytes:
    """Pickle `value` with cloudpickle, to send it to the workers. The bytes are never stored in a run folder.

    The user's modules are pickled by value, since another machine may not have their files. A part for which `key_of`
    gives a key is replaced by that key.
    """
    from ray import cloudpickle

    class Packer(cloudpickle.CloudPickler):
        persistent_id = staticmethod(key_of)

        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, torch._ops.OpOverload):
                return operator.attrgetter(str(part)), (_Operators(),)
            if type(part) is torch.Tensor and not part.is_sparse and part.untyped_storage().nbytes() > part.nbytes:
                return part.clone().__reduce_ex__(self.proto)  # a slice would take its whole storage along
            return super().reducer_override(part)

    by_value, buffer = cloudpickle.list_registry_pickle_by_value(), io.BytesIO()
    modules = [module for module in list(sys.modules.values()) if _is_user_code(module)]
    modules = [module for module in modules if module.__name__ not in by_value]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        Packer(buffer).dump(value)
    except InputError:
        raise
    except Exception as error:  # the user's objects can raise anything
        raise InputError(
            f"the metric, the reward or the network cannot be sent to the workers ({first_line(error)[:120]}): "
            "remove any open files or locks from it, or leave --workers out"
        ) from error
    finally:
        for module in modules:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


class _Operators:
    """Unpickles as `torch.ops`. An operator cannot be pickled, so the worker looks it up there by name."""

    def __reduce__(self) -> Any:
        return importlib.import_module, ("torch.ops",)


def _is_user_code(module: ModuleType) -> bool:
    """Whether `module` is outside the installed libraries and `amc_env`.

    This project's `models` and `agents` always count, since a worker's folder may hold other modules of those names.
    """
    attributes = getattr(module, "__dict__", {})
    file, name = attributes.get("__file__"), attributes.get("__name__", "")
    if not isinstance(file, str) or not os.path.isabs(file) or sys.modules.get(name) is not module:
        return False
    package = name.partition(".")[0]
    return package in ("models", "agents") or (package != "amc_env" and not file.startswith(LIBRARY_PATHS))
