"""Whole sweeps meet real faults of their ranks, their driver and their disk."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.search.study import read_study
from support.commands import GRID_SWEEP, autotune

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


def test_a_crash_costs_one_trial_and_keeps_stdout_clean(here):
    done = autotune(*GRID_SWEEP, "trainer.entry=support.trainers.crashes_at_micro_batch_2")
    result = json.loads(done.stdout)
    statuses = {trial["recipe"]["micro_batch"]: trial["status"] for trial in result["trials"]}
    assert statuses == {1: "ok", 2: "failed", 4: "ok", 8: "ok"}
    assert (result["speedup"], result["stop_reason"]) == (8, "exhausted")


def test_the_stress_script_finds_nothing_lost():
    command = [sys.executable, ROOT / "scripts/stress_resume.py", "--kills", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "All 12 trials" in done.stdout


def on_a_small_disk(folder, script):
    """Run a script with a private 16 MiB `disk`, whose sweep is copied to `after` at the end."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mounting needs a user namespace")
    program = [sys.executable, "-m", "support.on_fake_ray"]
    sweep = shlex.join([*program, *GRID_SWEEP, "trainer.entry=support.trainers.waits_while_told"])
    script = f"""
        mkdir disk && mount -t tmpfs -o size=16m none disk || exit 1
        sweep() {{ WAIT_FILE=$PWD/wait {sweep} out=disk/out "$@" >/dev/null; echo "status $?"; }}
        {script}
        cp -r disk/out after
    """
    done = subprocess.run(
        ["unshare", "-rm", "bash", "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_a_disk_that_fills_during_a_trial_is_a_clear_error_and_leaves_every_file_whole(here):
    done = on_a_small_disk(
        here,
        """
        sweep search.trials=1; cp -r disk/out before
        touch wait; sweep 2>log &
        until grep -q '^trial 1:' log || ! kill -0 $!; do sleep 0.1; done
        cat /dev/zero >disk/filler 2>/dev/null; rm wait; wait
        cp -r disk/out full; rm disk/filler; sweep
        """,
    )
    assert done.stdout.split()[1::2] == ["0", "1", "0"]
    lines = (here / "log").read_text().splitlines()
    [error] = [line for line in lines if line.startswith(("error", "Traceback"))]
    assert error.startswith("error: disk/out/")
    assert "No space left" in error or "disk is full" in error
    for name in ("result.json", "runs.csv", "best.yaml", "sweep.json", "report.html"):
        assert (here / "full" / name).read_bytes() == (here / "before" / name).read_bytes()
    assert not list((here / "full").glob("*.partial"))
    trials = read_study(here / "after/study.db")[0]
    assert sorted(trial.recipe.micro_batch for trial in trials) == [1, 2, 4, 8]


def test_a_folder_that_is_read_only_is_a_clear_error(here):
    done = on_a_small_disk(here, "sweep search.trials=1; mount -o remount,bind,ro disk; sweep")
    assert done.stdout.split()[1::2] == ["0", "2"]
    assert "out=disk/out cannot be written: Read-only file system" in done.stderr
    assert len(read_study(here / "after/study.db")[0]) == 1
