"""strace shows what a command asks of the network, in a namespace that has only loopback."""

import ipaddress
import re
import shutil
import subprocess

NAME_SERVER = "a name server"
WHAT_TRACING_NEEDS = "it needs strace, ip and a user namespace"


def can_trace():
    has_tools = all(map(shutil.which, ["strace", "ip", "unshare"]))
    return has_tools and not subprocess.run(["unshare", "-rn", "true"]).returncode


def traced(command, calls_path):
    """Return the command that runs this one with only loopback up, and records its calls."""
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    sending_calls = "trace=connect,sendto,sendmsg,sendmmsg"
    tracer = ["strace", "-f", "--seccomp-bpf", "-o", calls_path, "-e", sending_calls]
    return [*isolated, *tracer, *command]


def addresses_in(calls_path):
    """Return the addresses that a traced command tried to reach."""
    calls = calls_path.read_text(errors="replace")
    # A resolver on loopback passes a name on, so a lookup counts as a contact.
    lookups = {NAME_SERVER} if "port=htons(53)" in calls else set()
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', calls)
    return lookups | {address.removeprefix("::ffff:") for address in addresses}


def assert_only_loopback(addresses):
    assert "127.0.0.1" in addresses
    assert NAME_SERVER not in addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
