"""Turn a loop that calls back, as the Trainer's does, into a generator, as a trainer must be."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


class _Closed(BaseException):
    """This unwinds the loop once its generator is closed. No `except Exception` stops it."""


def stepwise(loop: Callable[[Callable[[Item], None]], None]) -> Iterator[Item]:
    """Yield each item that the loop passes to its argument, and raise what the loop raises.

    The loop has a thread of its own, which runs only while the next item is waited for.
    """
    items = SimpleQueue[list[Item]]()  # An empty list says that the loop has ended.
    may_go_on = SimpleQueue[bool]()
    errors: list[BaseException] = []

    def emit(item: Item) -> None:
        items.put([item])
        if not may_go_on.get():
            raise _Closed

    def run() -> None:
        try:
            loop(emit)
        except _Closed:
            pass
        except BaseException as error:
            errors.append(error)
        items.put([])

    thread = threading.Thread(target=run, name="trainer", daemon=True)
    thread.start()
    try:
        while emitted := items.get():
            yield emitted[0]
            may_go_on.put(True)
    finally:
        may_go_on.put(False)
        thread.join()
    if errors:
        raise errors.pop()
