"""Formats and the quality gate in a sweep, and in MLflow."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from support.commands import SMALL, in_process

pytestmark = pytest.mark.usefixtures("fake_ray")

EMULATING = ["sweep", *SMALL, "trainer.emulate=true", "memory=none", "search.repeats=0"]
MADE_UP = [
    *EMULATING,
    "parallelism=none",
    "search.sampler=grid",
    "search.trials=50",
    "trainer.entry=support.trainers.fewer_bits_are_faster",
    "gate.entry=support.trainers.made_up_gate",
]


@pytest.fixture
def gate_runs(here, monkeypatch):
    """Return a function that counts how often the made-up gate has made each of its runs."""
    monkeypatch.setenv("GATE_LOG", str(here / "gate.log"))
    (here / "gate.log").touch()
    return lambda: Counter((here / "gate.log").read_text().splitlines())


def test_the_fastest_format_cannot_win_if_it_is_rejected_and_each_is_judged_once(gate_runs):
    words = [*MADE_UP, "recipe.precision=fp32,mxfp8,mxfp4,nvfp4"]
    first = json.loads(in_process(*words, "search.trials=5", "--json").stdout)
    assert "mxfp4" in [trial["recipe"]["precision"] for trial in first["trials"]]
    result = json.loads(in_process(*words, "--json").stdout)

    statuses = Counter(
        (trial["recipe"]["precision"], trial["status"]) for trial in result["trials"]
    )
    assert statuses == {
        ("fp32", "ok"): 3,
        ("mxfp8", "ok"): 3,
        ("mxfp4", "rejected"): 1,
        ("nvfp4", "rejected"): 1,
    }
    assert gate_runs() == {
        f"{run} 1": 1 for run in ("fp32 0", "fp32 1", "fp32 2", "mxfp8 0", "mxfp4 0", "nvfp4 0")
    }
    best = result["best"]
    by_format = {trial["recipe"]["precision"]: trial for trial in result["trials"]}
    assert (best["recipe"]["precision"], best["emulated"]) == ("mxfp8", True)
    assert best["gate"]["verdict"] == "passed"
    assert best["kept_in_bf16"] == {"most sensitive to error": ["head"]}
    assert (by_format["fp32"]["gate"], by_format["fp32"]["emulated"]) == (None, False)
    assert by_format["mxfp4"]["gate"]["loss_gap"] == pytest.approx(0.5)
    assert "0.5000 above fp32's" in by_format["mxfp4"]["message"]
    assert "nan" in by_format["nvfp4"]["message"]
    with Path(result["out"], "runs.csv").open() as table:
        emulation = {(row["precision"] == "fp32", row["emulated"]) for row in csv.DictReader(table)}
    assert emulation == {(True, "false"), (False, "true")}

    summary = in_process(*words).stdout
    for phrase in (
        "cannot certify a long training",
        "the model itself",
        "Emulated: mxfp8",
        "In BF16:  under mxfp8: head",
    ):
        assert phrase in summary


def test_a_gate_that_crashes_costs_one_trial_and_one_that_is_off_is_named(gate_runs):
    words = [*MADE_UP, "recipe.precision=fp16,mxfp4", "recipe.optimizer=adamw8bit"]
    done = in_process(*words, "--json", status=1)
    crashed, rejected = json.loads(done.stdout)["trials"]
    assert (crashed["status"], crashed["gate"], rejected["status"]) == ("failed", None, "rejected")
    assert "could not judge adamw8bit fp16" in crashed["message"]
    assert "No trial finished" in done.stderr

    before = gate_runs()
    assert "the quality gate did not check it" in in_process(*words, "gate.steps=0").stdout
    assert gate_runs() == before


@pytest.mark.heavy
def test_each_emulated_format_gets_a_real_gate_and_trial_and_mlflow_has_the_curves(
    here, monkeypatch
):
    from mlflow import MlflowClient

    # MLflow keeps a store by its URI, so a relative one would open that of an earlier test.
    uri = f"sqlite:///{here.parent}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    words = [
        *EMULATING,
        "precision=mx",
        "gate.steps=20",
        "gate.tokens=128",
        "gate.min_snr_db=15",
        "search.trials=4",
    ]
    result = json.loads(in_process(*words, "--json").stdout)
    gated = {trial["recipe"]["precision"]: trial for trial in result["trials"] if trial["gate"]}
    assert {name: trial["status"] for name, trial in gated.items()} == {
        "mxfp8": "ok",
        "mxfp4": "rejected",
    }

    client = MlflowClient(uri)
    [run] = client.search_runs(
        [client.get_experiment_by_name("autotune").experiment_id], "tags.gate = 'rejected'"
    )
    assert run.data.metrics["gate_snr_db"] == pytest.approx(gated["mxfp4"]["gate"]["snr_db"])
    assert len(client.get_metric_history(run.info.run_id, "gate_curve")) == 20


def test_a_choice_whose_gate_would_outlast_the_time_is_left_out_and_the_search_goes_on(gate_runs):
    words = [
        "recipe.precision=fp32,mxfp8",
        "gate.steps=1000000",
        "search.time_s=300",
        "search.sampler=random",
    ]
    done = in_process(*MADE_UP, *words, "--json")
    trials = json.loads(done.stdout)["trials"]
    assert [trial["recipe"]["precision"] for trial in trials] == ["fp32"] * 3
    assert "Left out: mxfp8, since search.time_s" in done.stderr
    assert not gate_runs()
