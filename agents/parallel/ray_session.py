"""Starting a local Ray cluster or joining the user's."""

import importlib.util
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from amc_env.errors import InputError, first_line

LOOPBACK = "127.0.0.1"
NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Otherwise Ray replaces the loopback address with the machine's external one.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray lowers its workers' priority by default. The driver waits for them, so they should run at normal priority.
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
# By default Ray waits a quarter of an hour for an address that does not respond.
SHORT_TIMEOUTS = {"RAY_gcs_server_request_timeout_seconds": "10", "RAY_NUM_REDIS_GET_RETRIES": "2"}
OBJECT_STORE_BYTES = 2**30


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise InputError("workers need Ray: run `pip install ray`")


@contextmanager
def private_ray() -> Iterator[None]:
    """A Ray cluster started inside this context stays on the loopback address, and sends no reports.

    Even with the dashboard and usage statistics turned off, Ray's API server queries the cloud providers' metadata
    addresses to find out where it runs. A search does not need that server, so it is not started.
    """
    with (
        mock.patch.dict(os.environ, NO_USAGE_STATS | LOOPBACK_ONLY | NORMAL_PRIORITY),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        yield


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """Yields the `ray` module, connected to a cluster. If the caller was connected, that is reused and left open."""
    with mock.patch.dict(os.environ, NO_USAGE_STATS | SHORT_TIMEOUTS if address else NO_USAGE_STATS):
        import ray

        was_connected, quiet = ray.is_initialized(), dict[str, Any](logging_level=logging.ERROR, log_to_driver=False)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            if address and not was_connected:
                ray.init(address, **quiet)
            elif not was_connected:
                with private_ray():
                    local = dict[str, Any](num_cpus=workers, object_store_memory=OBJECT_STORE_BYTES)
                    ray.init("local", include_dashboard=False, _node_ip_address=LOOPBACK, **local, **quiet)
        except Exception as error:  # Ray raises many types, most of them built-in
            where = f"at {address}" if address else "on this machine"
            remedy = "check the address, and the cluster's token if it has one" if address else "leave --workers out"
            raise InputError(f"Ray does not start {where} ({first_line(error)[:160]}): {remedy}") from error
        finally:
            if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:  # Ray installs its own
                signal.signal(signal.SIGTERM, handler)
    try:
        yield ray
    finally:
        if not was_connected:
            ray.shutdown()
