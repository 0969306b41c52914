"""A Trainer's run in MLflow is read with its attention kernel and its ZeRO++."""

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.history.records import RecordReader, Subject
from autotune.storage.history.mlflow_store import StoredRun
from autotune.storage.history.trainer_records import TrainerRuns
from support.requests import request_of

JOB = "model=llama3-8b cluster=h100 cluster.devices=8 framework=trl job.global_batch=16"
PARAMS = {"per_device_train_batch_size": "2", "bf16": "True", "dataset_num_proc": "None"}
RATES = {"train_samples_per_second": 16.0, "train_steps_per_second": 1.0}


def read(params, baseline="baseline.micro_batch=2"):
    """Return the recipe and the notes of a run whose params are text, as MLflow stores them."""
    request = request_of(f"{JOB} {baseline}")
    run = StoredRun(id="run", params=PARAMS | params, tags={}, metrics=RATES, clock_of=lambda _: [])
    reader = RecordReader(Subject.of(request.problem, request.baseline), find_presets())
    row, notes = TrainerRuns(reader).read(run)
    return row.recipe, " ".join(notes)


@pytest.mark.parametrize(
    ("params", "kernel"),
    [
        ({"model_init_kwargs": "{'attn_implementation': 'flash_attention_3'}"}, "flash3"),
        ({"model_init_kwargs": "{'attn_implementation': 'eager'}"}, "math"),
        ({"model_init_kwargs": "{'attn_implementation': None}"}, "flash"),
        ({"model_init_kwargs": "None"}, "flash"),
    ],
)
def test_the_kernel_is_in_trls_keywords_for_the_model(params, kernel):
    assert read(params)[0].attention_kernel == kernel


def test_a_run_that_does_not_state_its_kernel_has_the_baselines():
    baseline = "baseline.attention_kernel=flash2"
    recipe, notes = read({}, baseline)
    assert recipe.attention_kernel == "flash2"
    assert "does not state its attention" in notes
    stated = {"model_init_kwargs": "{'attn_implementation': 'sdpa'}"}
    assert read(stated, baseline)[0].attention_kernel == "flash"


@pytest.mark.parametrize(("stage", "dtype"), [(3, "int8"), (2, None)])
def test_quantised_collectives_are_read_at_stage_3(stage, dtype):
    zero = {"stage": stage, "zero_quantized_weights": True, "zero_quantized_gradients": True}
    recipe, _ = read({"deepspeed": repr({"zero_optimization": zero})})
    assert (recipe.zero, recipe.collective_dtype) == (stage, dtype)
