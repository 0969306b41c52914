"""An illegal recipe is refused with the rule that it breaks, and with the legal values."""

import re
from dataclasses import replace

import pytest

from autotune.frameworks.legality import adjusted, broken_limit, check_recipe, completed
from autotune.rules.legal import fields_read_by_rule
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from support.problems import DEEPSEEK, GPT2, LLAMA, make_problem
from support.requests import explained, problem_of


def native(problem):
    return replace(problem, framework=problem_of("").framework)


NO_BF16_GPU = replace(
    make_problem(), cluster=replace(make_problem(platform="cuda").cluster, formats=("fp32",))
)


@pytest.mark.parametrize(
    ("problem", "recipe", "message"),
    [
        (make_problem(devices=8), {"tp": 8}, r"recipe.tp=8 .*kv_heads=4.* Legal values: 1,2,4\."),
        (
            native(make_problem(devices=4, devices_per_node=2)),
            {"tp": 4},
            r"2 devices of a node.* Legal values: 1,2\.",
        ),
        (
            make_problem(replace(LLAMA, ffn_hidden=65)),
            {"tp": 2},
            r"ffn_hidden=65.* Legal values: 1\.",
        ),
        (
            make_problem(global_batch=3),
            {},
            r"micro_batch x dp must divide job.global_batch=3, and dp .* is 2",
        ),
        (make_problem(devices=3), {}, "No value is legal"),
        (make_problem(), {"micro_batch": 8}, r"dp .* is 2.* Legal values: 1,2,4\."),
        (make_problem(), {"sequence_parallel": True}, "needs a tp above 1"),
        (make_problem(seq_len=15), {"tp": 2, "sequence_parallel": True}, "divides job.seq_len=15"),
        (make_problem(), {"zero": 4}, r"Legal values: 0,1,2,3\."),
        (NO_BF16_GPU, {"precision": "bf16"}, r"Legal values: fp32\."),
        (make_problem(GPT2, seq_len=20), {}, "19 learned positions"),
        (
            make_problem(),
            {"attention_kernel": "flash1"},
            r"trials cannot run it.* Legal values: flash,math\.",
        ),
        (
            make_problem(replace(LLAMA, heads=3, kv_heads=3)),
            {"cp": 2},
            r"model.heads / tp = 3\. Legal values: 1\.",
        ),
        (
            make_problem(),
            {"pp": 2, "micro_batch": 8, "pp_schedule": "zero_bubble"},
            "divide the 1 micro-batches",
        ),
        (make_problem(), {"pp": 3}, r"pp must divide"),
        (
            make_problem(DEEPSEEK, expert_imbalance=4.5),
            {},
            "expert_imbalance=4.5 must be at most .* = 4,",
        ),
        (make_problem(DEEPSEEK, seq_len=512), {"token_rounding": True}, "256 tokens .* routes 128"),
        (make_problem(DEEPSEEK, adapter="qlora"), {}, "job.adapter=qlora on a model with experts"),
        (make_problem(adapter="lora"), {"tp": 2}, "does not split adapters"),
        (
            make_problem(adapter="lora", lora_targets=("qkv",)),
            {},
            "job.lora_targets=qkv .*query, key, value",
        ),
        (
            make_problem(),
            {"optimizer_in_backward": True, "micro_batch": 4},
            "job.grad_clip=null and one micro-batch",
        ),
        (
            make_problem(grad_clip=None),
            {"optimizer_in_backward": True},
            "job.grad_clip=null and one micro-batch",
        ),
        (
            make_problem(grad_clip=None),
            {"optimizer_in_backward": True, "micro_batch": 4},
            "replicas hold all",
        ),
        (make_problem(), {"offload": "disk"}, "needs cluster.disk"),
        (make_problem(), {"offload": "optimizer", "tp": 2}, "not beside tp or pp"),
        (make_problem(), {"offload": "optimizer", "optimizer": "muon"}, "AdamW alone"),
        (make_problem(), {"optimizer": "galore", "zero": 3}, "only zero=0 and 1"),
    ],
)
def test_a_refusal_gives_the_rule_and_the_legal_values(problem, recipe, message):
    with pytest.raises(BadInput, match=message):
        check_recipe(problem, Recipe(**recipe), for_trials=True)


@pytest.mark.parametrize(
    ("words", "recipe", "message"),
    [
        ("framework=transformers", {"pp": 2}, "transformers does not have it"),
        (
            "framework=megatron",
            {"pp": 2, "zero": 3},
            r"in megatron, pp=2 needs zero=0,1\. Legal values: 0,1\.",
        ),
        (
            "framework=torchtitan",
            {"tp": 2, "sequence_parallel": True, "tp_overlap": True},
            "needs compile=true",
        ),
        ("framework=torchtitan model.tied_embeddings=true", {"pp": 2}, "tied embeddings"),
        ("framework=deepspeed model.layers=30", {"pp": 4}, r"equal stages\. Legal values: 1,2\."),
        ("", {"precision": "mxfp8"}, "h100 lacks that format"),
        ("", {"offload": "disk", "zero": 3}, "needs cluster.disk"),
        ("", {"offload": "parameters"}, "needs zero=3"),
        ("", {"micro_batch": 8, "optimizer_in_backward": True}, "job.grad_clip=null"),
        ("job.global_batch=12", {"pp": 4, "vpp": 2}, "divides the 6 micro-batches"),
    ],
)
def test_frameworks_and_hardware_narrow_what_is_legal(words, recipe, message):
    with pytest.raises(BadInput, match=message):
        check_recipe(problem_of(f"model=llama3-8b cluster=h100 {words}"), Recipe(**recipe))


def test_what_is_not_stated_is_the_frameworks_default_where_that_is_legal():
    megatron = problem_of("model=llama3-8b cluster=h100 framework=megatron")
    split = completed(megatron, {"tp": 2, "pp": 2, "vpp": 2, "precision": "fp8"})
    assert (split.zero, split.sequence_parallel) == (1, True)
    assert (split.pp_schedule, split.scaling) == ("interleaved", "tensorwise")
    assert not completed(megatron, {}).sequence_parallel
    assert not adjusted(megatron, split, {"tp": 1}).sequence_parallel
    deepspeed = problem_of("model=gpt2 cluster=v100 framework=deepspeed")
    assert completed(deepspeed, {"precision": "fp16"}).grad_dtype == "fp16"


def test_every_field_has_a_rule_that_reads_only_earlier_fields():
    for index, field in enumerate(RECIPE_FIELDS):
        assert set(fields_read_by_rule(RULES[field])) <= set(RECIPE_FIELDS[:index]), field


OVERLAP = {"tp": 2, "sequence_parallel": True, "tp_overlap": True}


@pytest.mark.parametrize(
    ("words", "fields", "message"),
    [
        ("", OVERLAP | {"compile": False}, "the compiler is what overlaps"),
        ("cluster=mi300x", OVERLAP | {"compile": True}, "needs NVLink"),
        ("cluster=l40s cluster.devices=8", OVERLAP | {"compile": True}, "needs NVLink"),
        (
            "",
            OVERLAP | {"pp": 2, "pp_schedule": "zero_bubble"},
            "tp_overlap=true .* zero_bubble rules out",
        ),
        (
            "",
            {"pp": 2, "pp_schedule": "zero_bubble", "recompute": "full"},
            "for each of its weights",
        ),
        (
            "",
            {"pp": 2, "pp_schedule": "zero_bubble", "compile": True},
            "cannot split a compiled backward",
        ),
        ("", {"tp": 2, "zero": 3, "secondary_shard_group": 2}, "that tp has split"),
        ("", {"pp": 2, "zero": 3, "secondary_shard_group": 2}, "no use for a second copy"),
        ("model=smollm2-135m", {"cp": 2}, "must divide model.heads / tp = 9"),
        ("model=mixtral-8x7b", {"cp": 2, "token_rounding": True}, "a split sequence"),
    ],
)
def test_what_breaks_the_trainers_own_rules_is_refused_a_trial_and_still_estimated(
    words, fields, message
):
    pinned = " ".join(f"recipe.{field}={value}" for field, value in fields.items())
    estimate = explained(f"model=llama3-8b cluster=h100 {words} {pinned}").estimate
    assert vars(estimate.recipe).items() >= fields.items()
    assert re.search(message, broken_limit(estimate.problem, estimate.recipe))
    with pytest.raises(BadInput, match=message):
        check_recipe(estimate.problem, estimate.recipe, for_trials=True)


def test_a_gpu_of_unknown_links_gets_no_overlap():
    with pytest.raises(BadInput, match="needs NVLink"):
        check_recipe(
            make_problem(platform="cuda"), Recipe(**OVERLAP, compile=True), for_trials=True
        )
