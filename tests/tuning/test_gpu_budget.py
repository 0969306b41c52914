"""`search.gpu_hours` limits what a sweep spends, on made-up runs of known length."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.schema.outcome import Launched, Outcome
from autotune.tuning.runners.selection import RUNNERS
from support.commands import in_process
from support.outcomes import measured
from support.runners import OneTrialRunner

SWEEP = [
    *("sweep", "--json", "model=tiny", "cluster=h100", "cluster.devices=4", "trainer=full"),
    *("parallelism=none", "memory=none", "recipe.precision=fp32", "job.global_batch=64"),
    *("recipe.micro_batch=1,2,4,8", "search.sampler=grid", "search.repeats=0", "search.trials=4"),
    *("trainer.steps=4", "trainer.timeout_s=1800", "out=mine"),
]


class QuarterHours(OneTrialRunner):
    """Each run takes a quarter of an hour, and so one GPU-hour, unless its deadline is sooner."""

    run_s = 900

    def __init__(self):
        self.queue = []
        self.most_at_once = 0

    @property
    def has_idle_workers(self):
        return True

    def submit(self, submission):
        self.queue.append(submission)
        self.most_at_once = max(self.most_at_once, len(self.queue))

    def updates(self):
        if self.queue:
            submission = self.queue.pop(0)
            outcome = replace(measured(0.1, 0.1), launched=Launched(command="", log="log.txt"))
            if submission.timeout_s < self.run_s:
                outcome = Outcome(status="timeout")
            run_s = min(self.run_s, submission.timeout_s)
            yield submission.number, replace(outcome, device_s=4 * run_s)


@pytest.fixture
def runner(here, quick_mlflow, monkeypatch):
    made_up = QuarterHours()
    monkeypatch.setattr(QuarterHours, "for_sweep", lambda *_: made_up)
    monkeypatch.setitem(RUNNERS, "full", QuarterHours)
    return made_up


def test_the_budget_holds_for_runs_side_by_side_and_over_resumes(runner):
    done = in_process(*SWEEP, "search.gpu_hours=2.5")
    result = json.loads(done.stdout)
    assert (result["stop_reason"], result["gpu_hours"]) == ("gpu_hours", 2)
    assert runner.most_at_once == 1  # Two deadlines would be 4 GPU-hours.
    assert "at most 2.5 within search.gpu_hours=2.5" in done.stderr

    summary = in_process("sweep", "mine").stdout
    assert "2 GPU-hours of search.gpu_hours=2.5" in summary
    assert "search.gpu_hours=5" in summary

    done = in_process("sweep", "mine", "--json", "search.gpu_hours=6")
    assert "GPU-hours: 2 spent so far. Still to come: about 2 predicted" in done.stderr
    assert (json.loads(done.stdout)["gpu_hours"], runner.most_at_once) == (4, 2)


def test_a_run_that_the_budget_cuts_off_is_paid_for_and_is_no_tried_recipe(runner):
    done = in_process(*SWEEP, "search.gpu_hours=0.5", status=2)
    assert "search.gpu_hours=0.5 leaves 0 GPU-hours" in done.stderr
    result = json.loads(in_process(*SWEEP, "search.gpu_hours=10").stdout)
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * 4
    assert (result["gpu_hours"], result["gpu_hours_lost"]) == (4.5, 0.5)


def test_a_commands_first_run_is_within_the_budget_too(here):
    Path("endless.sh").write_text("sleep 600\n")
    words = ["sweep", "search.gpu_hours=0.0001", "--", "bash", "endless.sh"]
    assert "It used up search.gpu_hours=0.0001" in in_process(*words, status=1).stderr
    assert "went to first runs that failed" in in_process(*words, status=2).stderr


def test_a_dry_run_states_the_gpu_hours_that_it_expects_and_the_most(here):
    dry = json.loads(in_process(*SWEEP, "--dry-run").stdout)
    assert dry["gpu_hours"] == pytest.approx(4 * dry["minutes"] / 60)
    assert dry["most_gpu_hours"] == 4 * 4 * 1800 / 3600
