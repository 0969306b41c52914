"""Each technique, each legal pair, and recipes drawn from the whole legal space, against one process."""

import itertools
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from support.parity import TECHNIQUES, assert_trains_as_one_process, drawn_recipe, legal_recipe, parity_problem
from support.problems import DEEP_MODELS, DEEPSEEK, GPT_OSS, MODELS, OLMO

heavy = pytest.mark.heavy


def singles():
    for (model_name, model), (name, (devices, fields)) in itertools.product(DEEP_MODELS.items(), TECHNIQUES.items()):
        if model.experts or name != "ep":
            marks = [heavy] * (model is not DEEPSEEK or name == "compile")
            yield pytest.param(model, devices, fields, id=f"{model_name}-{name}", marks=marks)


def legal_pairs():
    """On a model with experts, or on a dense one if the pair is legal only there."""
    for (one, (_, first)), (other, (_, second)) in itertools.combinations(TECHNIQUES.items(), 2):
        for model in (DEEPSEEK, OLMO) if not first.keys() & second.keys() else ():
            with suppress(BadInput):
                problem = parity_problem(model, 4)
                yield pytest.param(problem, legal_recipe(problem, first | second), id=f"{one}+{other}")
                break


@pytest.mark.parametrize(("model", "devices", "fields"), list(singles()))
def test_a_technique_equals_one_process(ranks, model, devices, fields):
    problem = parity_problem(model, devices)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@heavy
@pytest.mark.parametrize(("problem", "recipe"), list(legal_pairs()))
def test_a_pair_equals_one_process(ranks, problem, recipe):
    assert_trains_as_one_process(ranks, problem, recipe)


def test_only_these_pairs_are_refused_on_four_ranks():
    pairs = itertools.combinations(TECHNIQUES, 2)
    mixable = {f"{one}+{other}" for one, other in pairs if not TECHNIQUES[one][1].keys() & TECHNIQUES[other][1].keys()}
    too_few_ranks = {f"{split}+hpz" for split in ("tp", "sp", "gpipe", "1f1b", "interleaved", "zero_bubble")}
    of_zero_bubble = {f"zero_bubble+{other}" for other in ("selective", "full", "compile")}
    assert mixable - {pair.id for pair in legal_pairs()} == too_few_ranks | of_zero_bubble


@heavy
@pytest.mark.parametrize(
    "fields",
    [
        {"tp": 2, "sequence_parallel": True, "pp": 2, "vpp": 2, "zero": 3},
        {"tp": 2, "cp": 2, "pp": 2, "ep": 4, "zero": 1},
        {"tp": 2, "pp": 2, "ep": 2, "zero": 3, "recompute": "full", "compile": True},
        {"cp": 2, "ep": 2, "zero": 3, "secondary_shard_group": 4},
        {"ep": 2, "zero": 3, "shard_group": 4, "secondary_shard_group": 2},
    ],
    ids=str,
)
def test_a_mix_on_eight_ranks_equals_one_process(ranks, fields):
    problem = parity_problem(GPT_OSS, 8, global_batch=16)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, fields))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=heavy) for seed in range(6, 60))])
def test_any_legal_recipe_equals_one_process(ranks, seed):
    generator = random.Random(seed)
    model = generator.choice([*DEEP_MODELS.values(), MODELS["qwen"]])
    problem = parity_problem(model, generator.choice([2, 3, 4, 4, 4]), global_batch=12)
    problem = replace(problem, job=replace(problem.job, grad_clip=generator.choice([None, problem.job.grad_clip])))
    recipe = drawn_recipe(problem, generator, plain=("compile", "optimizer", "master_weights"))  # those learn otherwise
    assert_trains_as_one_process(ranks, problem, recipe)


@pytest.mark.parametrize("fields", [{"ep": 2}, {"tp": 2, "recompute": "full"}], ids=str)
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


@pytest.mark.parametrize("fields", [{"ep": 2, "zero": 3}, {"tp": 2}, {"pp": 2, "recompute": "selective"}], ids=str)
def test_token_rounding_equals_one_process_that_rounds(ranks, fields):
    problem = parity_problem(replace(GPT_OSS, layers=2), 2, seq_len=272, global_batch=4)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, {"token_rounding": True, **fields}))
