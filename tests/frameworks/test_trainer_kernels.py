"""DeepSpeed and the Trainer's tools are told named kernels and ZeRO++, or refuse them."""

import itertools
import json
from dataclasses import replace
from typing import get_args

import pytest

from autotune.frameworks.legality import check_recipe, completed, unlaunchable
from autotune.frameworks.targets import target_of
from autotune.frameworks.transformers.attention import kernel_of
from autotune.frameworks.vocabulary import recipe_in_words, settings_in_words
from autotune.schema.errors import BadInput
from autotune.schema.recipe import AttentionKernel
from support.exports import exported, read_back
from support.requests import request_of

TOOLS = ("transformers", "trl", "axolotl", "llamafactory", "swift")
JOB = "model=llama3-8b cluster=h100 job.seq_len=1024 job.global_batch=64 job.learning_rate=1e-4"
ZERO_PLUS_PLUS = {"zero": 3, "sharding_backend": "deepspeed", "collective_dtype": "int8"}
PACKED = "job.packing=true job.lengths=300,1024"
BOTH_KEYS = {"zero_quantized_weights": True, "zero_quantized_gradients": True}


def request_in(framework, words="cluster.devices=16"):
    return request_of(f"{JOB} framework={framework} {words}")


def recipe_of(problem, **fields):
    return completed(problem, {"precision": "bf16", **fields}, checked=True)


def launch_with(request, **fields):
    recipe = recipe_of(request.problem, **fields)
    assert unlaunchable(request.problem, recipe) is None
    return target_of(request.problem.framework).export(request.run_to_export(recipe))


@pytest.mark.parametrize(
    ("kernel", "implementation", "step"),
    [
        ("flash", "sdpa", "Parse the flags"),
        ("flash2", "flash_attention_2", "Install flash-attn for"),
        ("flash3", "flash_attention_3", "Install flash-attn-3 for"),
        ("flash4", "flash_attention_4", "Install flash-attn-4 for"),
        ("cudnn", "sdpa", "sdpa_kernel(SDPBackend.CUDNN_ATTENTION)"),
        ("flex", "flex_attention", "Parse the flags"),
    ],
)
def test_the_trainers_export_names_the_kernel_and_what_it_needs(kernel, implementation, step):
    launch = launch_with(request_in("transformers"), zero=3, attention_kernel=kernel)
    assert json.loads(launch.files["model.json"])["attn_implementation"] == implementation
    assert f"attn_implementation: {implementation}\n" in launch.files["trl.yaml"]
    steps = " ".join(launch.changes)
    assert step in steps
    assert ("flash-attn" in steps) == implementation.startswith("flash")


def test_deepspeeds_export_lists_the_kernel_for_the_script():
    launch = launch_with(request_in("deepspeed"), zero=3, attention_kernel="flash3")
    assert "Compute attention with flash_attn_interface.flash_attn_func." in launch.changes
    assert any(step.startswith("Install flash-attn-3") for step in launch.changes)


@pytest.mark.parametrize("framework", ["deepspeed", "trl"])
@pytest.mark.parametrize(
    ("devices", "sent", "warning"), [(8, "bf16", "only the weights"), (16, "fp16", "only fp16")]
)
def test_the_gradient_quantiser_is_given_fp16_where_it_runs(framework, devices, sent, warning):
    request = request_in(framework, f"cluster.devices={devices}")
    launch = launch_with(request, **ZERO_PLUS_PLUS, grad_dtype="bf16")
    config = json.loads(launch.files[launch.config])
    assert BOTH_KEYS.items() <= config["zero_optimization"].items()
    assert config["communication_data_type"] == sent
    assert config["data_types"]["grad_accum_dtype"] == "bf16"
    assert warning in " ".join(launch.warnings)


@pytest.mark.parametrize(
    ("framework", "words", "fields", "reason"),
    [
        ("llamafactory", "", {"attention_kernel": "flash3"}, "only disabled, sdpa and fa2"),
        ("axolotl", "", {"attention_kernel": "cudnn"}, "no key chooses cuDNN"),
        ("swift", PACKED, {"attention_kernel": "flex"}, "packed rows need"),
        ("deepspeed", "", {"optimizer": "muon", "balanced_muon": True}, "never by their cost"),
        ("deepspeed", "", {"optimizer": "muon", **ZERO_PLUS_PLUS}, "quantised gradients"),
    ],
)
def test_what_a_tool_cannot_be_told_is_refused(framework, words, fields, reason):
    problem = request_in(framework, f"cluster.devices=16 {words}").problem
    recipe = recipe_of(problem, **fields)
    assert reason in unlaunchable(problem, recipe, list(fields)[-1:])


def test_a_trial_never_lets_transformers_fetch_a_kernel():
    problem = replace(request_in("transformers").problem, trials_in_transformers=True)
    check_recipe(problem, recipe_of(problem, attention_kernel="flex"), for_trials=True)
    with pytest.raises(BadInput, match="a trial of flash3 needs flash-attn-3"):
        check_recipe(problem, recipe_of(problem, attention_kernel="flash3"), for_trials=True)


@pytest.mark.parametrize("framework", TOOLS)
def test_each_kernel_and_quantisation_has_its_own_words(framework):
    problem = request_in(framework).problem
    plain = recipe_of(problem, zero=3, sharding_backend="deepspeed")
    recipes = [
        replace(plain, attention_kernel=kernel, collective_dtype=dtype)
        for kernel, dtype in itertools.product(get_args(AttentionKernel), (None, "int8"))
    ]
    for shown in (problem, request_in(framework, f"cluster.devices=16 {PACKED}").problem):
        assert len({recipe_in_words(shown, recipe) for recipe in recipes}) == len(recipes)
    assert settings_in_words(problem, {"collective_dtype": "int8"}, plain) == (
        "zero_optimization.zero_quantized_weights=true, "
        "zero_optimization.zero_quantized_gradients=true"
    )


@pytest.mark.parametrize(
    ("implementation", "kernel"),
    [
        ("kernels-community/vllm-flash-attn3", "flash3"),
        ("kernels-community/flash-attn2@v1", "flash2"),
        ("flex_attention", "flex"),
        ("xformers", "flash"),
        (None, "flash"),
    ],
)
def test_the_kernel_of_an_implementation(implementation, kernel):
    assert kernel_of(implementation) == kernel


@pytest.mark.parametrize(
    ("zero", "dtype", "notes"),
    [
        ({"stage": 3, **BOTH_KEYS}, "int8", 0),
        ({"stage": 2, **BOTH_KEYS}, None, 0),
        ({"stage": 3, "zero_quantized_weights": True}, None, 1),
        ({"stage": 3, "zero_quantized_weights": "false", "zero_quantized_gradients": 1}, None, 1),
    ],
)
def test_a_deepspeed_baseline_is_quantised_only_with_both_keys(tmp_path, zero, dtype, notes):
    path = tmp_path / "ds.json"
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    path.write_text(json.dumps(config | {"zero_optimization": zero}))
    request = request_in(
        "deepspeed", f"cluster.devices=16 recipe.collective_dtype=int8 baseline={path}"
    )
    assert request.baseline.collective_dtype == dtype
    assert sum("means both" in note for note in request.notes) == notes


@pytest.mark.heavy
def test_a_trial_builds_the_model_with_its_kernel_and_leaves_sdpa_only_cudnn():
    import torch

    from autotune.trainers.huggingface.launch import launched
    from autotune.trainers.huggingface.model import empty_model

    request = request_in("transformers", "cluster.devices=1 model.layers=1")
    flex, cudnn = (
        request.run(recipe_of(request.problem, attention_kernel=kernel))
        for kernel in ("flex", "cudnn")
    )
    assert empty_model(flex).config._attn_implementation == "flex_attention"
    backends = torch.backends.cuda
    with launched(cudnn, torch.device("cpu")):
        assert backends.cudnn_sdp_enabled()
        assert not (backends.flash_sdp_enabled() or backends.math_sdp_enabled())
    assert backends.flash_sdp_enabled()


@pytest.mark.heavy
def test_the_real_parsers_find_zero_plus_plus_and_the_kernel(tmp_path):
    words = f"{JOB} cluster.devices=16 framework=transformers"
    problem = request_of(words).problem
    results = [
        exported(words, tmp_path / kernel, recipe_of(problem, **fields, attention_kernel=kernel))
        for kernel, fields in (("flash3", ZERO_PLUS_PLUS), ("flex", {"zero": 3}))
    ]
    (_, _, quantised), (_, _, flex) = read_back("transformers", results, tmp_path, "train.py")
    assert BOTH_KEYS.items() <= quantised["zero"].items()
    assert quantised["deepspeed"]["communication_data_type"] == "fp16"
    assert quantised["trl"]["attn_implementation"] == "flash_attention_3"
    assert flex["trl"]["attn_implementation"] == "flex_attention"
