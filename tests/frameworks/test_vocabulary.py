"""Recipes and settings are named in the keys of the user's fine-tuning tool."""

import itertools
import json
from dataclasses import replace

import pytest

from autotune.frameworks.vocabulary import (
    choice_in_words,
    field_in_words,
    recipe_in_words,
    recipes_in_words,
    settings_in_words,
)
from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.schema.run import Run

TOOLS = ("transformers", "trl", "axolotl", "llamafactory", "swift")


@pytest.fixture(scope="module")
def problems():
    problem = load_request(["model=llama3-8b", "cluster=h100", "framework=megatron"]).problem
    presets = find_presets()
    by_tool = {name: replace(problem, framework=named_framework(name, presets)) for name in TOOLS}
    return by_tool | {"megatron": problem}


def recipe_of(problem, **fields):
    return replace(problem.framework.default_recipe, **{"precision": "bf16", **fields})


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        ("transformers", "per_device_train_batch_size=4, gradient_checkpointing=false, bf16=true"),
        ("trl", "per_device_train_batch_size=4, gradient_checkpointing=false"),
        ("axolotl", "micro_batch_size=4, gradient_checkpointing=false"),
        (
            "llamafactory",
            "per_device_train_batch_size=4, disable_gradient_checkpointing=true, bf16=true",
        ),
        ("swift", "per_device_train_batch_size=4, gradient_checkpointing=false"),
        ("megatron", "mb4 zero1 bf16"),
    ],
)
def test_each_tool_reads_its_own_keys(problems, framework, words):
    problem = problems[framework]
    assert recipe_in_words(problem, recipe_of(problem, micro_batch=4, recompute="none")) == words


@pytest.mark.parametrize(
    ("framework", "fields", "words"),
    [
        (
            "trl",
            {"zero": 3, "offload": "parameters"},
            "fsdp=full_shard, fsdp_config.cpu_offload=true",
        ),
        (
            "trl",
            {"zero": 2, "sharding_backend": "deepspeed", "offload": "optimizer"},
            "zero_optimization.stage=2, zero_optimization.offload_optimizer.device=cpu",
        ),
        ("trl", {"fused_loss": False, "compile": True}, "full logits, torch_compile=true"),
        ("trl", {"master_weights": False}, "dtype=bfloat16"),
        (
            "trl",
            {"master_weights": False, "zero": 3},
            "fsdp=full_shard, bf16=false, dtype=bfloat16",
        ),
        ("trl", {"fused_norm": True, "precision": "fp8"}, "use_liger_kernel=true, fp8 matmuls"),
        ("axolotl", {"zero": 3, "master_weights": True}, "fsdp_config.reshard_after_forward=true"),
        ("axolotl", {"optimizer": "adamw8bit"}, "optimizer=adamw_torch_8bit"),
        ("llamafactory", {"attention_kernel": "math"}, "flash_attn=disabled, bf16=true"),
        ("transformers", {"fused_loss": True}, "use_liger_kernel=true for the loss, bf16=true"),
        (
            "transformers",
            {"fused_loss": True, "fused_norm": True},
            "use_liger_kernel=true, bf16=true",
        ),
        ("llamafactory", {"fused_loss": True}, "enable_liger_kernel=true for the loss, bf16=true"),
        ("axolotl", {"fused_loss": True}, "chunked_cross_entropy=true"),
        (
            "swift",
            {"zero": 3, "sharding_backend": "deepspeed", "master_weights": True},
            "deepspeed=zero3",
        ),
    ],
)
def test_only_what_is_not_the_default_follows(problems, framework, fields, words):
    problem = problems[framework]
    assert recipe_in_words(problem, recipe_of(problem, **fields)).split(", ", 2)[2] == words


@pytest.mark.parametrize("framework", TOOLS)
def test_no_two_recipes_get_the_same_words(problems, framework):
    axes = {
        "zero": (0, 1, 2, 3),
        "sharding_backend": (None, "fsdp1", "deepspeed"),
        "offload": ("none", "optimizer", "parameters", "disk"),
        "fused_norm": (False, True),
        "fused_loss": (False, True),
        "precision": ("fp32", "bf16", "fp16"),
        "master_weights": (False, True),
    }
    problem = problems[framework]
    recipes = [
        recipe_of(problem, **dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]
    assert len({recipe_in_words(problem, recipe) for recipe in recipes}) == len(recipes)


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        ("transformers", "max_length=4096, QLoRA, packing"),
        ("trl", "max_length=4096, use_peft=true, load_in_4bit=true, packing=true"),
        ("axolotl", "sequence_len=4096, adapter=qlora, load_in_4bit=true, sample_packing=true"),
        ("llamafactory", "cutoff_len=4096, finetuning_type=lora, quantization_bit=4, packing=true"),
        ("swift", "max_length=4096, tuner_type=lora, quant_bits=4, packing=true"),
        ("megatron", "job.seq_len=4096 job.adapter=qlora job.packing=true"),
    ],
)
def test_the_settings_of_a_job(problems, framework, words):
    settings = {"job.seq_len": 4096, "job.adapter": "qlora", "job.packing": True}
    assert settings_in_words(problems[framework], settings) == words


def test_a_setting_is_named_even_at_its_default(problems):
    settings = {"recipe.recompute": "full", "zero": 0, "cluster.devices": 2}
    assert settings_in_words(problems["trl"], settings) == (
        "gradient_checkpointing=true, no sharding, cluster.devices=2"
    )


def test_the_loss_has_a_key_only_where_one_acts_on_it(problems):
    trl = problems["trl"]
    earlier = replace(trl, framework=replace(trl.framework, usual={"fused_loss": False}))
    assert settings_in_words(earlier, {"fused_loss": True}) == "loss_type=chunked_nll"
    assert settings_in_words(trl, {"fused_loss": True}) == "chunked loss"
    for problem in (earlier, problems["swift"]):
        dpo = replace(problem, job=replace(problem.job, task="dpo"))
        assert settings_in_words(dpo, {"fused_loss": True}) == "chunked loss"


def test_the_quality_gate_names_only_what_it_judges(problems):
    for name, words in (
        ("trl", "optim=adamw_torch_8bit, bf16=true"),
        ("megatron", "adamw8bit bf16"),
    ):
        recipe = recipe_of(problems[name], optimizer="adamw8bit", micro_batch=4, compile=True)
        assert choice_in_words(problems[name], recipe) == words


def test_a_share_of_the_offload_is_deepspeeds_ratio(problems):
    words = settings_in_words(problems["trl"], {"offload_share": 0.25})
    assert words == "zero_optimization.offload_optimizer.ratio=0.25"


def test_the_names_of_fields(problems):
    fields = ("micro_batch", "recompute", "offload", "extra.optim", "extra.my_flag")
    assert [field_in_words(problems["axolotl"], field) for field in fields] == [
        *("micro_batch_size", "gradient_checkpointing", "offload", "optimizer", "my_flag")
    ]
    assert [field_in_words(problems["megatron"], field) for field in fields] == list(fields)


def test_a_table_says_once_what_its_recipes_share(problems):
    problem = problems["axolotl"]
    recipes = [(problem, recipe_of(problem, compile=is_on)) for is_on in (False, True)]
    assert recipes_in_words(recipes) == (
        "gradient_checkpointing=false",
        ["micro_batch_size=1", "micro_batch_size=1, torch_compile=true"],
    )


def test_a_run_file_keeps_the_tool_and_its_keys(problems):
    framework = replace(problems["trl"].framework, command_keys=("max_seq_length",))
    problem = replace(problems["trl"], framework=framework, trials_in_transformers=True)
    run = Run(problem=problem, recipe=recipe_of(problem), steps=4, warmup_steps=2, text="")
    read = Run.from_json(json.loads(json.dumps(run.to_json()))).problem
    assert hash(read.framework) == hash(framework)
    assert settings_in_words(read, {"job.seq_len": 512}) == "max_seq_length=512"
