"""Ctrl-C and SIGTERM always get through, even if they stopped Ray's own servers too."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

POLL_S = 0.25  # how late a deadline or Ctrl-C may be noticed
GRACE_S = 2  # for a call that is healthy to end, before Ray is shut down under it
TIDYING_S = 15

_interrupted = threading.Event()


@contextmanager
def remembering_interrupts() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that lands in a finalizer, and Ray's references all have one."""

    def remember(number: int, frame: FrameType | None) -> None:
        _interrupted.set()
        raise KeyboardInterrupt

    stops = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    ours = [number for number in stops if signal.getsignal(number) is signal.default_int_handler]
    for number in ours:
        signal.signal(number, remember)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.default_int_handler)
        _interrupted.clear()


def raise_if_interrupted() -> None:
    if _interrupted.is_set():
        _interrupted.clear()
        raise KeyboardInterrupt


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """On a thread that the process does not wait for at its exit, as it would for an executor's."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def ends_in_time(tidying: Callable[[], object]) -> bool:
    """If not, it is left to itself: a head that is dying may never answer."""
    if done := bool(wait([future := in_background(tidying)], TIDYING_S).done):
        future.result()
    return done


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For what asks Ray's head. If that is gone, Ray retries for minutes, deaf to signals."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        future = in_background(lambda: function(*args, **kwargs))
        try:
            while not wait([future], POLL_S).done:
                raise_if_interrupted()
        except KeyboardInterrupt:
            wait([future], GRACE_S)
            raise
        return future.result()

    return call
