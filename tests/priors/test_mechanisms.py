"""Each mechanism of a framework's profile, alone."""

from dataclasses import replace

import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.mechanisms.context_parallel import CONTEXT_PARALLEL
from autotune.priors.mechanisms.pipeline_runtime import PIPELINE_RUNTIMES
from autotune.priors.mechanisms.sharding import SHARDINGS
from autotune.priors.pipeline import stage_at
from autotune.schema.recipe import SIMPLEST
from support.requests import explained, memory_of, problem_of

LLAMA = "model=llama3-8b cluster=h100 job.seq_len=8192"


def layouts_of(words, **fields):
    return Layouts(problem_of(words), Recipes.of([replace(SIMPLEST, precision="bf16", **fields)]))


@pytest.mark.parametrize(
    ("sharding", "tied", "stays"),
    [("generic", False, True), ("fsdp2", False, False), ("fsdp2", True, True)],
)
def test_fsdp2_frees_an_untied_embedding_while_the_layers_run(sharding, tied, stays):
    layouts = layouts_of(f"{LLAMA} model.tied_embeddings={tied}", zero=3)
    size_bytes = SHARDINGS[sharding](layouts).embedding_copy_in_layers_bytes(stage_at(layouts, 0))
    assert size_bytes == (2 * 128256 * 4096 if stays else 0)


def test_torchs_schedules_count_micro_batches_by_the_size_of_each_chunk():
    def most(runtime, sizes):
        return PIPELINE_RUNTIMES[runtime].in_flight("interleaved", 4, 0, sizes).most

    assert most("torch", [4, 4]) == most("generic", [4, 4]) == 5.5
    # With 11 chunk passes in flight, eight can be those of the larger chunk.
    assert most("torch", [6, 2]) == (8 * 6 + 3 * 2) / 8


def test_an_all_to_all_repeats_the_key_heads_that_cp_does_not_divide():
    assert CONTEXT_PARALLEL["all_to_all"].kv_copies(8, 2) == 4
    assert CONTEXT_PARALLEL["ring"].kv_copies(8, 2) == 1


def test_torchtitan_has_the_receive_buffers_of_torchs_pipelines():
    def buffers(global_batch):
        words = f"{LLAMA} framework=torchtitan recipe.pp=8 job.global_batch={global_batch}"
        return explained(words).account.stages[3].memory_bytes["buffers"]

    # Each further micro-batch has a buffer for an activation and one for a gradient.
    assert buffers(48) - buffers(32) == 16 * 2 * (8192 * 4096 * 2)


@pytest.mark.parametrize("framework", ["native", "megatron", "torchtitan"])
def test_a_profiles_name_changes_no_figure(framework):
    words = f"{LLAMA} framework={framework} recipe.pp=2 recipe.tp=2 recipe.fused_loss=true"
    renamed = f"{words} framework.name=ours"
    assert memory_of(renamed) == memory_of(words)
    assert explained(renamed).account.time_s == explained(words).account.time_s
