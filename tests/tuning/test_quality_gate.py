"""The gate trains a model that fits its time, and real runs of it tell formats apart."""

from dataclasses import replace

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.storage.identity import identity_of
from autotune.tuning.gate_runs import gate_runs
from autotune.tuning.quality_gate import Gate
from support.requests import request_of

MXFP8 = Recipe(precision="mxfp8")


def runs_of(words, recipe=MXFP8):
    request = request_of(words)
    return gate_runs(request, request.problem.model, recipe)


def test_the_choice_and_the_first_reference_differ_in_nothing_else():
    lossy, *references = runs_of(
        "model=gpt2 cluster=b200 job.seed=7", replace(MXFP8, tp=2, zero=3, compile=True)
    )
    assert lossy.problem.model == request_of("model=gpt2").problem.model
    assert lossy.problem.cluster.devices == 1
    assert (lossy.problem.job.tokens_per_step, lossy.steps) == (512, 200)
    assert lossy.recipe.changes_from(SIMPLEST) == {"micro_batch": 4, "precision": "mxfp8"}
    assert references[0] == replace(lossy, recipe=replace(lossy.recipe, precision="fp32"))
    assert [run.problem.job.seed for run in references] == [7, 8, 9]


@pytest.mark.parametrize("model", ["llama3-70b", "deepseek-v3", "gpt-oss-20b"])
def test_a_large_model_has_a_stand_in_of_its_architecture_as_wide_as_the_device_allows(model):
    real = request_of(f"model={model} cluster=h100").problem.model
    on_gpu = runs_of(f"model={model} cluster=h100")[0].problem.model
    on_cpu = runs_of(f"model={model} cluster=cpu")[0].problem.model
    assert on_cpu.parameters < on_gpu.parameters < real.parameters / 20
    for stand_in in (on_gpu, on_cpu):
        for field, value in vars(real).items():
            assert field == "name" or bool(getattr(stand_in, field)) == bool(value), field


def test_a_gpu_takes_more_tokens_only_if_the_text_lasts(here):
    (here / "long.txt").write_text("to be " * 400_000)
    for device, tokens in (("h100", 2048), ("cpu", 512)):
        lossy, *_ = runs_of(f"model=tiny cluster={device} job.data=long.txt")
        assert lossy.problem.job.tokens_per_step == tokens


@pytest.mark.parametrize("setting", ["tokens=8", "steps=0", "min_snr_db=9"])
def test_another_gate_is_another_sweep(setting):
    assert identity_of(load_request([f"gate.{setting}"])) != identity_of(load_request([]))


def test_more_time_buys_the_model_itself_and_too_little_memory_does_not():
    words = "model=tiny cluster=cpu gate.run_time_s=600"
    assert runs_of("model=tiny cluster=cpu")[0].problem.model.name == "tiny-reduced"
    assert runs_of(words)[0].problem.model.name == "tiny"
    assert runs_of(f"{words} cluster.memory=96MiB")[0].problem.model.name == "tiny-reduced"


@pytest.mark.parametrize(("of_32", "of_4"), [(0, 0), (3, 0), (7, 0), (8, 1), (16, 2), (31, 3)])
def test_a_stand_in_keeps_the_same_share_of_layers_in_bf16(of_32, of_4):
    lossy, *_ = runs_of("model=llama3-8b cluster=cpu", replace(MXFP8, bf16_last_layers=of_32))
    assert lossy.recipe.bf16_last_layers == of_4


@pytest.mark.parametrize(
    "setting",
    [
        "steps=2",
        "steps=-1",
        "seeds=1",
        "tokens=0",
        "loss_spreads=-1",
        "min_snr_db=nan",
        "entry=learn",
        "stpes=9",
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(BadInput, match=f"gate.{setting.partition('=')[0]}"):
        load_request([f"gate.{setting}"])


class OnAWarmRank:
    """This stands in for Ray's workers, which tests/cli/test_gate.py uses."""

    def __init__(self, ranks):
        self._ranks = ranks

    def side_by_side(self, runs, entry, timeout_s):
        return [self._ranks.train(run, entry) for run in runs]


def judge(ranks, words, *recipes):
    """Return the gate's result for each recipe. Here mxfp4 stands for a crude format."""
    request = request_of(
        "model=llama3-8b cluster=cpu trainer.emulate=true "
        f"gate.entry=benchmark_gate.learn_crudely {words}"
    )
    model = request.problem.model
    gate = Gate(request, [], Observer())
    for recipe in recipes:
        assert gate.run(model, recipe, OnAWarmRank(ranks)) is None
    return [gate.result_for(model, recipe) for recipe in recipes]


@pytest.mark.heavy
def test_even_a_few_real_steps_learn_and_show_the_floors_clipping(ranks):
    up, floor = judge(
        ranks,
        "gate.steps=20 gate.tokens=128 gate.run_time_s=0.1",
        MXFP8,
        replace(MXFP8, scaling="floor"),
    )
    assert up.verdict == "passed"
    assert up.losses != up.reference_losses[0]
    assert up.losses[-1] < up.losses[0] - 0.3
    assert up.figures.clipped_share == 0 < 0.005 < floor.figures.clipped_share


@pytest.mark.heavy
def test_the_default_gate_passes_mxfp8_shows_what_the_floor_costs_and_rejects_a_crude_format(ranks):
    up, floor, bad = judge(
        ranks, "", MXFP8, replace(MXFP8, scaling="floor"), Recipe(precision="mxfp4")
    )
    assert up.verdict == "passed"
    assert up.losses != up.reference_losses[0]
    assert up.losses[-1] < up.losses[0] - 0.3
    assert up.figures.clipped_share == 0 < 0.005 < floor.figures.clipped_share
    assert floor.figures.snr_db < up.figures.snr_db - 0.5
    assert floor.figures.angle_degrees > up.figures.angle_degrees
    assert bad.verdict == "rejected"
    assert "signal-to-noise" in bad.reason
    assert bad.figures.loss_gap > bad.figures.allowed_gap


@pytest.mark.parametrize(
    ("fields", "is_due"),
    [
        ({"precision": "bf16"}, False),
        ({"precision": "fp16", "grad_dtype": "fp16"}, False),
        ({"precision": "bf16", "optimizer": "muon"}, False),
        ({"precision": "bf16", "optimizer": "galore8bit"}, True),
        ({"precision": "bf16", "master_weights": False}, True),
        ({"precision": "mxfp8", "optimizer": "muon"}, True),
    ],
)
def test_standard_16_bit_training_is_not_gated(fields, is_due):
    request = request_of("model=tiny cluster=cpu")
    assert Gate(request, [], Observer()).is_due(request.problem.model, Recipe(**fields)) == is_due
