"""Why a command gave too few steps. Its output is read for that only once it is known to have failed."""

import re
import signal
from collections import deque

from autotune.schema.run import Failure
from autotune.workers.retries import MACHINE_TROUBLE

DEVICE_OOM = re.compile(r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|BLAS_STATUS_ALLOC_FAILED|'out of memory'")
HOST_OOM = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|\bMemoryError\b|oom[-_]kill")
SURVIVED = re.compile(r"out of resource|Ignoring this choice")  # Inductor, as it tries kernels
EXCEPTION = re.compile(r"\b[\w.]*(Error|Exception): .*|\berror: .*")
LOST_RANK = re.compile(r"Signal 9 \(SIGKILL\)|node failure", re.IGNORECASE)  # as torchrun and srun put it
TAIL_LINES = 60
LONGEST_QUOTE = 300


class Ending:
    """What was printed since the last step. An error that the script has trained on from was not its end."""

    def __init__(self, *, on_a_cpu: bool) -> None:
        self._on_a_cpu = on_a_cpu
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._exception = ""  # the first: when one rank goes, its peers fail with errors about their connections
        self.oom: Failure | None = None

    def read(self, line: str) -> None:
        self._tail.append(line)
        if SURVIVED.search(line):
            return
        if not self.oom and (found := DEVICE_OOM.search(line) or HOST_OOM.search(line)):
            self.oom = Failure(status="oom", message=_quote(line), of_host=found.re is HOST_OOM and not self._on_a_cpu)
        if not self._exception and "Warning" not in line and (found := EXCEPTION.search(line)):
            self._exception = found[0]

    def failure(self, exit_status: int | None, timeout_s: float, steps: int, *, stalled: bool) -> Failure:
        """No exit status means that it was stopped at its deadline."""
        tail = "\n".join(self._tail)
        if self.oom:
            return Failure(status="oom", message=self.oom.message, traceback=tail, of_host=self.oom.of_host)
        unread = " No line of its log gives a step's time: print the JSON line, or set trainer.pattern." * (not steps)
        if exit_status is None:
            message = f"Not finished after {timeout_s:.0f} s (trainer.timeout_s).{unread}"
            return Failure(status="timeout", message=message, traceback=tail, of_machine=stalled and steps > 0)
        if exit_status == 0:
            message = "It ended before a step was timed." + (unread or " Let it run trainer.steps steps.")
            return Failure(status="failed", message=message, traceback=tail)
        cause = self._exception or next((line for line in reversed(self._tail) if line.strip()), "")
        message = f"{_ended(exit_status)} {_quote(cause)}".strip()
        of_machine = exit_status == -signal.SIGKILL or bool(MACHINE_TROUBLE.search(cause) or LOST_RANK.search(tail))
        return Failure(status="failed", message=message, traceback=tail, of_machine=of_machine)


def _ended(exit_status: int) -> str:
    if exit_status > 0:
        return f"It exited with status {exit_status}."
    hint = ", as happens when a host runs out of memory" * (exit_status == -signal.SIGKILL)
    return f"It was ended by signal {-exit_status} ({signal.strsignal(-exit_status)}){hint}."


def _quote(line: str) -> str:
    return line.strip()[:LONGEST_QUOTE]
