"""`baseline=` may name a Megatron log or a DeepSpeed JSON.

tests/frameworks/test_command.py reads the real Megatron's logs.
"""

import json

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput

JOB = ["model=llama3-8b", "cluster=h100", "cluster.devices=16"]
ARGUMENTS = {
    "accumulate_allreduce_grads_in_fp32": True,
    "bf16": True,
    "context_parallel_size": 1,
    "data_parallel_size": 4,
    "fp16": False,
    "fp8": None,
    "fp8_recipe": "delayed",
    "global_batch_size": 128,
    "micro_batch_size": 2,
    "num_distributed_optimizer_instances": 1,
    "num_layers": 32,
    "optimizer": "adam",
    "pipeline_model_parallel_size": 2,
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "seq_length": 2048,
    "sequence_parallel": True,
    "tensor_model_parallel_size": 2,
    "use_distributed_optimizer": True,
    "virtual_pipeline_model_parallel_size": None,
}
CONFIG = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2},
}


def from_log(here, arguments, *words, prefix="", encoding="utf-8"):
    lines = (
        f"{prefix}  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()
    )
    (here / "slurm-1.out").write_text(
        "\r\n".join(["Loading: {é", *lines, "training ..."]), encoding
    )
    return load_request([*JOB, "framework=megatron", "baseline=slurm-1.out", *words])


def from_json(here, config, *words):
    (here / "ds.json").write_text(json.dumps(config))
    return load_request([*JOB, "framework=deepspeed", "baseline=ds.json", *words])


@pytest.mark.parametrize(
    ("prefix", "encoding"), [("", "utf-8"), ("[default0]:", "utf-16"), (" 0: ", "latin-1")]
)
def test_a_megatron_log_gives_the_recipe_and_the_job(here, prefix, encoding):
    request = from_log(here, ARGUMENTS, prefix=prefix, encoding=encoding)
    assert request.baseline.label == "mb2 tp2+sp pp2 zero1 bf16"
    assert (request.problem.job.seq_len, request.problem.job.global_batch) == (2048, 128)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"virtual_pipeline_model_parallel_size": 4}, {"vpp": 4, "pp_schedule": "interleaved"}),
        ({"fp8": "hybrid"}, {"precision": "fp8", "scaling": "tensorwise"}),
        ({"recompute_granularity": "selective"}, {"recompute": "attention"}),
        (
            {
                "recompute_granularity": "full",
                "recompute_method": "block",
                "recompute_num_layers": 4,
            },
            {"recompute": "full", "recompute_share": 0.25},
        ),
        ({"num_distributed_optimizer_instances": 2}, {"shard_group": 2}),
    ],
)
def test_megatrons_techniques_become_recipe_fields(here, changes, expected):
    unchanged = from_log(here, ARGUMENTS).baseline
    assert from_log(here, ARGUMENTS | changes).baseline.changes_from(unchanged) == expected


def test_the_command_line_wins_and_a_pinned_axis_does_not(here):
    request = from_log(
        here, ARGUMENTS, "job.seq_len=1024", "baseline.micro_batch=1", "recipe.vpp=2"
    )
    assert request.problem.job.seq_len == 1024
    assert (request.baseline.micro_batch, request.baseline.vpp) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(list(ARGUMENTS.items())[:-2]), "lacks 'use_distributed_optimizer'"),
        (ARGUMENTS | {"use_distributed_optimizer": "Tr[rank3]"}, "would not print"),
        (ARGUMENTS | {"fp8": "hybrid", "fp8_recipe": None}, "would not print"),
        (ARGUMENTS | {"micro_batch_size": "9" * 5000}, "baseline.micro_batch"),
        (ARGUMENTS | {"optimizer": "sgd"}, "baseline.optimizer"),
        (ARGUMENTS | {"tensor_model_parallel_size": 3}, "baseline.tp=3"),
        (ARGUMENTS | {"deepspeed": True}, "Name that file"),
    ],
)
def test_a_bad_megatron_log_is_refused(here, arguments, message):
    with pytest.raises(BadInput, match=message):
        from_log(here, arguments)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"micro_batch": 2, "zero": 2, "precision": "bf16", "offload": "none"}),
        ({"bf16": {"enabled": False}}, {"precision": "fp32"}),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
        ({"bf16": {}, "fp16": {"enabled": True}}, {"precision": "fp16"}),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
            {"offload": "optimizer"},
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
            {"offload": "parameters"},
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}},
            {"offload": "none"},
        ),
        (
            {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}},
            {"secondary_shard_group": 8},
        ),
    ],
)
def test_a_deepspeed_config_gives_the_recipe_and_the_batch(here, changes, expected):
    request = from_json(here, CONFIG | changes)
    assert {field: request.baseline.values[field] for field in expected} == expected
    assert request.problem.job.global_batch == 64


@pytest.mark.parametrize(
    "stated", [{}, {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}]
)
def test_a_micro_batch_is_not_guessed(here, stated):
    config = {"zero_optimization": {"stage": 3}, **stated}
    with pytest.raises(BadInput, match=r"baseline\.micro_batch="):
        from_json(here, config)
    assert from_json(here, config, "baseline.micro_batch=2").baseline.micro_batch == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_optimization": {"stage": 4}}, "baseline.zero"),
        ({"zero_optimization": {"stage": {"a": 1}}}, "baseline.zero"),
        ({"train_micro_batch_size_per_gpu": 0}, "baseline.micro_batch"),
        ({"train_micro_batch_size_per_gpu": "${BATCH}"}, "baseline.micro_batch"),
        ({"train_batch_size": "many"}, "job.global_batch"),
        ({"zero_optimization": {"offload_optimizer": {"device": "CPU"}}}, "device is 'CPU'"),
        ({"zero_optimization": {"offload_param": {"device": " cpu "}}}, "device is ' cpu '"),
    ],
)
def test_a_bad_deepspeed_config_is_refused(here, changes, message):
    with pytest.raises(BadInput, match=message):
        from_json(here, CONFIG | changes)


def test_a_config_file_may_name_the_baselines_file(here):
    (here / "ds.json").write_text(json.dumps(CONFIG))
    (here / "sweep.yaml").write_text(
        "model: gpt2\ncluster: h100\nframework: deepspeed\nbaseline: ds.json\n"
    )
    assert load_request(["sweep.yaml"]).baseline.zero == 2
