"""The prior prices each field of a plug-in's `Cost`, in time and in memory."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.priors.account import account_of, speed_of_light_s
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.rates import achieved_rates, overheads
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Plugin
from autotune.schema.recipe import Recipe
from autotune.schema.technique import Cost
from support.requests import problem_of

LLAMA = "model=llama3-8b cluster=h100 cluster.devices=8 job.seq_len=4096 job.global_batch=16"
LAYERS, HIDDEN, WIDTH, TOKENS, MICRO_BATCHES = 32, 4096, 14336, 4096, 2
MLP_WEIGHTS = LAYERS * 3 * HIDDEN * WIDTH
ENDS = 2 * 128256 * HIDDEN
FORWARD_ONLY = {"has_backward": False, "optimizer_bytes_per_weight": 0}
SOURCE = """
from autotune.schema.technique import Cost, Technique

class Stated(Technique):
    name, lossy, matrices = {name!r}, True, {matrices!r}

    def is_emulated(self, problem):
        return {emulated}

    def cost(self, problem):
        return Cost(**{cost!r})
"""


def plugin_of(cost, name="stated", matrices=("mlp.*",), emulated=False):
    source = SOURCE.format(name=name, matrices=matrices, emulated=emulated, cost=cost)
    return Plugin(name=name, path=f"{name}.py", source=source)


def accounts(plugin, words=LLAMA, **fields):
    """Return the accounts of one recipe without the technique, and with it."""
    problem = replace(problem_of(words), plugins=(plugin,))
    recipe = Recipe(precision="bf16", **fields)
    return account_of(problem, recipe), account_of(problem, replace(recipe, technique=plugin.name))


def added_s(category, plugin, **fields):
    plain, changed = accounts(plugin, **fields)
    return changed.time_s[category] - plain.time_s[category]


def added_bytes(category, plugin, **fields):
    plain, changed = accounts(plugin, **fields)
    return changed.fullest.memory_bytes[category] - plain.fullest.memory_bytes[category]


def traffic_s(size_bytes):
    problem = problem_of(LLAMA)
    rate = achieved_rates(problem.cluster).memory_bytes_per_s
    return size_bytes / rate * overheads(problem).traffic_factor


def test_a_technique_that_states_no_cost_is_priced_as_plain_training():
    plain, changed = accounts(plugin_of({}), zero=3, recompute="selective")
    assert changed == plain


@pytest.mark.parametrize("product", ["forward", "input_gradient", "weight_gradient"])
def test_a_share_scales_one_product_of_the_matrices_that_it_names(product):
    cost = {f"{product}_share": 0.5}
    saved_s = -added_s("matmul", plugin_of(cost))
    flops = 2 * MLP_WEIGHTS * TOKENS * MICRO_BATCHES
    assert 0.6 < flops / 2 / saved_s / 989e12 < 0.85  # of an H100's peak
    # The gate and the up matrix run as one matmul, of which each is a half.
    of_gate, of_both = (
        added_s("matmul", plugin_of(cost, matrices=paths))
        for paths in (("mlp.gate",), ("mlp.gate", "mlp.up"))
    )
    assert of_gate == pytest.approx(of_both / 2)
    repeated_s = -added_s("recompute", plugin_of(cost), recompute="full")
    assert repeated_s == pytest.approx(saved_s if product == "forward" else 0)


def test_casts_and_masks_take_the_time_of_their_traffic():
    of_weights = added_s("memory_bound", plugin_of({"moved_bytes_per_weight": 6}))
    assert of_weights == pytest.approx(traffic_s(6 * MLP_WEIGHTS * MICRO_BATCHES))
    values = LAYERS * TOKENS * (2 * HIDDEN + 3 * WIDTH) * MICRO_BATCHES
    of_activations = added_s("memory_bound", plugin_of({"moved_bytes_per_activation": 6}))
    assert of_activations == pytest.approx(traffic_s(6 * values))


@pytest.mark.parametrize(("fields", "ranks"), [({}, 1), ({"zero": 3}, 8), ({"tp": 2}, 2)])
def test_fewer_weights_need_less_state_on_each_rank_and_less_traffic(fields, ranks):
    plugin, dropped = plugin_of({"weight_share": 0.25}), 0.75 * MLP_WEIGHTS / ranks
    assert added_bytes("weights", plugin, **fields) == pytest.approx(-4 * dropped)
    assert added_bytes("optimizer", plugin, **fields) == pytest.approx(-8 * dropped)
    assert added_s("optimizer", plugin, **fields) < 0
    assert added_s("dp", plugin, **fields) < 0


@pytest.mark.parametrize(
    ("cost", "layer_bytes"),
    [
        ({"saved_bytes_per_weight": 2}, 2 * MLP_WEIGHTS / LAYERS),
        ({"saved_bytes_per_input": 1}, TOKENS * (HIDDEN + WIDTH)),
        ({"saved_bytes_per_input": -1}, -TOKENS * (HIDDEN + WIDTH)),
    ],
)
def test_saved_bytes_stay_in_each_layer_unless_it_is_recomputed(cost, layer_bytes):
    plugin = plugin_of(cost)
    assert added_bytes("activations", plugin, zero=3) == pytest.approx(LAYERS * layer_bytes)
    for recompute in ("mlp", "full"):  # at most the layer in backward has them
        added = added_bytes("activations", plugin, zero=3, recompute=recompute)
        assert abs(added) <= 1.001 * abs(layer_bytes)


@pytest.mark.parametrize(("zero", "ranks"), [(0, 1), (3, 8)])
def test_an_optimizer_of_its_own_has_its_state_and_its_traffic(zero, ranks):
    cost = {"optimizer_bytes_per_weight": 4, "optimizer_moved_bytes_per_weight": 20}
    _, changed = accounts(plugin_of(cost), zero=zero)
    weights = problem_of(LLAMA).model.parameters / ranks
    assert changed.fullest.memory_bytes["optimizer"] == pytest.approx(4 * weights, rel=1e-4)
    assert changed.time_s["optimizer"] == pytest.approx(traffic_s(20 * weights), rel=1e-4)


def test_a_step_without_backward_holds_only_the_weights_and_one_pass():
    plain, changed = accounts(plugin_of(FORWARD_ONLY), master_weights=False)
    memory_bytes = changed.fullest.memory_bytes
    assert memory_bytes["weights"] == plain.fullest.memory_bytes["weights"]
    assert memory_bytes["gradients"] == memory_bytes["optimizer"] == changed.time_s["dp"] == 0
    assert memory_bytes["activations"] == 2 * TOKENS * HIDDEN
    assert memory_bytes["logits"] == 8 * TOKENS * 128256
    assert changed.time_s["matmul"] == pytest.approx(plain.time_s["matmul"] / 3, rel=0.05)


def test_each_further_forward_pass_takes_the_time_of_one():
    _, one_pass = accounts(plugin_of(FORWARD_ONLY), master_weights=False)
    added = added_s("matmul", plugin_of({"forward_passes": 3}))
    assert added == pytest.approx(2 * one_pass.time_s["matmul"])


def test_the_speed_of_light_counts_the_passes_that_a_technique_makes():
    plugin = plugin_of(FORWARD_ONLY | {"forward_passes": 2})
    problem = replace(problem_of(LLAMA), plugins=(plugin,))
    plain_s, changed_s = (
        speed_of_light_s(problem, Recipe(technique=name)) for name in (None, "stated")
    )
    assert changed_s == pytest.approx(2 / 3 * plain_s)


def test_streamed_layers_lie_on_the_host_and_cross_its_link_in_every_pass():
    plugin = plugin_of(FORWARD_ONLY | {"forward_passes": 2, "resident_layers": 3})
    problem = replace(problem_of(LLAMA), plugins=(plugin,))
    recipe = Recipe(technique="stated", precision="bf16", master_weights=False)
    layers_bytes = 2 * (problem.model.parameters - ENDS)
    account = account_of(problem, recipe)
    assert account.fullest.memory_bytes["weights"] == pytest.approx(2 * ENDS, rel=1e-4)
    # The peak is at the loss, when only the last layer is still leaving.
    leaving_bytes = account.fullest.memory_bytes["gathered"]
    assert leaving_bytes == pytest.approx(layers_bytes / LAYERS, rel=1e-4)
    link_s = (
        (2 * MICRO_BATCHES + 1) * layers_bytes / achieved_rates(problem.cluster).host_bytes_per_s
    )
    assert link_s < sum(account.time_s.values()) < 1.25 * link_s

    estimates = estimate_recipes(problem, Recipes.of([recipe]))
    assert estimates.host_bytes == pytest.approx([8 * layers_bytes], rel=1e-4)
    small_host = replace(problem.cluster, host_memory_bytes=4 * layers_bytes)
    cramped = estimate_recipes(replace(problem, cluster=small_host), Recipes.of([recipe]))
    assert cramped.fit_probability[0] < 0.01 < 0.99 < estimates.fit_probability[0]


@pytest.mark.parametrize("fields", [{}, {"zero": 3}, {"offload": "activations"}])
def test_an_emulated_technique_saves_memory_but_no_time(fields):
    cost = {"forward_share": 0.5, "weight_share": 0.25, "saved_bytes_per_input": -1}
    plain, emulated = accounts(plugin_of(cost, emulated=True), **fields)
    assert emulated.time_s == plain.time_s
    assert emulated.fullest.memory_bytes["weights"] < plain.fullest.memory_bytes["weights"]
    assert added_s("matmul", plugin_of({"forward_share": 2}, emulated=True), **fields) > 0


def test_a_batch_of_several_techniques_agrees_with_the_account_of_each_recipe():
    plugins = (
        plugin_of({"forward_share": 0.5, "saved_bytes_per_weight": 2}, "quick"),
        plugin_of({"weight_share": 0.25, "moved_bytes_per_weight": 8}, "thin", emulated=True),
        plugin_of(FORWARD_ONLY | {"resident_layers": 2}, "streamed"),
    )
    problem = replace(problem_of(LLAMA), plugins=plugins)
    recipes = [
        Recipe(technique=name, precision="bf16", master_weights=False, micro_batch=micro_batch)
        for micro_batch in (1, 2)
        for name in ("quick", None, "thin", "streamed")
    ]
    estimates = estimate_recipes(problem, Recipes.of(recipes))
    each = [account_of(problem, recipe) for recipe in recipes]
    assert estimates.step_time_s == pytest.approx([sum(one.time_s.values()) for one in each])
    assert estimates.reserved_bytes == pytest.approx([one.fullest.peak_bytes for one in each])
    assert len(np.unique(estimates.step_time_s)) == len(recipes)


@pytest.mark.parametrize(
    "cost",
    [
        {"forward_share": -1},
        {"weight_share": float("nan")},
        {"forward_share": None},
        {"moved_bytes_per_weight": "8"},
        {"forward_passes": 0},
        {"forward_passes": 1.5},
        {"resident_layers": 2},
    ],
)
def test_a_cost_that_cannot_be_is_refused_by_name(cost):
    with pytest.raises(BadInput, match=next(iter(cost))):
        Cost(**cost)
