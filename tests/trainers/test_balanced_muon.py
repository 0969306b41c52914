"""Balanced Muon trains as unbalanced Muon does, and each rank does the work that the prior says."""

import random
from dataclasses import replace

import pytest
import torch

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.matrix_owners import busiest_rank
from autotune.priors.pipeline import stage_at
from autotune.trainers.matrix_owners import pieces_by_rank
from support.muon import newton_schulz_flops_by_rank
from support.pairwise import seeds
from support.parity import (
    assert_trains_as_one_process,
    curve,
    drawn_recipe,
    legal_recipe,
    parity_problem,
)
from support.problems import DEEPSEEK, QWEN, make_run

BALANCED = {"optimizer": "muon", "balanced_muon": True}
MODELS = {
    "dense": QWEN,
    "experts": DEEPSEEK,
    # Its shards end inside an expert, and one matrix has fewer rows than there are ranks.
    "ragged": replace(
        DEEPSEEK,
        layers=2,
        experts=3,
        expert_groups=1,
        expert_groups_per_token=1,
        ffn_hidden=37,
        q_lora_rank=3,
    ),
}


def case(model, devices, *marks, **fields):
    name = "-".join([model, str(devices), *(f"{key}={value}" for key, value in fields.items())])
    return pytest.param(MODELS[model], devices, fields, id=name, marks=marks)


heavy, exhaustive = pytest.mark.heavy, pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("model", "devices", "fields"),
    [
        case("dense", 2, zero=3),
        case("experts", 2, heavy, zero=0),
        case("ragged", 4, heavy, zero=3),
        case("experts", 4, heavy, zero=1, ep=2),
        case("dense", 4, heavy, zero=2, shard_group=2, cp=2),
        case("experts", 4, heavy, zero=3, pp=2),
        case("experts", 4, heavy, exhaustive, zero=3, ep=2),
        case("experts", 4, heavy, exhaustive, zero=3, ep=2, shard_group=2),
        case("experts", 4, heavy, exhaustive, zero=0, ep=4),
        case("experts", 4, heavy, exhaustive, zero=1, pp=2, vpp=2, pp_schedule="interleaved"),
        case("ragged", 4, heavy, exhaustive, zero=1, shard_group=2),
        case("dense", 4, heavy, exhaustive, zero=3, secondary_shard_group=2),
        case("dense", 2, heavy, exhaustive, zero=3, precision="bf16"),
        case("dense", 2, heavy, exhaustive, zero=0, precision="bf16"),
        case("dense", 1, heavy, exhaustive, zero=0),
        case("dense", 1, heavy, exhaustive, zero=3),
    ],
)
def test_a_layout_trains_as_one_process(ranks, model, devices, fields):
    problem = parity_problem(model, devices)
    assert_trains_as_one_process(ranks, problem, legal_recipe(problem, BALANCED | fields))


@pytest.mark.parametrize("seed", seeds(quick=0, heavy=0, exhaustive=8))
def test_any_legal_recipe_trains_as_one_process(ranks, seed):
    generator = random.Random(seed)
    problem = parity_problem(generator.choice(list(MODELS.values())), 4)
    recipe = drawn_recipe(problem, generator, ("compile", "precision"), **BALANCED)
    assert_trains_as_one_process(ranks, problem, recipe)


@heavy
def test_the_losses_are_those_of_unbalanced_muon(ranks):
    problem, fields = parity_problem(QWEN, 2), {"zero": 3, "micro_batch": 4}
    losses, _ = curve(ranks, problem, optimizer="muon", **fields)
    assert curve(ranks, problem, **BALANCED, **fields)[0] == pytest.approx(losses, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "devices", "fields"),
    [
        case("dense", 2, zero=3, balanced_muon=True),
        case("ragged", 4, heavy, zero=0, balanced_muon=True),
        case("ragged", 4, heavy, zero=1),
        case("experts", 4, heavy, zero=3, ep=2, balanced_muon=True),
        case("experts", 4, heavy, exhaustive, zero=3, shard_group=2, balanced_muon=True),
        case("dense", 2, heavy, exhaustive, zero=3),
    ],
)
def test_the_busiest_rank_does_the_flops_that_the_prior_says(ranks, model, devices, fields):
    problem = parity_problem(model, devices)
    recipe = legal_recipe(problem, {"optimizer": "muon", **fields})
    flops = newton_schulz_flops_by_rank(ranks, replace(make_run(problem), recipe=recipe))

    held = 0  # by torch's count of five steps on each m x n matrix
    for layer in problem.workload.stack.layers:
        for matrix in layer.matrices.values():
            m, n = sorted((matrix.inputs, matrix.outputs))
            held += max(1, matrix.copies // recipe.ep) * 5 * (4 * m * m * n + 2 * m**3)
    native = replace(problem.framework, model_code="native", casts_weights=True)
    busiest = busiest_rank(
        stage_at(Layouts(replace(problem, framework=native), Recipes.of([recipe])), 0)
    )
    assert max(flops) == pytest.approx(held * busiest.flops)
    if recipe.balanced_muon and recipe.ep == 1:
        assert sum(flops) == held * devices // (recipe.shard_group or devices)


@heavy
def test_ranks_without_a_matrix_only_send_and_receive(ranks):
    run = make_run(parity_problem(QWEN, 4))
    flops, errors = zip(*ranks.events(run, "support.muon.step_one_matrix"), strict=True)
    assert flops == (5 * (4 * 5 * 5 * 8 + 2 * 5**3), 0, 0, 0)
    assert max(errors) < 1e-6


def stacks(layers, experts):
    return {torch.nn.Parameter(torch.empty(experts * 4, 6)): experts for _ in range(layers)}


def test_sharded_experts_go_to_the_rank_that_holds_them():
    owned = pieces_by_rank(stacks(layers=3, experts=8), 4, balanced=True, sharded=True)
    for rank, pieces in enumerate(owned):
        assert [(piece.rows, piece.stacked) for piece in pieces] == [
            (slice(8 * rank, 8 * rank + 8), 2)
        ] * 3


def test_only_a_balanced_deal_takes_a_stack_apart():
    def matrices_by_rank(balanced):
        owned = pieces_by_rank(stacks(layers=1, experts=3), 4, balanced=balanced)
        return [sum(piece.stacked for piece in pieces) for pieces in owned]

    assert matrices_by_rank(balanced=False) == [3, 0, 0, 0]
    assert matrices_by_rank(balanced=True) == [1, 1, 1, 0]
