"""A lean MLflow UI server on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from autotune.schema.errors import AutotuneError, BadInput
from autotune.storage.mlflow.tracking import Tracking, without_credentials

HOST = "127.0.0.1"
USUAL_PORT = 5000
START_TIMEOUT_S = 180


def choose_port(asked: int | None) -> int:
    if asked is not None and not 0 <= asked <= 65535:
        raise BadInput(f"--port {asked} must be from 0 to 65535.")
    for port in (USUAL_PORT, 0) if asked is None else (asked,):
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise BadInput(f"--port {asked} is not free. Choose another, or leave it out.")


@contextmanager
def ui_server(
    tracking: Tracking, port: int, supervised: Callable[[list[str]], list[str]] = list
) -> Iterator[subprocess.Popen[bytes]]:
    """`supervised` puts the command under a process that ends it once standard input closes, even if we are killed."""
    # MLflow's default workers and job runner take six times the memory.
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        f"--host={HOST}",
        f"--port={port}",
        "--workers=1",
    ]
    environment = (
        os.environ
        | {
            "MLFLOW_BACKEND_STORE_URI": tracking.uri,  # not an argument, where `ps` would show its password
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "PYTHONSAFEPATH": "1",  # the server starts another Python, which must not import the user's files either
        }
    )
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
            deadline_s = time.monotonic() + START_TIMEOUT_S
            while not _is_healthy(port):
                if server.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    last_words = without_credentials(log.read().decode(errors="replace"))[-1000:]
                    raise AutotuneError(f"The MLflow UI did not start:\n{last_words}")
                time.sleep(0.2)
            yield server
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(HOST, port, timeout=2)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == http.client.OK
    return False
