"""This module starts a low-memory server for the MLflow UI, on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO

from autotune.schema.errors import AutotuneError, BadInput
from autotune.storage.mlflow.tracking import Tracking, without_credentials

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
START_TIMEOUT_S = 180


def choose_port(asked: int | None) -> int:
    """Return a free port: the one that was asked for, or else the default one, or else any."""
    if asked is not None and not 0 <= asked <= 65535:
        raise BadInput(f"--port {asked} must be from 0 to 65535.")
    ports = [DEFAULT_PORT, 0] if asked is None else [asked]
    for port in ports:
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise BadInput(f"--port {asked} is not free. Choose another, or leave it out.")


@contextmanager
def ui_server(
    tracking: Tracking, port: int, supervised: Callable[[list[str]], list[str]] = list
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server, and yield its process once it answers.

    `supervised` wraps the command in a supervisor, which ends the server when its standard input
    closes, even if this process is killed.
    """
    command = [sys.executable, "-P", "-m", "mlflow", "server", f"--host={HOST}", f"--port={port}"]
    # MLflow's default workers and job runner take six times the memory.
    command.append("--workers=1")
    environment = {
        **os.environ,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        # As an argument, the URI would show its password in `ps`.
        "MLFLOW_BACKEND_STORE_URI": tracking.uri,
        # The server starts another Python, which must not import the user's files either.
        "PYTHONSAFEPATH": "1",
    }
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            supervised(command),
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as server,
    ):
        try:
            _wait_until_healthy(server, port, log)
            yield server
        finally:
            server.terminate()


def _wait_until_healthy(server: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
    """Raise AutotuneError, with the end of the log, if the server exits or takes too long."""
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while not _is_healthy(port):
        if server.poll() is not None or time.monotonic() > deadline_s:
            log.seek(0)
            output = without_credentials(log.read().decode(errors="replace"))
            raise AutotuneError(f"The MLflow UI did not start:\n{output[-1000:]}")
        time.sleep(0.2)


def _is_healthy(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(HOST, port, timeout=2)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == http.client.OK
    return False
