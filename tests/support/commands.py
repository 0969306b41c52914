"""The `autotune` command: installed, as a user runs it, or called in the test's own process."""

import io
import os
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import psutil

from autotune.cli.main import main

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
# This tries every micro-batch in order, on one rank. A test adds the trainer that it needs.
GRID_SWEEP = [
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
    """Run the installed command, check its exit status, and return the finished process."""
    done = subprocess.run(
        [BIN / "autotune", *map(str, words)], capture_output=True, text=True, timeout=600, **options
    )
    return _checked(done, status)


def in_process(*words, status=0, cwd=".", env=None):
    """Do what `autotune` does, without the seconds that a new process takes.

    To run trials, also use the `fake_ray` fixture.
    """
    words = [str(word) for word in words]
    stdout, stderr = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    environment = mock.patch.dict(os.environ, env or {}, clear=env is not None)
    with chdir(cwd), environment, redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            returned = main(words)
        except SystemExit as stop:  # argparse's way to end
            returned = stop.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return _checked(
        subprocess.CompletedProcess(words, returned, stdout.getvalue(), stderr.getvalue()), status
    )


def in_process_with_imports(*words, **options):
    """Also return the top-level packages that this process has imported so far."""
    done = in_process(*words, **options)
    return done, {name.partition(".")[0] for name in sys.modules}


def _checked(done, status):
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert "The report was not written" not in done.stderr, done.stderr
    return done


def _restore_signals():
    """Undo what nohup or a background job does to these signals, which children inherit."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@contextmanager
def running(*words, **options):
    """Yield the command as it runs. At the end, kill it and its children if it has not ended."""
    with psutil.Popen(
        [BIN / "autotune", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_restore_signals,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for started in [*process.children(recursive=True), process]:
                    started.kill()


def still_running(processes, timeout_s=20):
    """Wait for the processes to end, and return the command lines of those that do not."""
    _, alive = psutil.wait_procs(processes, timeout=timeout_s)
    return [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
