"""Sweeps of the user's own command."""

import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.commands import SMALL, in_process, running, still_running
from support.exports import TARGETS, install_targets

pytestmark = pytest.mark.usefixtures("quick_mlflow")

ROOT = Path(__file__).parents[2]
SCRIPT = (
    f"trainer.command={{python}} {shlex.quote(str(ROOT / 'tests/support/script.py'))} {{recipe}}"
)
JOB = [
    "model=gpt2",
    "cluster=h100",
    "cluster.devices=2",
    "job.global_batch=16",
    "parallelism=none",
    "memory=none",
]


def sweep_result(*words, **options):
    return json.loads(in_process("sweep", *words, "--json", **options).stdout)


def rows_in(folder):
    with (folder / "runs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.heavy
def test_switches_are_searched_resumed_stored_and_remembered(here):
    formula = "=1+1 ${x}"
    words = [
        *JOB,
        SCRIPT,
        "recipe.micro_batch=1,8",
        r"recipe.extra.mode=slow,fast,'=1+1 ${x}'",
        "model.name=@mine",
    ]
    first = sweep_result(*words, "search.trials=2", "search.repeats=0", "out=first")
    assert first["trials"][0]["recipe"]["extra"] == {"mode": "slow"}

    result = sweep_result(
        "first", "search.trials=6", "search.tolerance=0", "search.repeats=1", "search.finalists=2"
    )
    trials, best = result["trials"], result["best"]
    first_commands = [trial["command"] for trial in first["trials"]]
    assert [trial["command"] for trial in trials[:2]] == first_commands
    assert len({json.dumps(trial["recipe"]) for trial in trials}) == len(trials) == 6
    assert (best["recipe"]["micro_batch"], best["recipe"]["extra"]) == (8, {"mode": "fast"})
    assert (best["step_time_s"], best["peak_gib"], best["trainer"]) == (0.28125, 4, "command")
    assert result["changes"]["recipe.extra.mode"] == {"from": "slow", "to": "fast"}
    assert (here / f"first/trials/{best['number']:02}-2/log.txt").exists()
    assert formula in {
        json.loads(path.read_text())["extra"]["mode"] for path in here.glob("first/*/*/recipe.json")
    }
    rows = rows_in(here / "first")
    assert {row["extra.mode"] for row in rows} == {"slow", "fast", f"'{formula}"}
    assert {(row["model"], row["framework"]) for row in rows} == {("'@mine", "generic")}

    again = sweep_result(*words, "search.history=first", "--dry-run")["first"]
    [fast] = [trial for trial in again if trial["recipe"] == best["recipe"]]
    assert fast["step_time_s"] == pytest.approx(best["step_time_s"], rel=0.1)
    refused = in_process("sweep", "first", "recipe.extra.mode=other", status=2)
    assert "recipe.extra.mode" in refused.stderr


@pytest.mark.heavy
def test_an_oom_a_crash_and_a_timeout_get_their_own_statuses(here):
    words = [*JOB, f"{SCRIPT} by-micro-batch", "recipe.micro_batch=1,2,4,8", "trainer.timeout_s=4"]
    result = sweep_result(
        *words, "search.sampler=grid", "search.repeats=0", "search.concurrency=4", "out=out"
    )
    trials = {trial["recipe"]["micro_batch"]: trial for trial in result["trials"]}
    assert {size: trial["status"] for size, trial in trials.items()} == {
        1: "ok",
        2: "failed",
        4: "timeout",
        8: "oom",
    }
    assert "ValueError: no such tokenizer" in trials[2]["message"]
    assert "Tried to allocate" in (here / "out" / trials[8]["log"]).read_text()


@pytest.mark.heavy
def test_a_script_that_always_crashes_is_an_error_that_names_its_log(here):
    done = in_process("sweep", *JOB, f"{SCRIPT} crash", "search.trials=2", "out=out", status=1)
    assert "no such tokenizer" in done.stderr
    assert "out/trials/00/log.txt" in done.stderr


def test_a_dry_run_prints_commands_that_a_shell_reads_and_writes_nothing(here):
    words = [
        *JOB,
        "trainer.command=srun train.py --batch {micro_batch} --out {scratch}",
        "recipe.micro_batch=1,2,4,8",
    ]
    result = sweep_result(*words, "out=out", "--dry-run")
    printed = in_process("sweep", *words, "out=out", "--dry-run").stdout
    commands = [trial["command"] for trial in result["first"]]
    scratch = f"{here}/out/trials/00/scratch"
    assert shlex.split(commands[0]) == ["srun", "train.py", "--batch", "8", "--out", scratch]
    assert len(commands) == 3
    assert set(commands) <= set(printed.splitlines())
    assert (result["searched"], result["trials"], result["repeats"]) == (["micro_batch"], 4, 6)
    assert 10 < result["minutes"] < 11  # ten runs, which each take a minute to start
    assert "minutes" in printed
    assert not list(here.iterdir())


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_trial_does_not_outlive_the_driver(here, stop, status):
    log = here / "out/trials/00/log.txt"
    with running("sweep", *JOB, f"{SCRIPT} hang", "out=out") as driver:
        while not (log.exists() and log.read_text().endswith("\n")):
            assert driver.poll() is None, driver.stderr.read()
            time.sleep(0.05)
        tree = driver.children(recursive=True)
        assert psutil.Process(json.loads(log.read_text())["pid"]) in tree
        driver.send_signal(stop)
        assert driver.wait(60) == status
        assert not still_running(tree)


def test_a_stand_in_proposes_only_what_both_can_run(here):
    words = [*SMALL, "search.trials=500", "--dry-run"]
    own = sweep_result(*words)
    done = in_process("sweep", *words, "framework=deepspeed", "--json")
    theirs = json.loads(done.stdout)
    assert {"vpp", "sequence_parallel"} <= {*own["searched"]} - {*theirs["searched"]}
    assert "stands in for deepspeed" in done.stderr


@pytest.mark.heavy
def test_a_stand_ins_figures_are_projected(here, fake_ray):
    result = sweep_result(
        *SMALL, "framework=megatron", "search.trials=2", "search.repeats=1", "out=out"
    )
    entries = [*result["trials"], *rows_in(here / "out")]
    assert {(entry["time_evidence"], entry["memory_evidence"]) for entry in entries} == {
        ("projected", "projected")
    }
    assert {row["framework"] for row in rows_in(here / "out")} == {"megatron"}


def sweep_example(name, out, *words, **environment):
    """Run an example's sweep, check what holds for every example, and return its trials."""
    words = (
        f"examples/{name}/sweep.yaml",
        f"out={out}",
        "search.repeats=0",
        "search.prune=false",
        *words,
    )
    # The sweep runs outside the checkout, so that MLflow's store is not written there.
    (out.parent / "examples").symlink_to(ROOT / "examples")
    result = sweep_result(
        *words, cwd=out.parent, env=os.environ | environment | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert {(trial["status"], trial["time_evidence"]) for trial in result["trials"]} == {
        ("ok", "measured")
    }
    count_parameters = (
        "import runpy; "
        "print(sum(p.numel() for p in runpy.run_path('train.py')['GPT']().parameters()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", count_parameters],
        cwd=ROOT / "examples" / name,
        env=os.environ | environment | {"DS_ACCELERATOR": "cpu"},
    )
    assert int(printed.split()[-1]) == result["parameters"]
    return result["trials"]


@pytest.mark.heavy
def test_the_pytorch_example(here):
    trials = sweep_example("pytorch_loop", here, "search.trials=2")
    assert ["--fused-adamw" in trial["command"] for trial in trials] == [False, True]


@pytest.mark.heavy
def test_the_deepspeed_example(here):
    install_targets()
    trials = sweep_example(
        "deepspeed", here, "search.trials=2", "trainer.steps=4", PYTHONPATH=str(TARGETS)
    )
    assert [trial["recipe"]["zero"] == 3 for trial in trials] == [True, False]
    assert [trial["recipe"]["micro_batch"] for trial in trials] == [1, 8]
    for trial in trials:
        log = (here / trial["log"]).read_text()
        assert f"micro_step={4 * trial['accumulation_steps']}/global_step=4" in log
        assert ("ZeRO stage 3" in log) == (trial["recipe"]["zero"] == 3)


def test_a_sweep_is_reported_and_exported_without_its_text_and_with_its_switches(here):
    (here / "text.txt").write_text("some words")
    words = [
        *JOB,
        SCRIPT,
        "recipe.micro_batch=8",
        "recipe.extra.mode=slow,fast",
        "job.data=text.txt",
    ]
    sweep_result(*words, "search.repeats=0", "out=out")
    (here / "text.txt").unlink()
    in_process("report", "out")
    exported = json.loads(in_process("export", "out", "--to", "deepspeed", "--json").stdout)
    assert any("mode=fast" in warning for warning in exported["warnings"])
