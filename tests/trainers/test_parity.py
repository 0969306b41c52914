"""Data and tensor parallelism, recompute and BF16 on dense models. test_techniques.py has the rest, and the mixes."""

import itertools

import pytest

from autotune.schema.recipe import Recipe
from support.parity import assert_trains_as_one_process, parity_problem
from support.problems import MODELS


def layouts():
    yield 1, {"micro_batch": 2}
    for zero in (1, 3):
        yield 1, {"micro_batch": 4, "zero": zero}
    for zero, micro_batch in itertools.product(range(4), (1, 4)):
        yield 2, {"micro_batch": micro_batch, "zero": zero}
    for recompute in ("selective", "full"):
        yield 1, {"micro_batch": 8, "recompute": recompute}
        yield 2, {"micro_batch": 2, "zero": 3, "recompute": recompute}
    for sequence_parallel in (False, True):
        tensor = {"tp": 2, "sequence_parallel": sequence_parallel}
        for recompute in ("none", "selective", "full"):
            yield 2, {**tensor, "micro_batch": 4, "recompute": recompute}
        for zero in range(4):
            yield 4, {**tensor, "micro_batch": 2, "zero": zero}
    yield 4, {"micro_batch": 8, "tp": 4, "sequence_parallel": True}
    yield 4, {"micro_batch": 1, "zero": 3}


def name(value):
    return ",".join(f"{field}={choice}" for field, choice in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    "model", ["llama", *(pytest.param(each, marks=pytest.mark.heavy) for each in ("qwen", "gpt2"))]
)
@pytest.mark.parametrize(("devices", "recipe"), list(layouts()), ids=name)
def test_layout_equals_one_process(ranks, model, devices, recipe):
    assert_trains_as_one_process(ranks, parity_problem(MODELS[model], devices), Recipe(**recipe))


@pytest.mark.parametrize("model", MODELS)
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
    assert_trains_as_one_process(ranks, parity_problem(MODELS[model], devices), Recipe(precision="bf16", **recipe))
