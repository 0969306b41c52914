"""A borderline recipe's memory is settled by a probe, but only where that saves device time."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from autotune.schema.observer import Observer
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.run import Started, Step
from autotune.search.sampler import BeliefSampler
from autotune.search.study import read_probes
from autotune.tuning.preflight import find_candidates
from autotune.tuning.probing import worthwhile_probe
from autotune.tuning.runners.protocol import RunnerContext, Submission
from autotune.tuning.runners.ray.runner import FullRunner
from autotune.tuning.runners.selection import RUNNERS
from autotune.tuning.trial_cost import trial_cost
from support.commands import SMALL, in_process
from support.outcomes import make_trial, measured
from support.requests import request_of
from support.runners import OneTrialRunner

ON_A_NODE = "model=llama3-8b cluster=h100 cluster.devices=8 trainer=full recipe.precision=bf16"
LONG_STEPS = f"{ON_A_NODE} job.global_batch=2048"
TRACE_FAILED = make_trial(0, Outcome(status="failed", trainer="trace"), micro_batch=64)


def probe_of(words, chance=0.5, fidelities=("trace", "full"), earlier=(), startup_s=None, **recipe):
    request = request_of(words)
    candidates = find_candidates(request, Observer())
    [row] = candidates.rows_with(request.problem.model, Recipe(**recipe).values)
    candidate = candidates.at(int(row), candidates.surrogate.forecast())
    cost = trial_cost(request)
    probe = worthwhile_probe(
        request,
        candidate,
        chance_of_headroom=chance,
        cost=cost if startup_s is None else replace(cost, startup_s=startup_s),
        fidelities=fidelities,
        earlier=earlier,
    )
    return request, candidate, probe


@pytest.mark.parametrize(
    ("words", "options", "fidelity"),
    [
        (ON_A_NODE, {}, "trace"),
        (ON_A_NODE, {"startup_s": 2}, None),  # An OOM would be over before the trace.
        (ON_A_NODE, {"fidelities": ["full"]}, None),  # It would not repay its second start-up.
        (LONG_STEPS, {"fidelities": ["full"]}, "full"),
        (LONG_STEPS, {"fidelities": ["full"], "pp": 2}, None),
        (LONG_STEPS, {"earlier": [TRACE_FAILED]}, "full"),
        (LONG_STEPS, {"chance": 0.95}, None),
        (LONG_STEPS, {"fidelities": []}, None),
        (f"{LONG_STEPS} search.sampler=grid", {}, None),
    ],
)
def test_the_cheapest_probe_runs_if_it_costs_less_than_it_saves(words, options, fidelity):
    pinned = "recipe.zero=1 recipe.tp=2 recipe.micro_batch=1"
    *_, probe = probe_of(f"{words} {pinned}", zero=1, tp=2, precision="bf16", **options)
    assert (probe and probe.fidelity) == fidelity


def lasting(wall_s, outcome):
    trial = make_trial(0, outcome)
    return replace(trial, finished_at_s=trial.started_at_s + wall_s)


def test_the_cost_is_assumed_until_trials_have_measured_it():
    request = request_of(f"{ON_A_NODE} job.global_batch=64 job.seq_len=4096 job.tokens={2**30}")
    assumed = trial_cost(request)
    assert (assumed.startup_s, assumed.steps, assumed.job_steps) == (20, 8, 4096)
    assert assumed.step_s(speed=4096) == 8

    four_steps = measured(2.0, 2.0)
    assert trial_cost(request, [lasting(50, Outcome(status="oom"))]) == assumed
    assert trial_cost(request, [lasting(50, four_steps)]).startup_s == 42
    # A command's first run is over before its trial begins.
    first_run = replace(four_steps, launched=Launched(command="", log=""), device_s=8 * 100)
    assert trial_cost(request, [lasting(0, first_run)]).startup_s == 92

    slices = trial_cost(request, [lasting(16, replace(four_steps, trainer="slice"))])
    assert slices.finished_s(speed=1) == slices.oom_s(speed=1) == 2


class TightRunner(OneTrialRunner):
    """A recipe's micro-batch alone decides its speed and its peak."""

    probe_fidelities = ("full",)
    can_prune = True
    gib_by_micro_batch = None
    submissions = None

    def submit(self, submission):
        self.submissions.append(submission)
        super().submit(submission)

    def updates(self):
        submission, self.running = self.running, None
        run, pruning_point = submission.run, submission.pruning_point
        peak_bytes = round(self.gib_by_micro_batch[run.recipe.micro_batch] * 2**30)
        if peak_bytes > run.problem.cluster.memory_bytes:
            yield submission.number, Outcome(status="oom", message="Out of memory.", device_s=7)
            return
        time_s = 48 + 37 / run.recipe.micro_batch
        steps = [
            Step(number=n, loss=1, grad_norm=1, time_s=time_s, warmup=n <= 2, peak_bytes=peak_bytes)
            for n in range(1, run.steps + 1)
        ]
        pruned = bool(pruning_point and pruning_point.should_stop(steps[: pruning_point.step]))
        steps = steps[: pruning_point.step] if pruned else steps
        yield from ((submission.number, step) for step in steps)
        events = [Started(device_name="H100", peak_flops_per_s=1e15), *steps]
        outcome = Outcome.from_events(run, events, pruned=pruned)
        yield submission.number, replace(outcome, device_s=7)


# A micro-batch of 4 is the fastest, and borderline. The baseline has 1.
BORDERLINE = (
    f"sweep {LONG_STEPS} job.seq_len=2048 parallelism=none memory=none recipe.zero=3 "
    "recipe.micro_batch=1,2,4 baseline=micro_batch=1,zero=3,precision=bf16 "
    "search.trials=2 search.repeats=0 search.tolerance=0 out=mine --json"
).split()


def fastest_that_may_win(sampler, state, rows):
    may_win = state.forecast.chance_of_headroom(sampler.aim.headroom) > 0.2
    return int(max(rows, key=lambda row: (may_win[row], state.forecast.speed[row])))


@pytest.fixture
def submissions(here, quick_mlflow, monkeypatch):
    monkeypatch.setattr(BeliefSampler, "choose", fastest_that_may_win)
    monkeypatch.setitem(RUNNERS, "full", TightRunner)
    monkeypatch.setattr(TightRunner, "submissions", [])
    # The baseline's peak is as predicted, so it leaves the larger micro-batch in doubt.
    monkeypatch.setattr(TightRunner, "gib_by_micro_batch", {1: 32.6, 2: 46})
    return TightRunner.submissions


def statuses_of(runs):
    return [(run["recipe"]["micro_batch"], run["status"]) for run in runs]


@pytest.mark.parametrize(
    ("gib", "finding", "status", "second_trial"),
    [
        (70, "fits, with a measured peak of 70.00 GiB", "ok", 4),
        (79, "fits, but a measured peak of 79.00 GiB leaves less than search.headroom", "ok", 2),
        (90, "does not fit. Out of memory.", "oom", 2),
    ],
)
def test_a_probe_takes_no_trial_and_is_stored(
    here, submissions, gib, finding, status, second_trial
):
    TightRunner.gib_by_micro_batch[4] = gib
    done = in_process(*BORDERLINE)
    result = json.loads(done.stdout)
    assert f"probe 1: {finding}" in " ".join(done.stderr.split())
    assert statuses_of(result["trials"]) == [(1, "ok"), (second_trial, "ok")]
    assert statuses_of(result["probes"]) == [(4, status)]
    assert result["device_s"] == 3 * 7
    assert [run.run.problem.job.global_batch for run in submissions] == [2048, 3 * 4 * 8, 2048]

    [probe] = read_probes(here / "mine/study.db")
    assert not probe.outcome.steps
    assert status == "oom" or probe.outcome.figures.time_evidence == "predicted"
    assert json.loads(in_process(*BORDERLINE).stdout) == result
    assert len(submissions) == 3


def test_a_sweep_that_is_stopped_after_a_probe_does_not_repeat_it(submissions, monkeypatch):
    TightRunner.gib_by_micro_batch[4] = 70
    submit = TightRunner.submit

    def stop_at_the_third(runner, submission):
        if len(submissions) == 2:
            raise KeyboardInterrupt
        submit(runner, submission)

    with monkeypatch.context() as patch:
        patch.setattr(TightRunner, "submit", stop_at_the_third)
        in_process(*BORDERLINE, status=130)
    result = json.loads(in_process(*BORDERLINE).stdout)
    assert [submission.probe for submission in submissions] == [None, "full", None]
    assert result["best"]["recipe"]["micro_batch"] == 4


def test_without_a_probe_a_trial_that_lacks_the_headroom_is_cut_short(submissions, monkeypatch):
    monkeypatch.setattr(TightRunner, "probe_fidelities", ())
    TightRunner.gib_by_micro_batch[4] = 79
    done = in_process(*BORDERLINE)
    assert statuses_of(json.loads(done.stdout)["trials"]) == [(1, "ok"), (4, "pruned")]
    assert "search.headroom free, so cut short after 4 of 8" in done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("framework", ["native", "transformers"])
def test_both_probes_find_the_peak_of_real_ranks(here, fake_ray, framework):
    words = f"{' '.join(SMALL)} job.global_batch=24 trainer=full framework={framework}"
    words += " parallelism=none memory=none recipe.zero=3 recipe.micro_batch=2"
    words += " recipe.precision=fp32 search.concurrency=1"
    request = request_of(words)
    candidates = find_candidates(request, Observer())
    candidate = candidates.at(0, candidates.surrogate.forecast())
    runner = FullRunner.for_sweep(request, candidates)

    def peak_of(run, probe=None):
        prediction = candidate.prediction
        runner.submit(
            Submission(number=0, run=run, prediction=prediction, timeout_s=300, probe=probe)
        )
        *_, (_, outcome) = runner.updates()
        assert outcome.settles_memory and outcome.device_s > 0, outcome.message
        return outcome.figures.peak_bytes

    with ExitStack() as exit_stack:
        context = RunnerContext(
            folder=here,
            observer=Observer(),
            exit_stack=exit_stack,
            max_concurrency=1,
            earlier_outcomes=[],
            limit_timeout=float,
        )
        runner.start(context)
        peaks_bytes = []
        for fidelity in runner.probe_fidelities:
            probe = worthwhile_probe(
                request,
                candidate,
                chance_of_headroom=0.5,
                cost=replace(trial_cost(request), oom_steps=10**6),
                fidelities=[fidelity],
                earlier=[],
            )
            peaks_bytes.append(peak_of(probe.run, probe.fidelity))
        in_full = peak_of(request.run(candidate.recipe))
    assert peaks_bytes == pytest.approx([in_full, in_full], rel=0.01)
