"""Start a Ray instance that stays on this machine, or join the user's cluster."""

import atexit
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from typing import Any
from unittest import mock

from autotune.schema.cluster import Cluster, Platform
from autotune.schema.errors import AutotuneError
from autotune.schema.request import RaySettings
from autotune.schema.text import MAX_TEXT_BYTES
from autotune.schema.units import MIB
from autotune.tuning.runners.interrupts import ends_in_time
from autotune.tuning.runners.ray import supervisor

MAX_TEMP_PATH_CHARS = 20
"""Ray's sockets lie deep below the temporary folder, and a socket's path has at most 103 bytes."""
INLINE_BYTES = 2 * MAX_TEXT_BYTES
"""An argument of up to this size travels in its call, and not through the object store.

That covers any run. A driver that touches an object store which has just stopped exits at once.
"""


def prepare_environment(address: str | None, platform: Platform = "cpu") -> None:
    """Set the environment variables for Ray. Call this first: Ray reads them as it is imported."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        # Under `uv run`, Ray would otherwise build the workers an environment of their own.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    )
    if address is None:
        _prepare_own_instance()
        _prepare_amd_gpus(platform)


def _prepare_own_instance() -> None:
    """Keep a Ray instance of our own on loopback, behind a token and at normal priority."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        # Despite its name, this is what keeps Ray on loopback on every system.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        # At Ray's default of 15, any other program distorts the timings.
        RAY_worker_niceness="0",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    )
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _prepare_amd_gpus(platform: Platform) -> None:
    """Put the user's choice of AMD GPUs in HIP_VISIBLE_DEVICES, the variable that Ray reads."""
    # On ROCm, torch honours CUDA's variable too.
    if platform == "rocm" and "CUDA_VISIBLE_DEVICES" in os.environ:
        os.environ.setdefault("HIP_VISIBLE_DEVICES", os.environ["CUDA_VISIBLE_DEVICES"])
    # Ray refuses ROCR_VISIBLE_DEVICES alone. HIP counts within that list, so naming all of its
    # GPUs changes nothing.
    rocr_gpus = os.environ.get("ROCR_VISIBLE_DEVICES")
    if rocr_gpus:
        indices = range(len(rocr_gpus.split(",")))
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, indices)))


@contextmanager
def connected(settings: RaySettings, cluster: Cluster, worker_groups: int) -> Iterator[bool]:
    """Connect to Ray within the block, and yield whether the instance is our own.

    Our own has the devices for `worker_groups` groups. If the calling program is already connected,
    its instance is used and left running.
    """
    import ray

    if ray.is_initialized():
        yield False
        return
    parent = None if len(tempfile.gettempdir()) <= MAX_TEMP_PATH_CHARS else "/tmp"
    with (
        _notices_on_stderr(),
        tempfile.TemporaryDirectory(prefix="at", dir=parent, ignore_cleanup_errors=True) as scratch,
        supervisor.supervising(scratch),
    ):
        try:
            # Ray puts the current folder first on its workers' path, where a user's files would
            # hide our modules.
            with chdir(scratch), _sigterm_handler_kept():
                if settings.address is None:
                    _start(scratch, cluster, worker_groups * cluster.devices)
                else:
                    _join(settings.address, settings.start_timeout_s)
            yield settings.address is None
        finally:
            _shut_down()


def _shut_down() -> None:
    """Shut Ray down, or kill its servers if that takes too long.

    Ray's own shutdown disconnects from the head before it stops the servers, and can hang there.
    """
    import ray
    from ray._private import worker

    node = worker._global_node
    ended = False
    try:
        ended = ends_in_time(ray.shutdown)
    finally:
        if not ended:
            atexit.unregister(ray.shutdown)
            if node is not None:  # On a cluster that was joined, it has no processes.
                node.kill_all_processes(check_alive=False)


def _init(**options: Any) -> None:
    import ray

    ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _start(scratch: str, cluster: Cluster, devices: int) -> None:
    """Start a Ray instance of our own, with this many devices and its files in `scratch`."""
    from ray._private import ray_constants
    from ray._private.node import Node

    # Ray may have been imported before the environment was set.
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        # We do not need the API server, which probes the clouds' metadata addresses whatever the
        # settings say.
        with mock.patch.object(Node, "start_api_server"), supervisor.marking_processes(scratch):
            _init(
                address="local",
                num_cpus=devices,
                num_gpus=0 if cluster.platform == "cpu" else devices,
                resources={"TPU": 0},  # Counting TPUs asks a metadata server too.
                include_dashboard=False,
                object_store_memory=128 * MIB,
                _temp_dir=scratch,
                _system_config={
                    "max_direct_call_object_size": INLINE_BYTES,
                    "task_rpc_inlined_bytes_limit": INLINE_BYTES,
                },
            )
    except Exception as error:  # Ray raises a bare Exception when it times out.
        raise AutotuneError(
            f"Ray did not start: {error}\nRun the same command again to go on."
        ) from error


def _join(address: str, timeout_s: float) -> None:
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            # Check the address first: Ray would retry for many minutes, and ignore signals.
            socket.create_connection((host.strip("[]"), int(port)), timeout_s).close()
        _init(address=address)
    except Exception as error:
        raise AutotuneError(f"ray.address={address} cannot be joined: {error}") from error


@contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Keep Ray's notices, such as of a node's death, off standard output, which is for results."""
    import ray
    from ray._private import worker

    print_logs = worker.print_worker_logs

    def print_to_stderr(data: dict[str, str], print_file: Any, ignore_prefix: bool = False) -> None:
        print_logs(data, sys.stderr, ignore_prefix)

    worker.print_worker_logs = print_to_stderr
    try:
        yield
    finally:
        # After a shutdown that was cut short, Ray's threads live on and can print at any time.
        if not ray.is_initialized():
            worker.print_worker_logs = print_logs


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Restore the SIGTERM handler after the block. Ray's would exit before results are written."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
