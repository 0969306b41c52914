"""Gloo's threads hold a finished collective's tensors until they next have a core."""

import time
from contextlib import suppress
from pathlib import Path

# A thread's `stat` file gives its name, which is torch's choice, and then its state.
RUNNABLE_WORKER = b"(pt_gloo_runloop) R"
TURN_S = 5e-4  # on an idle machine, long enough for a thread to be scheduled


def wait_for_gloo_threads() -> None:
    """Return once gloo's threads have let go of the collectives that are finished.

    Only Linux shows which threads still wait for a core. Elsewhere this is one short pause.
    """
    time.sleep(TURN_S)
    while _a_worker_is_runnable():
        time.sleep(TURN_S)


def _a_worker_is_runnable() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread may have just ended
            if RUNNABLE_WORKER in (thread / "stat").read_bytes():
                return True
    return False
