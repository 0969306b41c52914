"""strace shows what a sweep asks of the network, in a namespace that has only loopback."""

import subprocess
import sys

import pytest

from support.commands import BIN
from support.network import (
    WHAT_TRACING_NEEDS,
    addresses_in,
    assert_only_loopback,
    can_trace,
    traced,
)

pytestmark = pytest.mark.heavy


def addresses_named(folder, *command):
    """Run the command with only loopback up, and return the addresses that it tried to reach."""
    if not can_trace():
        pytest.skip(WHAT_TRACING_NEEDS)
    calls = folder / "calls"
    done = subprocess.run(traced(command, calls), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return addresses_in(calls)


def test_the_trace_shows_an_address_that_a_child_asks_for(here):
    asks = (
        "import os, socket; "
        "os.wait() if os.fork() else socket.socket().connect_ex(('127.0.0.9', 9))"
    )
    assert addresses_named(here, sys.executable, "-c", asks) == {"127.0.0.9"}


@pytest.mark.exhaustive  # test_docs.py traces the same sweep, with half of its trials
def test_a_default_sweep_contacts_nothing_beyond_loopback(here):
    assert_only_loopback(addresses_named(here, BIN / "autotune", "sweep"))
    assert (here / "sweeps/mlflow.db").exists()
