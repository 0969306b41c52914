"""What every block must declare, and what stacks and passes work out from that."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST
from autotune.workload.kernels import Matmuls
from autotune.workload.passes import ADAPTER_TRAINING, FULL_TRAINING, Pass, Workload
from autotune.workload.shard import Shard
from support.requests import problem_of

MODELS = ("llama3-8b", "gpt2", "deepseek-v3", "gpt-oss-20b", "qwen3-30b-a3b")
FORWARD_ONLY = Pass(has_backward=False, trains_weights=False)


def stack_of(name):
    return problem_of(f"model={name} cluster=h100").model.stack


def blocks_of(name):
    return {block for layer in stack_of(name).layer_counts for block in layer.blocks}


def saved_elements(block, **fields):
    saved = block.saved(Shard(tokens=1024, seq_len=1024, **fields))
    return sum(np.where(tensor.when, tensor.elements, 0) for tensor in saved)


@pytest.mark.parametrize("name", MODELS)
def test_a_blocks_matmuls_use_the_weights_that_it_calls_active(name):
    for block in blocks_of(name):
        kernels = block.kernels(Shard(tokens=1, seq_len=1))
        multiplied = sum(
            kernel.tokens * (kernel.experts or 1) * matrix.elements
            for kernel in kernels
            if isinstance(kernel, Matmuls)
            for matrix in kernel.matrices.values()
        )
        assert multiplied == pytest.approx(block.active_weights, rel=0.01), block


@pytest.mark.parametrize("name", MODELS)
def test_a_block_answers_for_many_recipes_as_it_does_for_each(name):
    for block in blocks_of(name):
        together = saved_elements(block, tp=np.array([1, 2]), sequence_shards=np.array([1, 2]))
        apart = [saved_elements(block, tp=tp, sequence_shards=tp) for tp in (1, 2)]
        assert together == pytest.approx(apart), block


def test_equal_layers_are_one_kind():
    assert list(stack_of("llama3-8b").layer_counts.values()) == [32]
    assert list(stack_of("deepseek-v3").layer_counts.values()) == [3, 58]
    assert list(stack_of("gpt-oss-20b").layer_counts.values()) == [12, 12]


def test_each_pass_has_the_flops_of_the_palm_paper():
    stack, seq_len = stack_of("llama3-8b"), 8192
    weights = 32 * 218_103_808 + 128256 * 4096
    attention = 4 * 32 * 4096 * seq_len
    assert FULL_TRAINING.flops_per_token(stack, seq_len) == 6 * weights + 3 * attention
    assert ADAPTER_TRAINING.flops_per_token(stack, seq_len) == 4 * weights + 3 * attention
    assert FORWARD_ONLY.flops_per_token(stack, seq_len) == 2 * weights + attention


@dataclass(frozen=True, kw_only=True)
class ProblemWithAReferencePass(Problem):
    @property
    def workload(self):
        return Workload(self.model.stack, (FULL_TRAINING, FORWARD_ONLY))


def test_a_forward_only_pass_adds_a_third_to_the_time_and_no_activations():
    problem = problem_of("model=llama3-8b cluster=h100")
    recipes = Recipes.of([replace(SIMPLEST, zero=3)])
    one = estimate_recipes(problem, recipes)
    two = estimate_recipes(ProblemWithAReferencePass(**vars(problem)), recipes)
    assert two.step_time_s / one.step_time_s == pytest.approx(4 / 3, rel=0.05)
    assert two.allocated_bytes == one.allocated_bytes
