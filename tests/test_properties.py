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
from autotune.priors.memory.trainer import activations_of
from autotune.priors.predict import estimate_recipes
from autotune.priors.stages import Stage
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


def drawn(chance):
    """A problem that is sound, though it may not fit."""
    pick = chance.choice
    heads, layers, devices = (
        pick([1, 2, 6, 8, 32]),
        pick([1, 2, 3, 8, 30]),
        pick([1, 2, 3, 4, 8, 16, 64]),
    )
    words = [
        *(
            "model=tiny",
            f"model.layers={layers}",
            f"model.heads={heads}",
            f"model.kv_heads={pick([1, heads])}",
        ),
        *(
            f"model.hidden={heads * pick([16, 64, 80, 128])}",
            f"model.ffn_hidden={pick([48, 1000, 4096, 14336])}",
        ),
        *(f"model.vocab={pick([300, 32000, 50257])}", f"model.gated_mlp={pick(['true', 'false'])}"),
    ]
    if chance.random() < 0.3:
        words += [
            f"model.experts={pick([2, 8, 60])}",
            "model.experts_per_token=2",
            "model.expert_ffn_hidden=512",
        ]
    if chance.random() < 0.3:
        words = [f"model={pick(sorted(PRESETS['model']))}"]
    return [
        *words,
        *(
            f"job.seq_len={pick([7, 128, 1000, 1024])}",
            f"job.global_batch={devices * pick([1, 2, 6, 8])}",
        ),
        f"job.adapter={pick(['none', 'none', 'none', 'lora'])}",
        *(
            f"cluster={pick(sorted(PRESETS['cluster'].keys() - {'local'}))}",
            f"cluster.devices={devices}",
        ),
        *(
            f"cluster.devices_per_node={math.gcd(devices, 8)}",
            f"framework={pick(sorted(PRESETS['framework']))}",
        ),
        f"precision={pick(['auto', 'all'])}",
    ]


@pytest.fixture(scope="module", params=SEEDS)
def space(request):
    """Listing a problem's recipes takes seconds, so the tests of one seed share them."""
    return space_of(request.param)


def space_of(seed):
    chance = random.Random(seed)
    for _ in range(20):
        try:
            request = load_request(drawn(chance))
            return (
                chance,
                request.problem,
                legal_space(request.problem, request.axes, for_export=False).recipes,
            )
        except BadInput:
            continue
    raise AssertionError("no drawn problem has a legal recipe")


@pytest.mark.parametrize("seed", SEEDS)
def test_any_problem_gives_a_plan_or_a_clear_error(seed):
    chance = random.Random(seed)
    words = drawn(chance)
    request = load_request(["model=tiny", "cluster=h100"])
    keys = [
        f"{name}.{key}"
        for name in ("model", "job", "cluster")
        for key in vars(getattr(request.problem, name))
    ]
    odd = [
        f"{chance.choice(keys).removesuffix('_bytes')}={chance.choice(ODD_VALUES)}"
        for _ in range(4)
    ]
    for each in [words, *([*words, word] for word in odd)]:
        try:
            request = load_request(each)
            estimates = [
                explain(request).estimate,
                *(plan([request]).answers if each is words else ()),
            ]
        except (BadInput, NothingFits) as error:
            assert any(
                part in str(error) for part in ("model", "job.", "cluster", "recipe", "framework")
            ), each
            continue
        for estimate in estimates:
            assert 0 < estimate.prediction.step_time_s < math.inf, each
            assert 0 < estimate.prediction.peak_bytes < math.inf, each


def test_every_legal_recipes_prediction_is_finite_and_positive(space):
    _, problem, recipes = space
    estimates = estimate_recipes(problem, recipes)
    for figures in (estimates.step_time_s, estimates.allocated_bytes, estimates.reserved_bytes):
        assert np.all(np.isfinite(figures) & (figures > 0))
    assert np.all((estimates.fit_probability >= 0) & (estimates.fit_probability <= 1))


def kept_bytes(problem, recipes):
    """On the first stage, for those that are legal."""
    for recipe in recipes:
        try:
            check_recipe(problem, recipe)
        except BadInput:
            continue
        layouts = Layouts(problem, Recipes.of([recipe]))
        stage = Stage(layouts, 0)
        yield float(np.squeeze(activations_of(layouts).kept_bytes(stage) * stage.in_flight))


def test_kept_activations_never_grow_with_recompute_nor_shrink_with_the_micro_batch(space):
    chance, problem, recipes = space
    for row in chance.choices(range(len(recipes)), k=3):
        recipe = replace(recipes[row], recompute_share=1.0)
        for partly in ("attention", "mlp", "selective"):
            kept = list(
                kept_bytes(
                    problem, (replace(recipe, recompute=each) for each in ("none", partly, "full"))
                )
            )
            assert kept == sorted(kept, reverse=True), (partly, recipe)
        kept = list(
            kept_bytes(problem, (replace(recipe, micro_batch=each) for each in range(1, 17)))
        )
        assert kept[0] > 0
        assert all(smaller <= larger * (1 + 1e-9) for smaller, larger in pairwise(kept)), recipe
