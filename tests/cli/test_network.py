"""strace shows what a sweep asks of the network, in a namespace that has only loopback."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from support.commands import BIN

pytestmark = pytest.mark.heavy

NAME_SERVER = "a name server"


def addresses_named(folder, *command):
    """Run the command with only loopback up, and return the addresses that it tried to reach."""
    has_tools = all(map(shutil.which, ["strace", "ip", "unshare"]))
    if not has_tools or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("it needs strace, ip and a user namespace")
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    sending_calls = "trace=connect,sendto,sendmsg,sendmmsg"
    traced = ["strace", "-f", "--seccomp-bpf", "-o", folder / "calls", "-e", sending_calls]
    done = subprocess.run(
        [*isolated, *traced, *command], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    calls = (folder / "calls").read_text(errors="replace")
    # A resolver on loopback passes a name on, so a lookup counts as a contact.
    lookups = {NAME_SERVER} if "port=htons(53)" in calls else set()
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', calls)
    return lookups | {address.removeprefix("::ffff:") for address in addresses}


def test_the_trace_shows_an_address_that_a_child_asks_for(here):
    asks = (
        "import os, socket; "
        "os.wait() if os.fork() else socket.socket().connect_ex(('127.0.0.9', 9))"
    )
    assert addresses_named(here, sys.executable, "-c", asks) == {"127.0.0.9"}


def test_a_default_sweep_contacts_nothing_beyond_loopback(here):
    addresses = addresses_named(here, BIN / "autotune", "sweep")
    assert "127.0.0.1" in addresses
    assert NAME_SERVER not in addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
    assert (here / "sweeps/mlflow.db").exists()
