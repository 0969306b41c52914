"""A real Slurm of two nodes with two make-believe GPUs each, in namespaces of its own.

Its network has only loopback. Its processes all end with the first, which ends when this one does.
The `sbatch`, `squeue`, `scancel` and `scontrol` in its `bin` enter that network.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
WHAT_SLURM_NEEDS = "it needs slurmctld, slurmd, slurm-client, ip, and root for its namespaces"
PATIENCE_S = 300
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
DefMemPerCPU=100
MailProg=/bin/true
KillWait=2
MessageTimeout=60
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=4000 Gres=gpu:h100:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
PartitionName=DEFAULT Nodes=ALL MaxTime=120 State=UP
PartitionName=gpu Default=YES
PartitionName=urgent PriorityTier=2
PartitionName=closed State=DOWN
PartitionName=small MaxNodes=1 MaxTime=5
"""
# With 127.0.0.1 as the only address, getaddrinfo fails and the daemons die.
START = """\
ip link set lo up && ip addr add 127.0.0.2/8 dev lo || exit 1
slurmctld -D >controller.log 2>&1 &
slurmd -D -N n1 >n1.log 2>&1 &
slurmd -D -N n2 >n2.log 2>&1 &
echo started
read -r until_the_input_closes
"""


def can_start_slurm():
    has_tools = all(map(shutil.which, [*CLIENTS, "slurmctld", "slurmd", "ip", "nsenter"]))
    return has_tools and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode


def wait_until(condition):
    """Return the condition's first true value."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never came to pass"
        time.sleep(0.1)
    return value


class Slurm:
    def __init__(self, folder):
        self.bin = folder / "bin"
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
        }

    def call(self, program, *words):
        environment = os.environ | self.variables
        done = subprocess.run(
            [self.bin / program, *words], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        """Return the ids of the jobs in these states."""
        return self.call("squeue", "--noheader", f"--states={states}", "--format=%i").split()

    def submit(self, *options):
        """Submit a job of somebody else's, and return its id."""
        return self.call("sbatch", "--parsable", "--output=/dev/null", *options)

    def is_idle(self):
        return self.call("sinfo", "--noheader", "--partition=gpu", "--format=%D %T") == "2 idle"


@contextmanager
def two_node_slurm():
    # The folder's path is short, since it holds sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        slurm = Slurm(folder)
        _write_config(folder)
        with subprocess.Popen(
            [*UNSHARE, "bash", "-c", START],
            cwd=folder,
            env=os.environ | slurm.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as first:
            assert first.stdout.readline() == b"started\n"
            _write_clients(slurm.bin, first.pid)
            wait_until(slurm.is_idle)
            yield slurm


def _write_config(folder):
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-1]\n")
    (folder / "gpu0").symlink_to("/dev/null")  # Slurm wants character devices.
    (folder / "gpu1").symlink_to("/dev/zero")
    for name in ("state", "n1", "n2", "bin"):
        (folder / name).mkdir()


def _write_clients(folder, pid):
    for program in CLIENTS:
        # A job is in the namespaces already, and does not see that process.
        real = shutil.which(program)
        (folder / program).write_text(
            f'#!/bin/sh\n[ -n "$SLURMD_NODENAME" ] && exec {real} "$@"\n'
            f'exec nsenter --target {pid} --net {real} "$@"\n'
        )
        (folder / program).chmod(0o755)
