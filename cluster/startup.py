"""Starts or joins Ray, without contacting an outside host or writing in the user's home."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from unittest import mock

from cluster.errors import Failure

OBJECT_STORE_BYTES = 512 << 20  # Samples travel through storage; only their descriptions pass here.
# Ray reads the token once a process, so all of a process's sessions share one.
TOKEN = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield  # The caller's own session.
        return
    with ExitStack() as stack:
        stack.enter_context(_environment({} if address else _private_environment()))
        empty = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-"))
        import ray

        stack.callback(ray.shutdown)
        # Ray puts the current folder first on every worker's import path, where a user's
        # pipeline.py or stages/ would hide ours.
        with chdir(empty):
            if address:
                _join(address)
            else:
                _start()
        yield


def _private_environment() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback alone, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": TOKEN,  # Given none, Ray writes one to ~/.ray.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
        # Otherwise torch's threads, which wait for each other, crawl beside any other program.
        "RAY_worker_niceness": "0",
        "GOMP_SPINCOUNT": "30000",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _start() -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    with (
        # With the dashboard off, Ray's API server only gathers usage statistics. It probes cloud
        # metadata addresses for them even when they are disabled, and has no switch.
        mock.patch.object(Node, "start_api_server"),
        # These two only follow an autoscaler and the workers' logs, and are slow to start.
        mock.patch.object(Node, "start_monitor"),
        mock.patch.object(Node, "start_log_monitor"),
        # Read when Ray is imported, which the caller's program may have done already.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _system_config={"enable_metrics_collection": False},
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise Failure(f"Cannot join the Ray cluster at {address}: {error}") from error


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
