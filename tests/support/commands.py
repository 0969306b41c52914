"""The installed command, as a user runs it."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SMALL = [
    "model=tiny",
    "cluster=cpu",
    "model.layers=2",
    "model.hidden=64",
    "model.ffn_hidden=128",
    "model.vocab=512",
    "job.seq_len=64",
    "job.global_batch=8",
    "trainer.steps=4",
]
STAND_IN_SWEEP = [
    "sweep",
    *SMALL,
    "cluster.devices=1",
    "parallelism=none",
    "memory=none",
    "search.concurrency=1",
    "search.sampler=grid",
    "--json",
]


def autotune(*words, status=0, **options):
    done = subprocess.run([BIN / "autotune", *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert "The report was not written" not in done.stderr, done.stderr
    return done


def _heed_ctrl_c():
    """Tests that a shell started in the background ignore it, and their children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def running(*words, **options):
    with psutil.Popen(
        [BIN / "autotune", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_heed_ctrl_c,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for started in [*process.children(recursive=True), process]:
                    started.kill()


def still_running(processes, timeout_s=20):
    _, alive = psutil.wait_procs(processes, timeout=timeout_s)
    return [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
