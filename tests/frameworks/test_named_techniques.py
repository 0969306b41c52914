"""Megatron and torchtitan are told a named attention kernel and balanced Muon, or refuse them."""

import re

import pytest

from autotune.frameworks.legality import check_exportable, completed
from autotune.frameworks.targets import target_named
from autotune.schema.errors import BadInput
from support.exports import exported, read_back
from support.requests import request_of

JOB = "cluster.devices=8 job.seq_len=1024 job.global_batch=16 job.learning_rate=1e-4"
LLAMA = "model=llama3-8b model.layers=4"
MUON = {"optimizer": "muon", "zero": 1}


def run_of(words, fields):
    request = request_of(f"{words} {JOB}")
    recipe = completed(request.problem, {"precision": "bf16", **fields})
    check_exportable(request.problem, recipe)
    return request.run_to_export(recipe)


def launch_of(framework, **fields):
    run = run_of(f"{LLAMA} cluster=h100 framework={framework}", fields)
    return target_named(framework).export(run)


def command_of(framework, **fields):
    return " ".join(word for line in launch_of(framework, **fields).command for word in line)


@pytest.mark.parametrize(
    ("kernel", "flags"),
    [
        ("flash", []),
        ("flash2", ["--attention-backend flash", "--flash-attention-version 2"]),
        # Megatron's default dropout would leave Transformer Engine without a kernel.
        (
            "flash4",
            ["--attention-dropout 0", "--attention-backend flash", "--flash-attention-version 4"],
        ),
        ("cudnn", ["--attention-backend fused"]),
    ],
)
def test_megatron_gets_the_kernels_flags(kernel, flags):
    command = command_of("megatron", attention_kernel=kernel, cp=2)
    assert re.findall(r"--(?:flash-)?attention-\S+ \w+", command) == flags


@pytest.mark.parametrize(
    ("framework", "kernel", "packages"),
    [
        ("megatron", "flash2", ["flash-attn"]),
        ("megatron-bridge", "flash4", ["flash-attn-4"]),
        ("torchtitan", "flash3", ["flash-attn-3"]),
        ("torchtitan", "flex", []),
    ],
)
def test_the_kernels_package_is_asked_for(framework, kernel, packages):
    changes = " ".join(launch_of(framework, attention_kernel=kernel).changes)
    assert re.findall(r"Install (\S+) for recipe.attention_kernel", changes) == packages


@pytest.mark.parametrize(
    ("kernel", "in_0_4", "in_0_3"),
    [("flash", "varlen", "flex"), ("flex", "flex", "flex"), ("flash3", "varlen", "varlen")],
)
def test_both_torchtitans_get_the_back_end(kernel, in_0_4, in_0_3):
    [module] = launch_of("torchtitan", attention_kernel=kernel).files.values()
    assert re.findall(r"attn_backend=.(\w+)", module) == [in_0_4, in_0_3]


def test_megatron_balances_muon_unless_it_is_told_not_to():
    assert run_of(f"{LLAMA} cluster=h100 framework=megatron", MUON).recipe.balanced_muon
    assert "layer-wise" not in command_of("megatron", **MUON)
    assert "layer-wise" not in command_of("megatron", optimizer="muon", zero=0)
    unbalanced = command_of("megatron", **MUON, balanced_muon=False)
    assert "--layer-wise-param-layout compact" in unbalanced


@pytest.mark.parametrize(
    ("words", "fields", "reason"),
    [
        ("framework=megatron", {"attention_kernel": "flex"}, "megatron does not have it"),
        ("framework=megatron", MUON | {"zero": 0, "balanced_muon": True}, "needs zero=1"),
        ("framework=megatron", {"zero": 3, "collective_dtype": "int8"}, "have ZeRO"),
        ("framework=torchtitan", {"zero": 3, "collective_dtype": "int8"}, "have ZeRO"),
        ("framework=torchtitan", {"attention_kernel": "cudnn"}, "does not have it"),
        ("framework=torchtitan", {"attention_kernel": "flash4"}, "the device decides"),
        ("framework=torchtitan", {"attention_kernel": "flash3", "cp": 2}, "only FlexAttention"),
        ("framework=torchtitan", {"attention_kernel": "flash3", "cuda_graphs": True}, "shapes"),
        ("framework=nanotron", {"attention_kernel": "flash3"}, "nanotron does not have it"),
    ],
)
def test_what_a_framework_cannot_be_told_is_refused(words, fields, reason):
    with pytest.raises(BadInput, match=reason):
        run_of(f"{LLAMA} cluster=h100 {words}", fields)


@pytest.mark.heavy
def test_bridge_gives_megatron_core_the_kernel_and_the_layout(tmp_path):
    cases = {
        ("flash3", True): ("AttnBackend.flash", 3, "padded"),
        ("cudnn", False): ("AttnBackend.fused", None, "compact"),
    }
    words = f"{LLAMA} cluster=h100 framework=megatron-bridge job.tokens=1B"
    results = []
    for kernel, is_balanced in cases:
        run = run_of(words, MUON | {"attention_kernel": kernel, "balanced_muon": is_balanced})
        results.append(exported(f"{words} {JOB}", tmp_path / kernel, run.recipe))
    for _, recipe, found in read_back("megatron-bridge", results, tmp_path):
        model, optimizer = found["model"], found["optimizer"]
        assert optimizer["use_layer_wise_distributed_optimizer"]
        assert cases[recipe.attention_kernel, recipe.balanced_muon] == (
            model["attention_backend"],
            model["flash_attention_version"],
            optimizer["layer_wise_param_layout"],
        )
