"""The terms of a stage's peak, each alone, for Llama 3 8B on eight H100s."""

from dataclasses import replace

import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.memory.allocator import capacity_bytes
from autotune.priors.memory.gathered import GatheredWeights
from autotune.priors.memory.gradient_buffers import GradientBuffers
from autotune.priors.memory.micro_batch import MicroBatchPhases
from autotune.priors.memory.state import State
from autotune.priors.pipeline import stage_at
from autotune.schema.recipe import SIMPLEST
from autotune.schema.units import GIB
from support.requests import problem_of

SEQ_LEN, HIDDEN, VOCAB = 4096, 4096, 128256
LAYER = 218_112_000
EMBEDDING = VOCAB * HIDDEN


def stage_of(global_batch=8, **fields):
    words = f"model=llama3-8b cluster=h100 job.seq_len={SEQ_LEN} job.global_batch={global_batch}"
    return stage_at(
        Layouts(problem_of(words), Recipes.of([replace(SIMPLEST, precision="bf16", **fields)])), 0
    )


def gathered_of(stage):
    return GatheredWeights(stage, State(stage))


def phases_of(stage):
    held = StageActivations(stage, Activations(stage.layouts))
    return MicroBatchPhases(held, State(stage), gathered_of(stage), is_last=True)


def test_zero_3_gathers_a_window_of_layers_and_zero_2_all_of_them():
    assert gathered_of(stage_of(zero=3)).in_layers(2) == 2 * 2 * LAYER
    assert gathered_of(stage_of(zero=3)).at_head() == 2 * (EMBEDDING + LAYER)
    assert gathered_of(stage_of(zero=2)).in_layers(2) == 2 * (32 * LAYER + 2 * EMBEDDING)


@pytest.mark.parametrize(
    ("zero", "is_last", "bytes_per_parameter"), [(3, False, 4), (0, True, 4), (0, False, 0)]
)
def test_replicas_copy_a_layers_gradients_only_in_the_last_micro_batch(
    zero, is_last, bytes_per_parameter
):
    stage = stage_of(global_batch=32, zero=zero)
    buffers = GradientBuffers(stage, State(stage), is_last=is_last)
    assert buffers.layer_reduction == bytes_per_parameter * LAYER


@pytest.mark.parametrize(("global_batch", "has_gradients"), [(8, False), (16, True)])
def test_gradients_lie_beside_the_loss_only_with_accumulation(global_batch, has_gradients):
    stage = stage_of(global_batch, zero=3)
    loss = phases_of(stage).loss()
    assert loss["logits"] == 12 * SEQ_LEN * VOCAB
    assert loss["gradients"] == (State(stage).gradients if has_gradients else 0)


def test_full_recompute_keeps_only_each_layers_input():
    stage = stage_of(recompute="full")
    held = StageActivations(stage, Activations(stage.layouts))
    assert held.one_micro_batch == 32 * 2 * SEQ_LEN * HIDDEN


def test_no_activation_is_left_when_the_embeddings_gradient_is_built():
    phase = phases_of(stage_of(zero=3)).backward_of_embedding()
    assert phase["activations"] == 0
    assert phase["buffers"] == 2 * EMBEDDING + 4 * LAYER


def test_each_process_group_takes_from_the_capacity():
    one, three = stage_of(), stage_of(tp=2, pp=2)
    lost = capacity_bytes(one.layouts, one.cluster) - capacity_bytes(three.layouts, three.cluster)
    assert lost == pytest.approx(0.8 * GIB)
