"""Attention kernels are legal by device, model and installed package, and `auto` searches them."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import legal_values
from autotune.inputs.machine import host
from autotune.rules.fields.attention import why_unsuited
from autotune.schema.attention_kernels import NAMED_KERNELS, generation_of
from autotune.schema.errors import BadInput
from autotune.schema.recipe import SIMPLEST
from autotune.search.space import legal_space
from support.requests import problem_of, request_of

ONE_LAYOUT = "model=llama3-8b parallelism=none memory=none recipe.micro_batch=1"
GENERIC = "model=llama3-8b framework=generic"
WINDOW = "model.sliding_window=64 job.seq_len=8192"


def named_kernels(words):
    legal = legal_values(problem_of(words), "attention_kernel", SIMPLEST.values, limited=True)
    return " ".join(kernel for kernel in NAMED_KERNELS if legal.allows(kernel))


def searched(words, **options):
    request = request_of(f"{ONE_LAYOUT} {words}")
    recipes = legal_space(request.problem, request.axes, **options).recipes
    return recipes.values_of("attention_kernel")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("model=llama3-8b cluster=v100", ""),
        ("model=llama3-8b cluster=rtx4090", "flash2 cudnn flex"),
        ("model=llama3-8b cluster=h100", "flash2 flash3 flash4 cudnn flex"),
        ("model=llama3-8b cluster=b200", "flash2 flash4 cudnn flex"),
        ("model=llama3-8b cluster=mi300x", "flash2 flex"),
        (f"{GENERIC} cluster=8xh100+8xb200", "flash2 flash4 cudnn flex"),
        (f"{GENERIC} cluster=a100-80gb model.head_dim=256", "flash2 flex"),
        (f"{GENERIC} cluster=h100 model.head_dim=132", "flash2 flex"),
        (f"{GENERIC} cluster=h100 model.head_dim=512", "flex"),
        (f"{GENERIC} cluster=h100 model.dropout=0.1", "flash2 cudnn"),
        (f"{GENERIC} cluster=b200 model.head_dim=256 {WINDOW}", "flash2 cudnn flex"),
        # Transformer Engine is stricter with FlashAttention-2 than the kernel is.
        ("model=llama3-8b framework=megatron cluster=a100-80gb model.head_dim=256", "flash2"),
        ("model=llama3-8b framework=megatron cluster=l40s model.head_dim=256", ""),
        # Torch's operators have limits that the kernels themselves lack.
        (f"{GENERIC} cluster=rtx5090", "flash2 flash4 cudnn flex"),
        ("model=llama3-8b cluster=b200 model.head_dim=256", "flash2 flash4 flex"),
        (
            "model=llama3-8b cluster=b200 model.head_dim=256 framework=transformers",
            "flash2 flash4 flex",
        ),
        ("model=llama3-8b cluster=rtx5090", "flash2 cudnn flex"),
        ("model=deepseek-v3 cluster=b200 framework=generic", "flash2 flash4 cudnn flex"),
        ("model=deepseek-v3 cluster=b200", "flash2 cudnn flex"),
        ("model=gpt-oss-20b cluster=h100 framework=generic", "flash4 cudnn flex"),
        ("model=gpt-oss-20b cluster=h100", "flex"),
        (f"model=llama3-8b cluster=mi300x {WINDOW}", "flex"),
        ("model=llama3-8b cluster=a100-80gb job.lengths=600,2048", "flash2"),
        ("model=llama3-8b cluster=a100-80gb job.lengths=600,2048 job.packing=true", "flash2 flex"),
    ],
)
def test_the_legal_kernels(words, expected):
    assert named_kernels(words) == expected


@pytest.mark.parametrize("device", ["t4", "l40s", "h100", "b300", "rtx5090"])
def test_an_unstated_generation_is_taken_from_the_formats(device):
    cluster = problem_of(f"model=tiny cluster={device}").cluster
    unstated = cluster.with_rates({"compute_capability": None})
    assert generation_of(unstated) == int(cluster.compute_capability)


def test_a_device_of_unstated_capability_is_told_how_to_state_it():
    problem = problem_of("model=tiny cluster=a100-80gb")
    unstated = replace(problem, cluster=replace(problem.cluster, compute_capability=None))
    assert "state cluster.compute_capability" in why_unsuited(unstated, "flash3")
    assert "compute_capability" not in why_unsuited(problem, "flash3")


def test_a_capability_without_its_point_is_refused():
    with pytest.raises(BadInput, match=r"write 8\.6"):
        problem_of("model=tiny cluster=h100 cluster.compute_capability=90")


def test_auto_on_a_cpu_keeps_its_released_recipes():
    assert searched("cluster=cpu recipe.attention_kernel=auto", for_trials=True) == {
        "flash",
        "math",
    }


def test_auto_tries_no_kernel_under_two_names():
    in_torch = searched("cluster=a100-80gb recipe.attention_kernel=auto", for_trials=True)
    assert in_torch == {"flash", "cudnn", "flex", "math"}
    in_engine = searched("cluster=h100 framework=automodel recipe.attention_kernel=auto")
    assert {"flash", "flash2"} <= in_engine
    assert "cudnn" not in in_engine
    in_torchtitan = searched("cluster=h100 framework=torchtitan recipe.attention_kernel=auto")
    assert in_torchtitan == {"flash3", "flex"}


def test_auto_tries_flash2_where_torchs_own_choice_is_cudnn():
    kernels = searched("cluster=h100 recipe.attention_kernel=auto", for_trials=True)
    assert kernels == {"flash", *NAMED_KERNELS, "math"}


def test_only_flex_takes_fp32():
    words = "cluster=h100 recipe.precision=fp32 recipe.attention_kernel="
    assert searched(f"{words}auto", for_trials=True) == {"flash", "flex", "math"}
    with pytest.raises(BadInput, match="attention_kernel=flash3 takes only 16-bit inputs"):
        searched(f"{words}flash3")


def test_this_pythons_packages_are_read_from_their_metadata(tmp_path, monkeypatch):
    folder = tmp_path / "flash_attn_4-4.0.0b43.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: flash-attn-4\nVersion: 4.0.0b43\n")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert host.attention_packages() == ("flash-attn-4",)
