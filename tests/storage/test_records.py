"""stored/records.json pins the stored format. Add new keys there, but never change one."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError

from autotune.schema.gate import GateResult, GateSettings
from autotune.schema.model import Model
from autotune.schema.outcome import Figures, Launched, Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.readings import Collective, StageTrace, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.result import Repeat
from autotune.schema.run import Probe, Step
from autotune.schema.trial import Trial
from autotune.storage.records.convert import dump_repeat, dump_trial, load_repeat, load_trial

STORED = json.loads((Path(__file__).parent.parent / "stored" / "records.json").read_text())
SETTINGS_SECTIONS = ("model", "recipe", "settings", "stand_in")

# No real trial has all of this. Each field has a value of its own, so that a mix-up shows.
MODEL = Model(layers=2, hidden=64, heads=8, kv_heads=4, head_dim=16, ffn_hidden=128, vocab=512)
PROBE = Probe(step=3, angle_degrees=4.5, noise_to_signal=0.01, clipped_share=0.002)
FIGURES = Figures(
    step_time_s=0.5,
    step_time_spread_s=0.03,
    tokens_per_s_per_device=1024.0,
    mfu=0.4,
    peak_bytes=7000,
    time_evidence="projected",
    memory_evidence="traced",
    host_bytes=600,
    disk_bytes=80,
)
STEP = Step(
    number=1,
    loss=6.25,
    grad_norm=1.5,
    time_s=0.75,
    warmup=True,
    peak_bytes=5000,
    host_bytes=300,
    disk_bytes=40,
)
GATHER = Collective(purpose="dp", kind="all_gather", size_bytes=256, ranks=8, stride=2, calls=1.5)
OUTCOME = Outcome(
    status="pruned",
    figures=FIGURES,
    steps=(STEP,),
    device_name="H100",
    message="Clearly slow.",
    traceback="Its frames.",
    probes=(replace(PROBE, step=9),),
    of_machine=True,
    trainer="slice",
    trace=Trace(stages=(StageTrace(stage=1, memory_bytes={"weights": 90}, collectives=(GATHER,)),)),
    needed_bytes=9000,
    needed_evidence="predicted",
    device_s=12.5,
    launched=Launched(command="python train.py", log="trials/7/log.txt", null_figures=("loss",)),
    rank_logs="trials/7",
)
GATE = GateResult(
    settings=GateSettings(steps=4, seeds=2),
    stand_in=replace(MODEL, layers=1),
    tokens_per_step=2048,
    losses=(6.0, 5.5),
    reference_losses=((6.1, 5.4), (6.2, 5.3)),
    probes=(PROBE,),
    divergence="The loss was NaN.",
)
TRIAL = Trial(
    number=7,
    model=MODEL,
    recipe=Recipe(tp=2, precision="fp8", scaling="rowwise", extra=(("liger", True),)),
    prediction=Prediction(
        step_time_s=0.25, tokens_per_s_per_device=2000.0, peak_bytes=6500, fit_probability=0.9
    ),
    outcome=OUTCOME,
    started_at_s=1.7e9,
    finished_at_s=1.8e9,
    gate=GATE,
    timeout_s=60.0,
)
REPEAT = Repeat(number=7, finalists=(2, 7), outcome=Outcome(status="oom", of_host=True))


def without_later_settings(written, stored):
    """A model, a recipe and the gate's settings may gain keys. Nothing else may, unseen."""
    if not isinstance(written, dict):
        return written
    kept = {}
    for key, value in written.items():
        if key in SETTINGS_SECTIONS:
            kept[key] = {name: value[name] for name in stored[key]}
        else:
            kept[key] = without_later_settings(value, stored[key])
    return kept


def test_a_trial_and_a_repeat_are_written_as_they_always_were():
    written = {"trial": dump_trial(TRIAL), "repeat": dump_repeat(REPEAT)}
    assert json.dumps(without_later_settings(written, STORED)) == json.dumps(STORED)


def test_they_are_read_back_whole():
    assert load_trial(STORED["trial"]) == load_trial(dump_trial(TRIAL)) == TRIAL
    assert load_repeat(STORED["repeat"]) == load_repeat(dump_repeat(REPEAT)) == REPEAT


def test_an_older_record_gets_the_defaults_and_an_unknown_key_is_ignored():
    outcome = {"status": "ok", "figures": None, "steps": [], "device_name": None}
    outcome |= {"message": "", "traceback": "", "of_a_later_release": 1}
    record = STORED["trial"] | {"recipe": {"tp": 2}, "outcome": outcome}
    del record["gate"], record["timeout_s"]
    assert load_trial(record) == replace(
        TRIAL, recipe=Recipe(tp=2), outcome=Outcome(status="ok"), gate=None, timeout_s=None
    )


def test_a_loss_that_is_not_finite_is_kept():
    trial = replace(TRIAL, gate=replace(GATE, losses=(6.0, math.inf)))
    assert load_trial(json.loads(json.dumps(dump_trial(trial)))) == trial


def test_a_damaged_record_is_refused():
    with pytest.raises(ValidationError):
        load_trial(STORED["trial"] | {"outcome": {"status": "fine"}})


def test_a_trace_and_a_gate_keep_their_keys_in_the_result_and_in_mlflow():
    [stage] = OUTCOME.trace.to_json()
    assert stage["collectives"] == STORED["trial"]["outcome"]["trace"]["stages"][0]["collectives"]
    assert set(replace(GATE, divergence="").numbers) == {
        "loss",
        "reference_loss",
        "reference_spread",
        "allowed_gap",
        "angle_degrees",
        "snr_db",
        "clipped_share",
        "loss_gap",
    }
