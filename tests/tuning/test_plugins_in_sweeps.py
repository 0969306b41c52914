"""A sweep gates a lossy plug-in, and lets none win whose speed does not compare."""

import json
import re
from pathlib import Path

import pytest

import autotune
from autotune.display.report.sweep import sweep_page
from autotune.display.text.effects import effects
from autotune.search.study import Study
from support.browser import Dom
from support.commands import SMALL, in_process
from support.commands import autotune as installed
from support.toy_techniques import write_toys

EXAMPLES = Path(__file__).parents[2] / "examples" / "techniques"
WORDS = [
    *SMALL,
    *("cluster.devices=1", "parallelism=none", "memory=none", "recipe.precision=fp32"),
    "trainer.entry=support.toy_techniques.faster_by_technique",
    "gate.entry=support.toy_techniques.gate_of_toys",
    "gate.steps=4",
    "search.concurrency=1",
    "out=toys",
]


def sweep(here, *words):
    write_toys(here)
    return autotune.sweep(*WORDS, *words, config_dir=here)


def techniques(trials):
    return [trial.recipe.technique for trial in trials]


@pytest.mark.heavy
def test_only_what_compares_and_passes_the_gate_can_win(here, fake_ray, monkeypatch):
    states = []
    real_state = Study.search_state
    monkeypatch.setattr(
        Study, "search_state", lambda study: states.append(real_state(study)) or states[-1]
    )
    axes = "recipe.technique=null,exact,rough,crude,pretend,dawdle", "recipe.micro_batch=4,8"
    limits = "search.trials=20", "search.tolerance=0", "trainer.steps=6", "search.repeats=1"
    result = sweep(here, *axes, *limits, "gate.train_rejected=true")

    assert (result.best.recipe.technique, result.best.recipe.micro_batch) == ("rough", 8)
    assert result.baseline.recipe.technique is None
    assert result.best.outcome.status == "ok"  # the far faster ones did not have it pruned
    assert sorted(techniques(result.set_apart)) == ["crude", "dawdle", "pretend"]
    assert result.ranked[-3:] == result.set_apart
    assert {repeat.number for repeat in result.repeats}.isdisjoint(
        trial.number for trial in result.set_apart
    )
    assert sum(seen.untimed for seen in states[-1].observations) == 3
    changed_to = {effect.other for effect in effects(result) if effect.setting == "technique"}
    assert changed_to == {"null", "exact"}

    verdicts = {
        trial.recipe.technique: trial.gate and trial.gate.verdict for trial in result.trials
    }
    assert verdicts == {
        **dict.fromkeys([None, "exact", "dawdle"]),
        "rough": "passed",
        "pretend": "passed",
        "crude": "rejected",
    }
    entries = {entry["recipe"]["technique"]: entry for entry in result.to_json()["trials"]}
    assert [name for name, entry in entries.items() if entry["emulated"]] == ["pretend"]
    assert entries["pretend"]["gate"]["by_loss_alone"]
    assert entries["pretend"]["gate"]["angle_degrees"] is None
    assert entries["rough"]["lossy_choices"] == ["technique=rough"]
    assert entries["exact"]["lossy_choices"] == []

    page = Dom(sweep_page(result).html()).text
    assert "technique=rough changes what is learned" in page
    assert "dawdle needs far more steps" in page
    assert "Not ranked, and so not drawn: 3 trials" in page
    assert re.search("pretend.* by the loss alone", page)

    assert entries["rough"]["gate"]["caveat"].startswith("A short run asks whether a technique")
    cell = Dom(result._repr_html_()).text
    assert re.search(r"fp32 crude\s*1\.7917\s*\+0\.5000", cell)
    assert "for loss: fp32 crude" in cell
    assert "for loss: fp32 crude" in page
    assert "reject a format" not in page + cell
    frame = result.to_dataframe()
    assert list(frame["recipe.technique"][frame["gate"] == "rejected"]) == ["crude"]
    assert list(frame["recipe.technique"][frame["emulated"]]) == ["pretend"]

    words = [word for word in WORDS if not word.startswith(("trainer.", "gate.", "out="))]
    plan = autotune.plan(*words, *axes, "search.history=toys", config_dir=here)
    assert any("1 of an emulated technique" in note for note in plan.notes)


def test_by_default_a_rejected_technique_gets_no_trial(here, fake_ray):
    result = sweep(here, "recipe.technique=null,crude", "recipe.micro_batch=8", "search.repeats=0")
    statuses = {trial.recipe.technique: trial.outcome.status for trial in result.trials}
    assert statuses == {None: "ok", "crude": "rejected"}


@pytest.mark.heavy
def test_alone_a_technique_that_needs_more_steps_has_its_own_winner(here, fake_ray):
    words = "recipe.technique=dawdle", "recipe.micro_batch=4,8", "search.repeats=0"
    summary = in_process("sweep", *WORDS, *words, *write_toys(here)).stdout
    assert re.search(r"Winner: +mb8 .*dawdle", summary)
    assert re.search(r"Speed-up: 2\.00x .*over mb4 .*dawdle", summary)
    assert "Caution:  dawdle needs far more steps" in summary
    assert summary.endswith("train toys trainer.steps=100 --config-dir .\n")


@pytest.mark.heavy
def test_a_baseline_whose_speed_does_not_compare_is_marked_as_it_runs(here, fake_ray):
    words = "baseline.technique=dawdle", "recipe.technique=null", "recipe.micro_batch=8"
    printed = in_process("sweep", *WORDS, *words, "search.repeats=0", *write_toys(here))
    assert "trial 0: ok (needs far more steps), measured" in printed.stderr
    assert "trial 1: ok, measured" in printed.stderr
    assert "yours, needs more steps" in printed.stdout
    assert "Speed-up: unknown: yours is not ranked with the winner" in printed.stdout


@pytest.mark.heavy
def test_a_sweep_of_a_rejected_technique_alone_says_why_nothing_wins(here, fake_ray):
    words = "recipe.technique=crude", "recipe.micro_batch=8", "gate.train_rejected=true"
    summary = in_process("sweep", *WORDS, *words, *write_toys(here)).stdout
    assert "Rejected: for loss: fp32 crude" in summary
    assert "Winner:   none, since the quality gate rejected each trial" in summary


@pytest.mark.heavy
def test_a_stored_sweep_keeps_a_verdict_that_rests_on_the_loss_alone(here, fake_ray):
    words = "recipe.technique=pretend", "recipe.micro_batch=8", "search.repeats=0", "--json"
    for _ in range(2):
        [trial] = json.loads(in_process("sweep", *WORDS, *words, *write_toys(here)).stdout)[
            "trials"
        ]
        assert (trial["gate"]["verdict"], trial["gate"]["by_loss_alone"]) == ("passed", True)


@pytest.mark.heavy
def test_the_experiment_trains_each_example_on_ray_whatever_the_gate_says(here):
    words = "--config-dir", EXAMPLES, "experiment=techniques", "gate.steps=4", "gate.tokens=128"
    summary = installed("sweep", *words, "gate.seeds=2", "trainer.steps=3", "out=five").stdout
    result = json.loads((here / "five" / "result.json").read_text())
    trials = {trial["recipe"]["technique"]: trial for trial in result["trials"]}
    assert set(trials) == {None, *(path.stem for path in EXAMPLES.glob("*.py"))}
    assert [trial["status"] for trial in trials.values()] == ["ok"] * 6
    assert trials.pop(None)["gate"] is None
    assert {name for name in trials if trials[name]["emulated"]} == {
        *("sparse24", "hadamard", "ternary")
    }
    assert trials["zeroth_order"]["gate"]["by_loss_alone"]
    assert trials["ternary"]["gate"]["verdict"] == "rejected"
    for name, trial in trials.items():
        gate = trial["gate"]
        assert re.search(rf"^fp32 {name} +{gate['loss']:.4f} .* {gate['verdict']}$", summary, re.M)
    assert "Trained:  6 of 6 trials" in summary
