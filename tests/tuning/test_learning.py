"""A sweep names the hidden cause behind its trials, and its cluster file mends later plans."""

import json
from dataclasses import replace

import pytest

from autotune.priors.predict import predict
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.run import Started, Step
from autotune.tuning.runners.selection import RUNNERS
from support.commands import in_process
from support.requests import problem_of
from support.runners import OneTrialRunner

JOB = "model=llama3-8b job.seq_len=2048 job.global_batch=64"
SWEEP = (
    f"sweep {JOB} cluster=h100 cluster.devices=32 trainer=full recipe.precision=bf16 recipe.cp=1 "
    "recipe.zero=3 recipe.recompute=none search.trials=5 search.tolerance=0 "
    "search.repeats=0 out=mine --json"
).split()


class SlowNetworkRunner(OneTrialRunner):
    """Each run goes as the prior says it would if collectives across nodes were 4x slower."""

    def updates(self):
        submission, self.running = self.running, None
        run = submission.run
        problem = problem_of(f"{JOB} cluster=h100 cluster.devices=32 cluster.nic_slowdown=4")
        truth = predict(problem, [run.recipe])[run.recipe]
        steps = [
            Step(
                number=number,
                loss=1,
                grad_norm=1,
                time_s=truth.step_time_s,
                warmup=number <= 2,
                peak_bytes=truth.peak_bytes,
            )
            for number in range(1, run.steps + 1)
        ]
        events = [Started(device_name="H100", peak_flops_per_s=1e15), *steps]
        yield submission.number, replace(Outcome.from_events(run, events), trainer=self.fidelity)


def test_a_slow_network_is_named_and_a_plan_with_the_cluster_file_has_the_measured_speeds(
    here, quick_mlflow, monkeypatch
):
    monkeypatch.setitem(RUNNERS, "full", SlowNetworkRunner)
    result = json.loads(in_process(*SWEEP).stdout)
    [lesson] = result["lessons"]
    assert lesson["sentence"].startswith("collectives across nodes are")
    assert lesson["cluster"] == {"nic_slowdown": pytest.approx(4, rel=0.15)}

    problem = problem_of(f"{JOB} cluster=mine/learned/cluster.yaml")
    for trial in result["trials"]:
        recipe = Recipe.of({key: trial["recipe"][key] for key in Recipe().values})
        planned_s = predict(problem, [recipe])[recipe].step_time_s
        assert planned_s == pytest.approx(trial["step_time_s"], rel=0.07)
    assert json.loads(in_process(*SWEEP).stdout)["lessons"] == result["lessons"]


def test_slices_teach_no_lesson(here, quick_mlflow, monkeypatch):
    monkeypatch.setitem(RUNNERS, "full", SlowNetworkRunner)
    monkeypatch.setattr(SlowNetworkRunner, "fidelity", "slice")
    assert json.loads(in_process(*SWEEP).stdout)["lessons"] == []
    assert not (here / "mine/learned").exists()
