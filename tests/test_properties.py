"""What holds for any model, job and cluster. Each seed draws one; AUTOTUNE_SEEDS asks for more."""

import math
import os
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from autotune.frameworks.legality import check_recipe
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.planning.plan import plan
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.pipeline import stage_at
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput, NothingFits
from autotune.search.space import legal_space
from support.pairwise import seeds

SEED_COUNT = os.environ.get("AUTOTUNE_SEEDS")
SEEDS = range(int(SEED_COUNT)) if SEED_COUNT else seeds(quick=3, heavy=20, exhaustive=20)
PRESETS = find_presets()
ODD_VALUES = [
    "0",
    "-1",
    "1",
    "3",
    "0.5",
    "1000003",
    "1e-9",
    "1e15",
    "1e300",
    "nan",
    "null",
    "true",
    "many",
    "[]",
]


def random_words(rng):
    """Return the settings of a random problem that is valid, though it may not fit."""
    pick = rng.choice
    heads = pick([1, 2, 6, 8, 32])
    layers = pick([1, 2, 3, 8, 30])
    devices = pick([1, 2, 3, 4, 8, 16, 64])
    model = [
        "model=tiny",
        f"model.layers={layers}",
        f"model.heads={heads}",
        f"model.kv_heads={pick([1, heads])}",
        f"model.hidden={heads * pick([16, 64, 80, 128])}",
        f"model.ffn_hidden={pick([48, 1000, 4096, 14336])}",
        f"model.vocab={pick([300, 32000, 50257])}",
        f"model.gated_mlp={pick(['true', 'false'])}",
    ]
    if rng.random() < 0.3:
        model += [
            f"model.experts={pick([2, 8, 60])}",
            "model.experts_per_token=2",
            "model.expert_ffn_hidden=512",
        ]
    if rng.random() < 0.3:
        model = [f"model={pick(sorted(PRESETS['model']))}"]
    return [
        *model,
        f"job.seq_len={pick([7, 128, 1000, 1024])}",
        f"job.global_batch={devices * pick([1, 2, 6, 8])}",
        f"job.adapter={pick(['none', 'none', 'none', 'lora'])}",
        f"cluster={pick(sorted(PRESETS['cluster'].keys() - {'local'}))}",
        f"cluster.devices={devices}",
        f"cluster.devices_per_node={math.gcd(devices, 8)}",
        f"framework={pick(sorted(PRESETS['framework']))}",
        f"precision={pick(['auto', 'all'])}",
    ]


@pytest.fixture(scope="module", params=SEEDS)
def space(request):
    """Listing a problem's recipes takes seconds, so the tests of one seed share them."""
    return space_of(request.param)


def space_of(seed):
    """Return the seed's generator, a random problem, and that problem's legal recipes."""
    rng = random.Random(seed)
    for _ in range(20):
        try:
            request = load_request(random_words(rng))
            recipes = legal_space(request.problem, request.axes, for_export=False).recipes
        except BadInput:
            continue
        return rng, request.problem, recipes
    raise AssertionError("no random problem has a legal recipe")


def check_estimates_or_error(words, *, with_plan):
    """Check that the words give finite estimates, or else an error that names a setting."""
    try:
        request = load_request(words)
        estimates = [explain(request).estimate]
        if with_plan:
            estimates += plan([request]).answers
    except (BadInput, NothingFits) as error:
        sections = ("model", "job.", "cluster", "recipe", "framework")
        assert any(section in str(error) for section in sections), words
        return
    for estimate in estimates:
        assert 0 < estimate.prediction.step_time_s < math.inf, words
        assert 0 < estimate.prediction.peak_bytes < math.inf, words


@pytest.mark.parametrize("seed", SEEDS)
def test_any_problem_gives_a_plan_or_a_clear_error(seed):
    rng = random.Random(seed)
    words = random_words(rng)
    check_estimates_or_error(words, with_plan=True)

    problem = load_request(["model=tiny", "cluster=h100"]).problem
    keys = []
    for section in ("model", "job", "cluster"):
        keys += [f"{section}.{name}" for name in vars(getattr(problem, section))]
    for _ in range(4):
        odd_word = f"{rng.choice(keys).removesuffix('_bytes')}={rng.choice(ODD_VALUES)}"
        check_estimates_or_error([*words, odd_word], with_plan=False)


def test_every_legal_recipes_prediction_is_finite_and_positive(space):
    _, problem, recipes = space
    estimates = estimate_recipes(problem, recipes)
    for figures in (estimates.step_time_s, estimates.allocated_bytes, estimates.reserved_bytes):
        assert np.all(np.isfinite(figures) & (figures > 0))
    assert np.all((estimates.fit_probability >= 0) & (estimates.fit_probability <= 1))


def kept_bytes(problem, recipes):
    """Yield the bytes of activations that the first stage keeps, for the recipes that are legal."""
    for recipe in recipes:
        try:
            check_recipe(problem, recipe)
        except BadInput:
            continue
        layouts = Layouts(problem, Recipes.of([recipe]))
        held = StageActivations(stage_at(layouts, 0), Activations(layouts))
        yield float(np.squeeze(held.in_flight))


def test_kept_activations_never_grow_with_recompute_nor_shrink_with_the_micro_batch(space):
    rng, problem, recipes = space
    for row in rng.choices(range(len(recipes)), k=3):
        recipe = replace(recipes[row], recompute_share=1.0)
        for partial in ("attention", "mlp", "selective"):
            variants = [replace(recipe, recompute=mode) for mode in ("none", partial, "full")]
            kept = list(kept_bytes(problem, variants))
            assert kept == sorted(kept, reverse=True), (partial, recipe)
        variants = [replace(recipe, micro_batch=size) for size in range(1, 17)]
        kept = list(kept_bytes(problem, variants))
        assert kept[0] > 0
        assert all(smaller <= larger * (1 + 1e-9) for smaller, larger in pairwise(kept)), recipe
