"""An interrupt gets through a finalizer, and through a call that never returns."""

import os
import signal
import threading

import pytest

from autotune.tuning.runners.interrupts import (
    interruptible,
    raise_if_interrupted,
    remembering_interrupts,
)


@pytest.fixture(autouse=True)
def sigterm_interrupts():
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGTERM, before) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_that_a_finalizer_dropped_is_raised_again_once():
    class Reference:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with remembering_interrupts():
        raise_if_interrupted()
        Reference()
        with pytest.raises(KeyboardInterrupt):
            raise_if_interrupted()
        raise_if_interrupted()


def test_a_call_that_does_not_return_can_be_interrupted():
    released, returned = threading.Event(), []

    @interruptible
    def stuck():
        os.kill(os.getpid(), signal.SIGTERM)
        returned.append(released.wait(60))

    with pytest.raises(KeyboardInterrupt), remembering_interrupts():
        stuck()
    assert returned == []
    released.set()


def test_results_and_errors_come_through():
    assert interruptible(int)("7") == 7
    with pytest.raises(ValueError, match="seven"):
        interruptible(int)("seven")
