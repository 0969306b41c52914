"""Sweeps of traces and slices, and their promotion to full trials."""

import csv
import json

import pytest
import yaml

from support.commands import SMALL, in_process

pytestmark = pytest.mark.usefixtures("fake_ray")

DEEP = [
    *SMALL,
    "model.layers=6",
    "recipe.precision=fp32",
    "parallelism=none",
    "memory=none",
    "search.repeats=1",
]


def sweep(*words, **options):
    done = in_process("sweep", *words, "out=mine", "--json", **options)
    return json.loads(done.stdout), done.stderr


def evidence(trial):
    return trial["trainer"], trial["time_evidence"], trial["memory_evidence"]


@pytest.mark.heavy
def test_a_job_for_64_gpus_is_ranked_and_traced_on_a_cpu(here):
    job = [
        "model=llama3-70b",
        "cluster=h100",
        "cluster.devices=64",
        "trainer=trace",
        "parallelism=none",
        "memory=none",
        "recipe.zero=3",
        "recipe.micro_batch=1",
        "recipe.recompute=none,full",
        "recipe.compile=false,true",
    ]
    result, stderr = sweep(*job, "search.min_fit_probability=0")
    trials = {
        (trial["recipe"]["recompute"], trial["recipe"]["compile"]): trial
        for trial in result["trials"]
    }

    fits, overflows, compiled = trials["full", False], trials["none", False], trials["full", True]
    assert evidence(fits) == ("trace", "predicted", "traced")
    assert fits["trace"][0]["memory_gib"]["optimizer"] == pytest.approx(
        8 * 70.55e9 / 64 / 2**30, rel=0.01
    )
    collectives = {collective["kind"] for collective in fits["trace"][0]["collectives"]}
    assert collectives >= {"all_gather", "reduce_scatter"}
    assert (overflows["status"], overflows["memory_evidence"]) == ("oom", "traced")
    assert overflows["needed_gib"] > 80
    assert (evidence(compiled), compiled["trace"]) == (("trace", "predicted", "predicted"), None)
    assert "A trace cannot follow compile=true" in compiled["message"]
    assert "note: A trace cannot follow compile=true" in stderr
    assert result["device_s"] == 0
    assert not result["best"]["tokens_per_s_per_device_repeats"]

    rows = csv.DictReader((here / "mine/runs.csv").read_text().splitlines())
    assert all(row["memory_evidence"] in ("traced", "predicted") for row in rows)
    assert yaml.safe_load((here / "mine/best.yaml").read_text())["trainer"]["kind"] == "full"
    again = in_process("sweep", "mine")
    assert "Starting the workers" not in again.stderr
    assert "predicted/traced" in again.stdout
    assert "no device-seconds" in again.stdout


@pytest.mark.heavy
def test_a_job_with_more_ranks_than_this_machine_holds_is_sliced_and_slices_are_shared(here):
    job = ["cluster.devices=4096", "job.global_batch=8192", "recipe.micro_batch=1", "recipe.pp=2"]
    result, stderr = sweep(
        *DEEP, *job, "recipe.pp_schedule=1f1b,gpipe", "search.tolerance=0", "search.concurrency=1"
    )
    assert "so trials are slices" in stderr
    assert [evidence(trial) for trial in result["trials"]] == [("slice", "projected", "traced")] * 2
    first_runs = [trial["single_runs"][0] for trial in result["trials"]]
    relative_spreads = {
        run["step_time_spread_s"] / run["step_time_s"] // 1e-9 for run in first_runs
    }
    assert len(relative_spreads) == 1
    assert result["best"]["tokens_per_s_per_device_repeats"]
    assert result["device_s"] == result["device_s_by_trainer"]["slice"] > 0


@pytest.mark.heavy
def test_with_the_whole_cluster_only_finalists_get_full_trials(here):
    words = [
        *DEEP,
        "trainer.screen=true",
        "recipe.zero=0,3",
        "search.trials=6",
        "search.tolerance=0",
    ]
    result, stderr = sweep(*words, "search.finalists=1")
    assert "the finalists get full trials" in stderr
    screened = [trial for trial in result["trials"] if trial["trainer"] == "slice"]
    full = [trial for trial in result["trials"] if trial["trainer"] == "full"]
    assert len(screened) == 6
    assert 1 <= len(full) < 6
    fastest_slice = max(screened, key=lambda trial: trial["tokens_per_s_per_device"])
    assert full[0]["recipe"] == fastest_slice["recipe"]
    for trial in (result["best"], result["baseline"]):
        assert evidence(trial) == ("full", "measured", "measured")
    for trial in full:
        [proxy] = (sliced for sliced in screened if sliced["recipe"] == trial["recipe"])
        assert proxy["peak_gib"] == pytest.approx(trial["peak_gib"], rel=0.01)
        # The trace has corrected the surrogate.
        assert trial["predicted"]["peak_gib"] == pytest.approx(proxy["peak_gib"])
    assert all(result["device_s_by_trainer"][kind] > 0 for kind in ("slice", "full"))

    again = in_process("sweep", "mine")
    assert "Starting the workers" not in again.stderr
    for phrase in ("Stopped after 6 trials", "Screened:", "Traced:", "in full trials"):
        assert phrase in again.stdout


@pytest.mark.heavy
def test_a_slice_that_is_larger_than_its_job_does_not_overrule_the_trace(here):
    words = [*DEEP, "model.layers=4", "trainer=slice", "recipe.micro_batch=4", "job.seq_len=256"]
    words += [
        "recipe.recompute=full",
        "recipe.recompute_share=0.75",
        "search.min_fit_probability=0",
    ]
    peak_gib = json.loads(in_process("explain", *words, "--json").stdout)["peak_gib"]
    result, stderr = sweep(*words, f"cluster.memory={1.1 * 1024 * peak_gib:.1f}MiB")
    assert evidence(result["best"]) == ("slice", "predicted", "traced")
    assert "did not fit, so its time is predicted" in stderr


@pytest.mark.heavy
def test_a_trace_or_a_slice_that_breaks_loses_no_recipe(here):
    words = [*DEEP, "trainer.screen=true", "recipe.micro_batch=2,4"]
    broken = "support.trainers.crashes_at_micro_batch_2"  # and for the others, it sends no reading
    result, stderr = sweep(*words, f"trainer.trace_entry={broken}", f"trainer.slice_entry={broken}")
    assert "note: The trace of mb2 fp32 failed" in stderr
    outcomes = [(trial["trainer"], trial["status"]) for trial in result["trials"]]
    assert outcomes == [("slice", "failed")] * 2 + [("full", "ok")] * 2
