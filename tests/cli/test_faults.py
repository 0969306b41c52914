"""Real faults in whole sweeps: of ranks, of the driver and of the disk."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from autotune.search.study import read_study
from support.commands import BIN, STAND_IN_SWEEP, autotune, running, still_running

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


def test_a_rank_that_is_killed_stopped_or_cut_off_costs_a_second_run_and_no_trial(here):
    (runs := here / "runs").mkdir()
    words = ["trainer.entry=support.trainers.troubled_once", "trainer.timeout_s=10", "search.repeats=0"]
    done = autotune(*STAND_IN_SWEEP, *words, env=os.environ | {"TROUBLE": str(runs)})
    trials = {trial["recipe"]["micro_batch"]: trial for trial in json.loads(done.stdout)["trials"]}
    assert {size: trial["status"] for size, trial in trials.items()} == dict.fromkeys([1, 2, 4, 8], "ok")
    assert sorted(file.name for file in runs.iterdir()) == ["1-0", "2-0", "2-1", "4-0", "4-1", "8-0", "8-1"]
    assert done.stderr.count("runs again") == 3
    assert trials[4]["device_s"] > 10  # the hang is paid for
    assert not psutil.pid_exists(int((runs / "4-0").read_text()))


def test_trials_that_fail_alike_stop_the_sweep_with_their_error_and_a_resume_goes_on(here):
    words = [*STAND_IN_SWEEP, "trainer.entry=support.trainers.has_a_bug", "job.global_batch=16"]
    done = autotune(*words, status=1)
    result = json.loads(done.stdout)
    assert (result["stop_reason"], len(result["trials"])) == ("failing", 3)
    assert "ValueError: no tokenizer" in done.stderr.partition("error: ")[2]
    assert "support/trainers.py:" in done.stderr
    assert "runs again" not in done.stderr
    assert len(json.loads(autotune(*words, status=1).stdout)["trials"]) == 5


def test_a_killed_driver_leaves_no_process_and_no_folder_not_even_of_a_stopped_rank(here):
    (here / "wait").touch()
    words = [*STAND_IN_SWEEP, "trainer.entry=support.trainers.waits_while_told"]
    with running(*words, env=os.environ | {"WAIT_FILE": str(here / "wait")}) as sweep:
        assert any(line.startswith("trial 1:") for line in sweep.stderr)
        started = sweep.children(recursive=True)
        [rank] = [process for process in started if "RankActor" in process.name()]
        folder = Path(rank.environ()["AUTOTUNE_RAY_FOLDER"])
        assert folder.is_dir()
        rank.send_signal(signal.SIGSTOP)
        sweep.kill()
        assert still_running(started) == []
    assert not folder.exists()


def test_the_stress_script_finds_nothing_lost():
    command = [sys.executable, ROOT / "scripts/stress_resume.py", "--kills", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "All 12 trials" in done.stdout


def on_a_small_disk(folder, script):
    """`disk` is a file system of 16 MiB that only the script sees. It is copied to `after` at the end."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mounting needs a user namespace")
    sweep = shlex.join([str(BIN / "autotune"), *STAND_IN_SWEEP, "trainer.entry=support.trainers.waits_while_told"])
    script = f"""
        mkdir disk && mount -t tmpfs -o size=16m none disk || exit 1
        sweep() {{ WAIT_FILE=$PWD/wait {sweep} out=disk/out "$@" >/dev/null; echo "status $?"; }}
        {script}
        cp -r disk/out after
    """
    done = subprocess.run(["unshare", "-rm", "bash", "-c", script], cwd=folder, capture_output=True, text=True)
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
    [error] = [line for line in (here / "log").read_text().splitlines() if line.startswith(("error", "Traceback"))]
    assert error.startswith("error: disk/out/") and ("No space left" in error or "disk is full" in error)
    for name in ("result.json", "runs.csv", "best.yaml", "sweep.json", "report.html"):
        assert (here / "full" / name).read_bytes() == (here / "before" / name).read_bytes()
    assert not list((here / "full").glob("*.partial"))
    assert sorted(trial.recipe.micro_batch for trial in read_study(here / "after/study.db")[0]) == [1, 2, 4, 8]


def test_a_folder_that_is_read_only_is_a_clear_error(here):
    done = on_a_small_disk(here, "sweep search.trials=1; mount -o remount,bind,ro disk; sweep")
    assert done.stdout.split()[1::2] == ["0", "2"]
    assert "out=disk/out cannot be written: Read-only file system" in done.stderr
    assert len(read_study(here / "after/study.db")[0]) == 1
