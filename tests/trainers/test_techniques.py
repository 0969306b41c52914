"""Techniques and memory strategies train as one process: alone, in pairs and drawn at random."""

import random
from dataclasses import replace

import pytest

from autotune.schema.recipe import Recipe
from support.grids import PARITY, mixable_techniques, technique_pair_case
from support.pairwise import seeds
from support.parity import assert_trains_as_one_process, drawn_recipe, legal_recipe, parity_problem
from support.problems import DEEP_MODELS, DEEPSEEK, GPT_OSS, MODELS

heavy = pytest.mark.heavy

FIVE_TECHNIQUES = {"tp": 2, "pp": 2, "ep": 2, "zero": 3, "recompute": "full"}


@pytest.mark.parametrize("case", PARITY.params())
def test_a_mix_equals_one_process(ranks, case):
    assert_trains_as_one_process(ranks, *PARITY.run_of(case))


def test_only_these_pairs_are_refused_on_four_ranks():
    refused = {
        "+".join(pair)
        for pair in mixable_techniques()
        if technique_pair_case(pair) not in PARITY.full
    }
    too_few_ranks = {
        f"{split}+hpz" for split in ("tp", "sp", "gpipe", "1f1b", "interleaved", "zero_bubble")
    }
    of_zero_bubble = {f"zero_bubble+{other}" for other in ("selective", "full", "compile")}
    assert refused == too_few_ranks | of_zero_bubble


@heavy
@pytest.mark.parametrize(
    "fields",
    [
        {"tp": 2, "sequence_parallel": True, "pp": 2, "vpp": 2, "zero": 3},
        {"tp": 2, "cp": 2, "pp": 2, "ep": 4, "zero": 1, "micro_batch": 4},
        FIVE_TECHNIQUES,
        # Eight ranks compile for minutes, and the covering set has compile beside each of the five.
        pytest.param(FIVE_TECHNIQUES | {"compile": True}, marks=pytest.mark.exhaustive),
        {"cp": 2, "ep": 2, "zero": 3, "secondary_shard_group": 4},
        {"ep": 2, "zero": 3, "shard_group": 4, "secondary_shard_group": 2},
    ],
    ids=str,
)
def test_a_mix_on_eight_ranks_equals_one_process(ranks, fields):
    problem = parity_problem(GPT_OSS, 8, global_batch=16)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.parametrize("seed", seeds(quick=0, heavy=4, exhaustive=60))
def test_any_legal_recipe_equals_one_process(ranks, seed):
    generator = random.Random(seed)
    model = generator.choice([*DEEP_MODELS.values(), MODELS["qwen"]])
    problem = parity_problem(model, generator.choice([2, 3, 4, 4, 4]), global_batch=12)
    grad_clip = generator.choice([None, problem.job.grad_clip])
    problem = replace(problem, job=replace(problem.job, grad_clip=grad_clip))
    # Another optimizer, or no master weights, would change what is learned.
    at_default = ("compile", "optimizer", "master_weights")
    if model == DEEP_MODELS["olmo"] and grad_clip is None:
        # Unclipped, its BF16 gradient norm is 24% from fp32's by step three, even in one process.
        at_default += ("precision",)
    recipe = drawn_recipe(problem, generator, at_default)
    assert_trains_as_one_process(ranks, problem, recipe)


@pytest.mark.parametrize(
    "fields", [{"ep": 2}, pytest.param({"tp": 2, "recompute": "full"}, marks=heavy)], ids=str
)
def test_a_router_left_to_itself_equals_one_process(ranks, fields):
    problem = parity_problem(DEEPSEEK, 2, expert_imbalance=None)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.parametrize("micro_batch", [4, 8])
def test_1f1b_with_fewer_micro_batches_than_stages_equals_one_process(ranks, micro_batch):
    problem = parity_problem(GPT_OSS, 4)
    assert_trains_as_one_process(ranks, problem, Recipe(pp=4, micro_batch=micro_batch))


def test_a_rank_whose_experts_get_no_token_equals_one_process(ranks):
    problem = parity_problem(replace(DEEPSEEK, experts_per_token=1), 2, expert_imbalance=8)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, {"ep": 2}))


@pytest.mark.parametrize(
    "fields", [{"ep": 2, "zero": 3}, {"tp": 2}, {"pp": 2, "recompute": "selective"}], ids=str
)
def test_token_rounding_equals_one_process_that_rounds(ranks, fields):
    problem = parity_problem(replace(GPT_OSS, layers=2), 2, seq_len=272, global_batch=4)
    assert_trains_as_one_process(
        ranks, problem, legal_recipe(problem, {"token_rounding": True, **fields})
    )
