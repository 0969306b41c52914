"""No export writes a model as a simpler one, and the built-in trainer trains none as one."""

from dataclasses import replace

import pytest

from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.targets import target_named
from support.requests import request_of

JOB = "cluster=h100 framework=megatron"
PARTS = {
    "model=nemotron-h-56b": "Mamba-2 blocks",
    "model=qwen3.5-27b": "gated DeltaNet blocks",
    "model=llama3-8b model.layers=2 model.layer_pattern=C-*-": "short convolutions",
    "model=llama3-8b model.layers=2 model.layer_pattern=**--": "model.layer_pattern",
    "model=llama3-8b model.attention_gate=true": "model.attention_gate",
    "model=llama3-8b model.v_head_dim=64": "model.v_head_dim",
    "model=llama3-8b model.rope_share=0.5": "model.rope_share=0.5",
    "model=llama3-8b model.activation=relu2": "model.activation=relu2",
    "model=llama3-8b model.mtp_layers=1": "model.mtp_layers",
    "model=deepseek-v3 model.shared_expert_gate=true": "model.shared_expert_gate",
    "model=qwen3-30b-a3b model.moe_latent=512": "model.moe_latent",
    "model=deepseek-v3.2": "model.index_topk",
}
BEYOND_MEGATRON = (
    "short convolutions",
    "model.v_head_dim",
    "model.activation=relu2",
    "model.index_topk",
)


@pytest.mark.parametrize(("words", "part"), PARTS.items())
def test_a_part_is_named_wherever_it_cannot_be_built(words, part):
    problem = request_of(f"{words} {JOB}").problem

    def refusal(target):
        return " ".join(target_named(target).inexpressible(problem))

    assert part in " ".join(untrainable(problem))
    assert part in refusal("native")
    assert not refusal("torchtitan") if "qwen3.5" in words else part in refusal("torchtitan")
    assert part in refusal("megatron") if part in BEYOND_MEGATRON else not refusal("megatron")
    assert refusal("deepspeed") == ""
    # Transformers has a class for all but multi-token prediction.
    assert (
        part in refusal("transformers") if problem.model.mtp_layers else not refusal("transformers")
    )


def test_only_a_script_that_builds_the_model_takes_another_architecture_or_images():
    problem = request_of(f"model=llama3-8b {JOB}").problem
    model = replace(problem.model, architecture="Other")
    problem = replace(problem, model=model, job=replace(problem.job, image_tokens=256))
    parts = ["job.image_tokens=256", "model.architecture=Other"]
    for target in ("native", "megatron", "torchtitan"):
        assert target_named(target).inexpressible(problem) == parts
    for target in ("transformers", "deepspeed"):
        assert target_named(target).inexpressible(problem) == []
