"""TRL loads a model in fp32 unless it is given a dtype, and every command counts that."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.commands.trainer.profile import job_keys
from autotune.planning.estimate import Estimate
from autotune.planning.explain import explain_settings
from autotune.planning.plan import plan
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import NothingFits
from autotune.schema.reports import Settings, Setup
from autotune.schema.units import GIB
from support.commands import in_process

TRL = ["trl", "sft", "--config", "sft.yaml"]
LORA = {"max_length": 2048, "use_peft": True, "per_device_train_batch_size": 1}
PARAMETERS = 8_030_261_248


def words_for(config, device="h100"):
    Path("sft.yaml").write_text(yaml.safe_dump(config))
    return ["model=llama3-8b", f"cluster={device}", "cluster.devices=1"]


@pytest.mark.parametrize(
    ("keys", "bytes_per_weight"),
    [
        ({}, 4),
        ({"dtype": "bfloat16"}, 2),
        ({"dtype": "auto"}, 2),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, 2),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, 2),
    ],
)
def test_plan_and_explain_count_the_weights_as_they_are_loaded(here, keys, bytes_per_weight):
    words = words_for(LORA | keys)
    explanation = explain_settings(words, TRL)
    weights_bytes = explanation.account.fullest.memory_bytes["weights"]
    assert weights_bytes == pytest.approx(bytes_per_weight * PARAMETERS, abs=0.05 * GIB)

    [request] = load_plan_requests(words, TRL, None)
    in_plan = Estimate.of_recipe(request.problem, request.baseline, estimate_recipes)
    assert in_plan.prediction.peak_bytes == explanation.estimate.prediction.peak_bytes
    assert any("dtype: bfloat16" in note for note in request.notes) == (bytes_per_weight == 4)


def test_plan_finds_nothing_safe_on_24_gib_until_the_dtype_is_set(here):
    with pytest.raises(NothingFits, match=r"(?s)weights 29\.9.*dtype=bfloat16"):
        plan(load_plan_requests(words_for(LORA, "rtx4090"), TRL, None))
    fix = explain_settings(words_for(LORA, "rtx4090"), TRL).fixes.smallest
    assert [(edit.key, edit.new) for edit in fix.edits] == [("dtype", "bfloat16")]

    words = words_for(LORA | {"dtype": "bfloat16"}, "rtx4090")
    assert plan(load_plan_requests(words, TRL, None)).clusters[0].safest


def test_an_adapter_that_is_added_to_the_command_inherits_its_dtype(here):
    words = [*words_for(LORA | {"use_peft": False}), "job.adapter=lora"]
    [request] = load_plan_requests(words, TRL, None)
    assert request.problem.fp32_frozen_weights


def test_a_first_run_that_did_not_report_the_dtype_keeps_its_job():
    settings = Settings(kbit_upcast=True)
    stored = Setup(tool="trl", tool_version="1.20", adapter="lora", settings=settings)
    assert job_keys(stored) == {}
    reported = replace(stored, settings=replace(settings, has_fp32_base=True))
    assert job_keys(reported) == {"fp32_frozen_weights": True}


def test_a_plan_with_no_command_says_which_dtype_it_assumes(here):
    words = ["model=llama3-8b", "cluster=h100", "cluster.devices=1", "job.adapter=lora"]
    advice = "set dtype=bfloat16"
    assert advice in in_process("plan", *words, "framework=trl").stdout
    assert advice not in in_process("plan", *words, "framework=axolotl").stdout
