"""Number formats are still applied under every layout, and they train as on one process."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from autotune.frameworks.legality import completed
from autotune.schema.lossy_choices import choice_of
from autotune.schema.quantised import matrices, passed_over
from autotune.schema.recipe import LOW_PRECISIONS, Recipe
from autotune.trainers.model import Layer
from autotune.trainers.precision.widened import widened_if_lacking
from support import spies
from support.grids import FORMATS, emulating
from support.pairwise import seeds
from support.parity import curve, drawn_recipe, legal_recipe
from support.problems import ALIGNED_MODELS, DEEP_MODELS, MODELS, make_problem, make_run

heavy = pytest.mark.heavy

STEPS = 4


@cache
def on_one_process(ranks, model, choice):
    return curve(ranks, emulating(model, 1), **vars(replace(choice, micro_batch=2)))


def multiplications(problem, recipe):
    """Return one pass's multiplications by quantised matrices, over all steps and ranks."""
    model = problem.model
    total = 0
    kept = passed_over(problem, recipe.tp, recipe.ep, recipe.precision, recipe.scaling)
    for number in range(model.layers - recipe.bf16_last_layers):
        is_sparse = bool(model.experts) and number >= model.dense_layers
        for name, matrix in matrices(model).items():
            of_sparse_layers = name.startswith(("experts", "mlp.shared"))
            is_in_layer = name.startswith("attention") or of_sparse_layers == is_sparse
            if name in kept or not is_in_layer:
                continue
            copies = model.experts_per_token * (model.mlp_inputs + 1) if name == "experts" else 1
            if matrix.split == "none":
                copies *= recipe.tp
            total += matrix.elements * copies
    return total * problem.job.tokens_per_step * STEPS


def assert_composes(ranks, problem, recipe):
    """Assert that the recipe quantises every matmul that it should, and trains as one process."""
    devices = range(problem.cluster.devices)
    for rank in devices:
        ranks.call(spies.count_quantised_matmuls, rank)
    losses, norms = curve(ranks, problem, **vars(recipe))
    counted = Counter()
    for rank in devices:
        counted += ranks.call(spies.quantised_multiplications, rank)

    per_pass = multiplications(problem, recipe) if recipe.precision in LOW_PRECISIONS else 0
    assert counted["input_gradient"] == counted["weight_gradient"] == per_pass, recipe
    repeats_projections = recipe.recompute not in ("none", "attention")
    if repeats_projections and per_pass:
        assert per_pass < counted["output"] <= 2 * per_pass, recipe
    else:
        assert counted["output"] == per_pass, recipe

    expected_losses, expected_norms = on_one_process(ranks, problem.model, choice_of(recipe))
    assert expected_losses[-1] < expected_losses[0] - 0.05
    # Scales go by a rank's own tensors, and one changed bit of an input can move it a whole step of
    # a narrow grid.
    loss_error, norm_error = (0.06, 0.15) if "fp4" in recipe.precision else (0.015, 0.04)
    assert losses == pytest.approx(expected_losses, abs=loss_error), recipe
    assert norms == pytest.approx(expected_norms, rel=norm_error), recipe


@pytest.mark.parametrize("case", FORMATS.params())
def test_a_choice_composes_with_a_layout(ranks, case):
    assert_composes(ranks, *FORMATS.run_of(case))


@heavy
@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (
            "gpt2",
            {"precision": "mxfp8", "tp": 2, "sequence_parallel": True, "recompute": "selective"},
        ),
        ("deepseek", {"precision": "nvfp4", "zero": 3}),
    ],
    ids=str,
)
def test_a_format_composes_with_compile(ranks, model, fields):
    problem = emulating(ALIGNED_MODELS[model], 2)
    assert_composes(ranks, problem, legal_recipe(problem, {"compile": True, **fields}))


@pytest.mark.parametrize("seed", seeds(quick=0, heavy=6, exhaustive=30))
def test_any_legal_recipe_of_any_format_composes(ranks, seed):
    generator = random.Random(seed)
    problem = emulating(generator.choice(list(ALIGNED_MODELS.values())), 4)
    assert_composes(ranks, problem, drawn_recipe(problem, generator))


def test_the_last_layers_and_misaligned_matrices_stay_in_bf16(ranks):
    problem = emulating(replace(ALIGNED_MODELS["gpt2"], ffn_hidden=96), 2)
    recipe = legal_recipe(problem, {"precision": "mxfp8", "tp": 2, "bf16_last_layers": 1})
    assert list(passed_over(problem, 2, 1, "mxfp8", None)) == ["mlp.up", "mlp.down"]
    assert multiplications(problem, recipe) == 4 * 128 * 256 * problem.job.tokens_per_step * STEPS
    assert_composes(ranks, problem, recipe)


@pytest.mark.parametrize("model", [*MODELS.values(), *DEEP_MODELS.values()])
def test_the_rules_name_every_matrix_of_the_trainers_layers(model):
    found = {}
    for number in range(model.layers):
        for path, module in Layer(model, number).named_modules():
            if isinstance(module, nn.Linear) and "router" not in path:
                found[path.removesuffix(".0")] = module.in_features, module.out_features
    assert found == {
        name: (matrix.inputs, matrix.outputs)
        for name, matrix in matrices(model).items()
        if name != "experts"
    }


@pytest.mark.parametrize("layout", [{"zero": 3}, pytest.param({"pp": 2}, marks=heavy)], ids=str)
def test_fp16_halves_its_scale_until_nothing_overflows_and_loses_no_step(ranks, layout):
    problem = emulating(MODELS["llama"], 2)
    for rank in (0, 1):
        ranks.call(spies.begin_next_run_with_too_large_a_loss_scale, rank)
    losses, norms = curve(ranks, problem, precision="fp16", micro_batch=2, **layout)
    scales = {ranks.call(spies.last_loss_scale, rank) for rank in (0, 1)}
    assert len(scales) == 1
    assert 2**10 < scales.pop() < 2**24
    expected_losses, expected_norms = on_one_process(ranks, problem.model, Recipe())
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert norms == pytest.approx(expected_norms, rel=5e-3)


def test_fp16_that_no_scale_can_save_is_rejected(ranks):
    problem = replace(make_problem(devices=1, learning_rate=1e6), emulate=True)
    outcome = ranks.train(make_run(problem, precision="fp16", micro_batch=8))
    assert outcome.status == "rejected" and "nan" in outcome.message


@heavy
def test_a_loss_scale_keeps_the_gradients_that_fp16_would_flush(ranks):
    """Each of many micro-batches has a small share of the loss, and so a small gradient."""
    model = replace(MODELS["llama"], vocab=4096)
    problem = replace(make_problem(model, devices=1, seq_len=512, global_batch=32), emulate=True)

    def first_norm(precision):
        outcome = ranks.train(make_run(problem, steps=3, precision=precision, micro_batch=8))
        return outcome.steps[0].grad_norm

    exact, scaled = first_norm("fp32"), first_norm("fp16")
    ranks.call(spies.begin_next_run_with_no_loss_scale)
    assert abs(scaled - exact) < abs(first_norm("fp16") - exact) / 5


def test_16_bit_gradients_are_reduced_in_16_bits(ranks):
    problem = emulating(MODELS["llama"], 2)
    for grad_dtype, expected in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        ranks.call(spies.note_reduced_dtypes)
        curve(ranks, problem, precision="bf16", grad_dtype=grad_dtype)
        assert ranks.call(spies.reduced_dtypes) == {expected}


@heavy
@pytest.mark.parametrize(
    ("fields", "saved_bytes"),
    [({"optimizer": "adamw8bit"}, 6), ({"master_weights": False}, 8)],
    ids=str,
)
def test_smaller_state_saves_its_bytes_of_each_parameter(ranks, fields, saved_bytes):
    model = replace(MODELS["llama"], layers=8, hidden=256, head_dim=32, ffn_hidden=512)
    problem = make_problem(model, devices=1, global_batch=1)

    def peak_bytes(**changes):
        recipe = completed(problem, {"precision": "bf16", **changes})
        return ranks.last_warm_up_step(make_run(problem, **vars(recipe))).peak_bytes

    saving_bytes = peak_bytes() - peak_bytes(**fields)
    assert saving_bytes / model.parameters == pytest.approx(saved_bytes, abs=0.7)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_cpu_without_16_bits_rounds_an_fp32_result_once(precision):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    cluster = make_problem().cluster
    x = torch.randn(2, 2, 64, 32).to(dtype)
    weight = torch.randn(48, 32).to(dtype)
    bias = torch.randn(48).to(dtype)
    ends = torch.tensor([100, 256], dtype=torch.int32)
    operations = [
        lambda x, weight, bias: x @ weight.T,
        nn.functional.linear,
        lambda x, *_: x @ x.mT,
        lambda x, weight, _: nn.functional.grouped_mm(
            x.flatten(0, 2), weight.T.expand(2, -1, -1).clone(), offs=ends
        ),
        lambda x, *_: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ]
    torchs_own = operations[-1](x)
    with widened_if_lacking(Recipe(precision=precision), replace(cluster, formats=("fp32",))):
        for operation in operations:
            in_fp32 = operation(x.float(), weight.float(), bias.float())
            assert torch.equal(operation(x, weight, bias), in_fp32.to(dtype))
        assert not torch.equal(operations[-1](x), torchs_own)
    assert torch.equal(operations[-1](x), torchs_own)
