"""Every runner must pass these tests. A new one joins in by adding its settings to SETTINGS."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.run import PruningPoint
from autotune.schema.trainer import CAPABILITIES, TrainerKind
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.runners.protocol import StartupTimes, Submission
from autotune.tuning.runners.retries import Retrier
from autotune.tuning.runners.selection import RUNNERS
from support.commands import GRID_SWEEP, SMALL, in_process
from support.contract import check_contract
from support.outcomes import PREDICTION, measured
from support.problems import make_run
from support.runners import OneTrialRunner
from support.traces import TOY_GPT, TRACED, allow_traces

SCRIPT = shlex.quote(str(Path(__file__).parents[2] / "support/script.py"))
JOB = [*SMALL, "cluster.devices=1", "parallelism=none", "memory=none", "recipe.precision=fp32"]
SETTINGS = {
    "full": ["trainer.entry=support.trainers.made_up_steps"],
    "trace": [],
    "slice": [],
    "command": [f"trainer.command={{python}} {SCRIPT} {{recipe}}"],
    "attached": [],
    "attached_trace": [],
}
KINDS = [
    pytest.param(kind, marks=[pytest.mark.heavy] if kind == "attached_trace" else [])
    for kind in SETTINGS
]
LOST_RANK = Outcome(status="failed", message="Rank 1 was lost.", of_machine=True, device_s=3)
# This stands in for Megatron-LM, whose command needs no first run.
STEPS = """import time
for step in range(400):
    print(f"iteration {step}/400 | elapsed time per iteration (ms): 20")
    time.sleep(0.02)
"""
MEGATRON = [sys.executable, "-c", STEPS, "--tensor-model-parallel-size=1", "--micro-batch-size=1"]


def request_for(kind):
    words = [*JOB, "search.concurrency=1", "out=mine", *SETTINGS[kind]]
    if not CAPABILITIES[kind].edits_command:
        return load_request([*words, f"trainer={kind}"])
    if kind == "attached_trace":
        return load_sweep_request([*TRACED, "out=mine"], TOY_GPT, None, Observer(), may_run=False)
    words = [word for word in words if not word.startswith("job.global_batch")]
    return load_sweep_request(words, MEGATRON, None, Observer(), may_run=False)


def test_every_kind_of_trainer_has_capabilities_a_runner_and_a_contract_test():
    assert {*get_args(TrainerKind)} == {*CAPABILITIES} == {*RUNNERS}
    assert {RUNNERS[kind] for kind in SETTINGS} == {*RUNNERS.values()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_runner_starts_lazily_runs_repeats_prunes_and_stops(kind, here, fake_ray, monkeypatch):
    if kind == "attached_trace":
        allow_traces(monkeypatch)
    request = request_for(kind)
    check_contract(request, here, lambda: not fake_ray.actors and not list(here.iterdir()))
    assert not any(actor.is_alive() for actor in fake_ray.actors)


class ScriptedRunner(OneTrialRunner):
    """Its first runs end as `outcomes` says, and later ones are ok."""

    startup = StartupTimes(expected_s=1, expected_on_a_cpu_s=1, allowed_s=10)

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.submissions = []

    @classmethod
    def for_sweep(cls, request, candidates):
        return cls(LOST_RANK)

    def submit(self, submission):
        self.submissions.append(submission)
        super().submit(submission)

    def updates(self):
        if self.running:
            number, micro_batch = self.running.number, self.running.run.recipe.micro_batch
            self.running = None
            yield number, self.outcomes.pop(0) if self.outcomes else measured(1 / micro_batch)


def test_a_new_runner_needs_only_its_line_in_the_table(here, quick_mlflow, monkeypatch):
    monkeypatch.setitem(RUNNERS, "full", ScriptedRunner)
    done = in_process(*GRID_SWEEP, "trainer=full", "recipe.precision=fp32")
    result = json.loads(done.stdout)
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * 4
    assert result["best"]["recipe"]["micro_batch"] == 8
    assert len(result["best"]["tokens_per_s_per_device_repeats"]) == 2
    assert done.stderr.count("runs again") == 1


def retried(runner, time_left_s=50):
    retrier = Retrier(runner, lambda timeout_s: min(timeout_s, time_left_s), Observer().note)
    pruning_point = PruningPoint(3, should_stop=lambda steps: True)
    retrier.submit(
        Submission(
            number=7,
            run=make_run(),
            prediction=PREDICTION,
            timeout_s=60,
            pruning_point=pruning_point,
        )
    )
    [(_, outcome)] = retrier.updates()
    return outcome


def test_an_infrastructure_failure_gets_one_unpruned_retry_in_the_time_that_is_left():
    runner = ScriptedRunner(LOST_RANK, LOST_RANK)
    assert retried(runner) == replace(LOST_RANK, device_s=6)
    _, retry = runner.submissions
    assert (retry.number, retry.timeout_s, retry.pruning_point) == (7, 50, None)


def test_there_is_no_retry_of_a_bug_or_without_time_or_if_the_runner_has_its_own():
    bug = replace(LOST_RANK, of_machine=False)
    assert retried(ScriptedRunner(bug)) == bug
    assert retried(ScriptedRunner(LOST_RANK), time_left_s=0) == LOST_RANK
    runner = ScriptedRunner(LOST_RANK)
    runner.retries_by_itself = True
    assert retried(runner) == LOST_RANK
