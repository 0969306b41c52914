"""Make sure that Ctrl-C and SIGTERM get through, even if they stopped Ray's own servers too."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

POLL_S = 0.25
"""A deadline or Ctrl-C may be noticed this late."""
INTERRUPT_GRACE_S = 2
"""The time for a healthy call to end after an interrupt, before Ray is shut down under it."""
CLEANUP_TIMEOUT_S = 15

_interrupted = threading.Event()


@contextmanager
def remembering_interrupts() -> Iterator[None]:
    """Record each interrupt within the block, so that `raise_if_interrupted` can raise it again.

    Python drops a KeyboardInterrupt that is raised in a finalizer, and every Ray reference has one.
    """

    def remember(number: int, frame: FrameType | None) -> None:
        _interrupted.set()
        raise KeyboardInterrupt

    signals = _interrupting_signals()
    for number in signals:
        signal.signal(number, remember)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.default_int_handler)
        _interrupted.clear()


def _interrupting_signals() -> list[signal.Signals]:
    """Return the signals that raise KeyboardInterrupt, and whose handlers this thread may set."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is signal.default_int_handler
    ]


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt, once, if an interrupt has been recorded."""
    if _interrupted.is_set():
        _interrupted.clear()
        raise KeyboardInterrupt


def in_background(call: Callable[[], Returned]) -> Future[Returned]:
    """Start a call on a daemon thread. The process would wait at its exit for an executor's."""
    future: Future[Returned] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def ends_in_time(cleanup: Callable[[], object]) -> bool:
    """Run a cleanup, and return whether it ended in time.

    One that does not is left running, since a Ray head that is dying may never answer.
    """
    future = in_background(cleanup)
    if not wait([future], CLEANUP_TIMEOUT_S).done:
        return False
    future.result()  # This raises the cleanup's error, if it had one.
    return True


def interruptible(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Decorate a function that calls Ray's head, so that an interrupt ends the wait for it.

    If the head is gone, Ray retries for minutes and ignores signals meanwhile.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        future = in_background(lambda: function(*args, **kwargs))
        try:
            while not wait([future], POLL_S).done:
                raise_if_interrupted()
        except KeyboardInterrupt:
            wait([future], INTERRUPT_GRACE_S)
            raise
        return future.result()

    return call
