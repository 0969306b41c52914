"""Dense models train as one process under data and tensor parallelism, recompute and BF16.

test_techniques.py has the other techniques, and their mixes.
"""

import pytest

from autotune.schema.recipe import Recipe
from support.grids import DENSE, dense_layouts
from support.parity import assert_trains_as_one_process, parity_problem
from support.problems import LLAMA, MODELS

heavy = pytest.mark.heavy


def llama_layouts():
    for devices, settings in dense_layouts():
        is_slow = devices > 2 or "mb1" in settings or "selective" in settings
        yield pytest.param(devices, DENSE.fields_of(settings), marks=[heavy] if is_slow else [])


def name(value):
    """Return a test's id for recipe fields, or None for pytest's own."""
    if not isinstance(value, dict):
        return None
    return ",".join(f"{field}={choice}" for field, choice in value.items())


@pytest.mark.parametrize(("devices", "recipe"), list(llama_layouts()), ids=name)
def test_layout_equals_one_process(ranks, devices, recipe):
    assert_trains_as_one_process(ranks, parity_problem(LLAMA, devices), Recipe(**recipe))


@pytest.mark.parametrize("case", DENSE.params())
def test_layout_of_a_model_with_tied_embeddings_equals_one_process(ranks, case):
    assert_trains_as_one_process(ranks, *DENSE.run_of(case))


@pytest.mark.parametrize(
    "model", ["llama", pytest.param("qwen", marks=heavy), pytest.param("gpt2", marks=heavy)]
)
@pytest.mark.parametrize(
    ("devices", "recipe"),
    [
        (1, {"micro_batch": 8}),
        (2, {"micro_batch": 2, "zero": 1}),
        (2, {"micro_batch": 2, "zero": 2, "recompute": "selective"}),
        (2, {"micro_batch": 4, "tp": 2}),
        (4, {"micro_batch": 2, "zero": 3, "tp": 2, "sequence_parallel": True, "recompute": "full"}),
    ],
    ids=name,
)
def test_bf16_rounds_but_trains_alike(ranks, model, devices, recipe):
    assert_trains_as_one_process(
        ranks, parity_problem(MODELS[model], devices), Recipe(precision="bf16", **recipe)
    )
