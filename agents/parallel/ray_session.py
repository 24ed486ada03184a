"""Starting Ray, or joining the user's, and packing what its workers need."""

import importlib.util
import io
import logging
import operator
import os
import site
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from amc_env.errors import InputError, first_line

LOOPBACK = "127.0.0.1"
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# With this, Ray takes the loopback address as it is, and does not look for the machine's outer one.
LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# The driver waits for the workers, so they should not give way to every other program.
EQUAL = {"RAY_worker_niceness": "0"}
# Ray's own patience with an address where nothing answers is a quarter of an hour.
BRIEF = {"RAY_gcs_server_request_timeout_seconds": "10", "RAY_NUM_REDIS_GET_RETRIES": "2"}
OBJECT_STORE_BYTES = 2**30
LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise InputError("workers need Ray: run `pip install ray`")


@contextmanager
def private_ray() -> Iterator[None]:
    """A Ray started in here stays on the loopback address, and tells nobody of itself.

    Even with the dashboard and the reports turned off, its API server asks the clouds' metadata addresses where it
    runs. Nothing of ours needs that server, so it is not started.
    """
    with (
        mock.patch.dict(os.environ, NO_REPORTS | LOCAL | EQUAL),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        yield


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller had is used, and left open."""
    with mock.patch.dict(os.environ, NO_REPORTS | BRIEF if address else NO_REPORTS):
        import ray

        was_connected, quiet = ray.is_initialized(), dict[str, Any](logging_level=logging.ERROR, log_to_driver=False)
        try:
            if address and not was_connected:
                ray.init(address, **quiet)
            elif not was_connected:
                with private_ray():
                    local = dict[str, Any](num_cpus=workers, object_store_memory=OBJECT_STORE_BYTES)
                    ray.init("local", include_dashboard=False, _node_ip_address=LOOPBACK, **local, **quiet)
        except Exception as error:  # Ray has many, and most are plain ones
            place = f"at {address}" if address else "here"
            remedy = "check the address, and the cluster's token if it has one" if address else "leave --workers out"
            raise InputError(f"Ray does not start {place} ({first_line(error)[:160]}): {remedy}") from error
    try:
        yield ray
    finally:
        if not was_connected:
            ray.shutdown()


def pack(value: Any) -> bytes:
    """For our own workers only. The user's code goes along as code, since another machine may not have its files."""
    from ray import cloudpickle

    class Packer(cloudpickle.CloudPickler):
        dispatch_table = ChainMap(  # noqa: RUF012
            {torch._ops.OpOverload: lambda op: (operator.attrgetter(str(op)), (_Operators(),))},
            cloudpickle.CloudPickler.dispatch_table,
        )

    modules, buffer = list(filter(_is_users, list(sys.modules.values()))), io.BytesIO()
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        Packer(buffer).dump(value)
    except Exception as error:  # the user's objects can raise anything
        raise InputError(
            f"the metric or the network cannot be sent to the workers ({first_line(error)[:120]}): let it hold no open "
            "files or locks, or leave --workers out"
        ) from error
    finally:
        for module in modules:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


class _Operators:
    """Arrives as `torch.ops`. An operator cannot be pickled, so it is looked up there by name."""

    def __reduce__(self) -> Any:
        return importlib.import_module, ("torch.ops",)


def _is_users(module: ModuleType) -> bool:
    """Our `models` counts too, since a worker's folder may hold another of that name."""
    known = getattr(module, "__dict__", {})
    file, name = known.get("__file__"), known.get("__name__", "")
    if not isinstance(file, str) or not os.path.isabs(file) or sys.modules.get(name) is not module:
        return False
    package = name.partition(".")[0]
    return package == "models" or (package != "amc_env" and not file.startswith(LIBRARIES))
