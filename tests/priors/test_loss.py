"""Each loss kernel has its own memory and time. scripts/benchmark_loss.py measures the sizes."""

from dataclasses import replace

import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.schema.recipe import SIMPLEST
from autotune.schema.units import GIB, MIB
from support.requests import problem_of

LLAMA = "model=llama3-8b cluster=h100 job.seq_len=8192"
VOCAB, HIDDEN = 128256, 4096
FUSED = {"fused_loss": True}
CHUNKED = {"loss_kernel": "chunked", "fused_loss": True}


def loss_of(words, *recipes):
    recipes = [replace(SIMPLEST, precision="bf16", **fields) for fields in recipes]
    return Layouts(problem_of(f"{LLAMA} {words}"), Recipes.of(recipes)).loss


@pytest.mark.parametrize(
    ("words", "fields", "bytes_per_logit"),
    [
        ("framework=torchtitan", {}, 12),
        ("framework=torchtitan", {"tp": 2}, 16),
        # An eighth of the logits, and the gradients of the head's matrix and of its input.
        ("framework=torchtitan", FUSED, 14 / 8 + 2 + 4 * HIDDEN / VOCAB),
        ("framework=torchtitan", CHUNKED, 14 / 8 + 2 + 4 * HIDDEN / VOCAB),
        ("framework=megatron", {}, 6),
        ("framework=megatron", FUSED, 6),
        ("framework=megatron framework.loss_kernel=overwrite", FUSED, 2),
        ("framework=megatron", {"loss_kernel": "fp32"}, 12),
        ("framework=transformers", {"loss_kernel": "bf16"}, 6),
        ("framework=transformers", {"loss_kernel": "in_place"}, 8),
        ("framework=megatron", {"loss_kernel": "in_place"}, 6),
        ("framework=megatron", {"loss_kernel": "in_place", **FUSED}, 2),
    ],
)
def test_each_loss_holds_its_own_bytes_for_a_logit(words, fields, bytes_per_logit):
    assert loss_of(words, fields).bytes_per_logit == pytest.approx(bytes_per_logit)


@pytest.mark.parametrize("fields", [FUSED, CHUNKED])
def test_ligers_chunk_is_about_as_large_as_the_heads_input(fields):
    loss = loss_of("framework=transformers job.adapter=lora", fields)
    chunk_bytes, input_gradient_bytes = 256 * VOCAB * 2, 8192 * HIDDEN * 2
    held_bytes = loss.bytes_per_logit * 8192 * VOCAB
    assert held_bytes == pytest.approx(chunk_bytes + input_gradient_bytes)


def test_liger_holds_the_gradient_of_a_trained_head_in_forward():
    pure_bf16 = {"master_weights": False, **FUSED}
    trained = loss_of("framework=transformers", pure_bf16).bytes_per_logit
    frozen = loss_of("framework=transformers job.adapter=lora", pure_bf16).bytes_per_logit
    assert (trained - frozen) * 8192 * VOCAB == pytest.approx(2 * VOCAB * HIDDEN)


def test_a_fused_loss_stays_small_on_a_long_sequence():
    def held_bytes(framework):
        loss = loss_of(f"framework={framework} job.seq_len=128k", {"zero": 3, **FUSED})
        return loss.bytes_per_logit * loss.tokens * VOCAB

    assert held_bytes("trl") == pytest.approx(256 * MIB)
    assert held_bytes("transformers") < 4 * GIB


@pytest.mark.parametrize(
    ("kernel", "recomputed_s"),
    [("chunked", 0.5), ("tiled", 0.5), ("chunked_backward", 0), ("liger", 0), ("in_place", 0)],
)
def test_only_some_fused_losses_multiply_by_the_head_again(kernel, recomputed_s):
    loss = loss_of(f"framework=generic framework.loss_kernel={kernel}", FUSED)
    assert loss.cost(1e12, head_forward_s=0.5).get("recompute", 0) == recomputed_s


def test_recipes_with_different_kernels_cost_together_what_they_cost_alone():
    recipes = [{}, FUSED, CHUNKED, {"loss_kernel": "bf16"}, {"loss_kernel": "in_place"}]
    together = loss_of("framework=megatron", *recipes)
    alone = [loss_of("framework=megatron", fields) for fields in recipes]
    assert list(together.bytes_per_logit) == [loss.bytes_per_logit for loss in alone]
    seconds = [loss.cost(1e12, 0.5)["memory_bound"] for loss in alone]
    assert list(together.cost(1e12, 0.5)["memory_bound"]) == seconds
    assert len(set(seconds)) == 4  # Megatron's unfused loss is the one that works in place


def test_gathered_logits_are_whole_on_every_tp_rank():
    sharded = loss_of("framework=megatron", {"tp": 2})
    gathered = loss_of("framework=megatron framework.shards_logits=false", {"tp": 2})
    assert gathered.bytes_per_logit == 2 * sharded.bytes_per_logit
    assert (sharded.gathered_bytes, gathered.gathered_bytes) == (0, 8192 * VOCAB * 2)
