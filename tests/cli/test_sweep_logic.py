"""What a sweep does with its trials. The driver runs in the test's process, on the fake Ray."""

import json
import os
import signal
import time

import psutil
import pytest

from support.commands import GRID_SWEEP, SMALL, in_process

pytestmark = pytest.mark.usefixtures("fake_ray")

SWEEP = ["sweep", *SMALL, "cluster.memory=5MiB", "recipe.precision=fp32", "search.prune=false"]


def test_a_real_oom_is_an_outcome_and_with_nothing_else_the_status_is_3(here):
    pinned = [
        "parallelism=none",
        "memory=none",
        "recipe.micro_batch=2,4",
        "search.min_fit_probability=0",
    ]
    done = in_process(*SWEEP, *pinned, "cluster.memory=2MiB", "--json", status=3)
    result = json.loads(done.stdout)
    assert [trial["status"] for trial in result["trials"]] == ["oom", "oom"]
    assert result["best"] is None
    assert "Every trial ran out of memory" in done.stderr


def test_the_baseline_runs_first_slow_trials_are_pruned_and_the_sweep_becomes_history(here):
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.made_up_steps", "trainer.steps=6"]
    (here / "mine.yaml").write_text("micro_batch: 8")
    result = json.loads(
        in_process(*words, "baseline=mine.yaml", "search.prune=true", "out=first").stdout
    )
    assert [(trial["recipe"]["micro_batch"], trial["status"]) for trial in result["trials"]] == [
        (8, "ok"),
        (1, "pruned"),
        (2, "pruned"),
        (4, "pruned"),
    ]
    assert (result["verdict"], result["changes"]) == ("keep_yours", {})

    later = json.loads(in_process(*words, "search.history=first", "search.trials=1").stdout)
    [trial] = later["trials"]
    assert trial["predicted"]["step_time_s"] == pytest.approx(trial["step_time_s"], rel=0.1)


def test_a_model_field_is_an_axis_and_the_winner_keeps_its_shape(here):
    words = [
        *GRID_SWEEP,
        "trainer.entry=support.trainers.made_up_steps",
        "recipe.micro_batch=1",
        "out=mine",
    ]
    done = in_process(*words, "model.heads=2,3,4", "model.kv_heads=2")
    result = json.loads(done.stdout)
    assert "Left out: heads=3" in done.stderr
    assert [trial["model"] for trial in result["trials"]] == [{"heads": 2}, {"heads": 4}]
    assert result["changes"] == {"model.heads": {"from": 2, "to": 4}}
    assert json.loads((here / "mine/best.json").read_text())["model"]["heads"] == 4


def test_a_spent_time_budget_still_gives_an_answer(here):
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.made_up_steps"]
    result = json.loads(in_process(*words, "search.time_s=0.001").stdout)
    assert result["stop_reason"] == "time"
    assert (len(result["trials"]), result["best"]["number"]) == (1, 0)


@pytest.mark.heavy
def test_a_rank_that_is_killed_stopped_or_cut_off_costs_a_second_run_and_no_trial(here):
    runs = here / "runs"
    runs.mkdir()
    words = [
        "trainer.entry=support.trainers.troubled_once",
        "trainer.timeout_s=10",
        "search.repeats=0",
    ]
    done = in_process(*GRID_SWEEP, *words, env=os.environ | {"TROUBLE": str(runs)})
    trials = {trial["recipe"]["micro_batch"]: trial for trial in json.loads(done.stdout)["trials"]}
    statuses = {size: trial["status"] for size, trial in trials.items()}
    assert statuses == {1: "ok", 2: "ok", 4: "ok", 8: "ok"}
    attempts = sorted(file.name for file in runs.iterdir())
    assert attempts == ["1-0", "2-0", "2-1", "4-0", "4-1", "8-0", "8-1"]
    assert done.stderr.count("runs again") == 3
    assert trials[4]["device_s"] > 10  # the time of the hang counts
    assert not psutil.pid_exists(int((runs / "4-0").read_text()))


def test_trials_that_fail_alike_stop_the_sweep_with_their_error_and_a_resume_goes_on(here):
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.has_a_bug", "job.global_batch=16"]
    done = in_process(*words, status=1)
    result = json.loads(done.stdout)
    assert (result["stop_reason"], len(result["trials"])) == ("failing", 3)
    assert "ValueError: no tokenizer" in done.stderr.partition("error: ")[2]
    assert "support/trainers.py:" in done.stderr
    assert "runs again" not in done.stderr
    assert len(json.loads(in_process(*words, status=1).stdout)["trials"]) == 5


def test_a_stop_that_comes_as_the_result_is_mirrored_still_gives_the_result(here, monkeypatch):
    def stopped(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    monkeypatch.setattr("autotune.storage.mlflow.mirror.Mirror.log_result", stopped)
    done = in_process(
        *GRID_SWEEP,
        "trainer.entry=support.trainers.made_up_steps",
        "search.trials=1",
        status=130,
    )
    result = json.loads(done.stdout)
    assert (result["stop_reason"], result["best"]["number"]) == ("interrupted", 0)
