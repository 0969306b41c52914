"""The supervisor runs cases in a worker process, and replaces one that hangs, dies or fails."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TextIO

from autotune.schema.cluster import Platform
from autotune.schema.environment import allocator_default
from gpu_check import ROOT
from gpu_check.records import Case, Result

START_TIMEOUT_S = 180  # to import torch from a slow disk
POLL_S = 0.5
STACK_DUMP_S = 1
EXIT_TIMEOUT_S = 10
WORKER_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # as Ray sets it for a sweep's workers
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}


class Worker:
    """A worker has a process group of its own, so that the compiler's children end with it."""

    def __init__(self, platform: Platform, log: TextIO) -> None:
        self.connection: Connection
        self.connection, theirs = Pipe()
        script = ROOT / "scripts" / "check_gpu.py"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, str(script), "--worker-fd", str(theirs.fileno())],
                env=os.environ | WORKER_ENVIRONMENT | allocator_default(platform, os.environ),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def receive(self, timeout_s: float) -> Any:
        """Return the worker's next message.

        Raise EOFError if it has died, and TimeoutError if it stays silent.
        """
        end_s = time.monotonic() + timeout_s
        while not self.connection.poll(POLL_S):
            if self.process.poll() is not None:  # a child that it forked may still hold the pipe
                raise EOFError
            if time.monotonic() > end_s:
                raise TimeoutError
        return self.connection.recv()

    def log_its_stack(self) -> None:
        """Have the worker write its threads' stacks to the log."""
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(STACK_DUMP_S)

    def wait(self) -> None:
        """Wait a while for the process to end. One that is stuck in the GPU's driver never does."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_S)

    def stop(self) -> None:
        """Kill the worker and its children."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.wait()
        self.connection.close()


class Supervisor:
    """A supervisor keeps one warm worker, until a deadline on the monotonic clock."""

    def __init__(self, log: TextIO, deadline_s: float) -> None:
        self._log = log
        self._deadline_s = deadline_s
        self._worker: Worker | None = None

    @property
    def time_left_s(self) -> float:
        """Return the time until the deadline, which is negative after it."""
        return self._deadline_s - time.monotonic()

    def run(self, case: Case, timeout_s: float) -> Result:
        """Return the case's result, even if its worker hangs or dies."""
        start_s = time.monotonic()
        is_new = self._worker is None
        if self._worker is None:
            self._worker = Worker(case.run.problem.cluster.platform, self._log)
        worker = self._worker
        heading = f"== {case.name}: {case.run.recipe.label}, in process {worker.process.pid}"
        print(f"\n{heading}", file=self._log)
        try:
            if is_new:
                worker.receive(min(START_TIMEOUT_S, self.time_left_s))
            worker.connection.send(case)
            result: Result = worker.receive(min(timeout_s, self.time_left_s))
        except TimeoutError:
            cause = "it hung" if self.time_left_s > 0 else "--minutes ran out"
            waited_s = time.monotonic() - start_s
            message = f"No result after {waited_s:.0f} s: {cause}. Its stack is in the log."
            worker.log_its_stack()
            result = Result(status="timeout", message=message)
        except (EOFError, ConnectionError):
            worker.wait()
            message = f"Its process died, with {_ending(worker.process.returncode)}."
            result = Result(status="failed", message=message)
        # An error on a GPU may break every later call in its process. An OOM must not, and the next
        # case checks that.
        if result.status not in ("ok", "oom"):
            self.close()
        return result

    def close(self) -> None:
        """Stop the worker, if there is one. The next case starts another."""
        if self._worker is not None:
            self._worker.stop()
            self._worker = None


def _ending(return_code: int | None) -> str:
    if return_code is not None and return_code < 0:
        return f"signal {-return_code} ({signal.strsignal(-return_code)})"
    return f"exit status {return_code}"
