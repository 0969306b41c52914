"""Every layout trains as one process does. Adam hides a wrong gradient scale, so the norms are compared too."""

import itertools
from functools import cache

import pytest

from support.problems import MODELS, make_problem, make_run

# The clip is below every norm here, and the rate is high enough that a wrong update shows in the next loss.
# With a large epsilon the update follows the gradient's size, and Adam does not blow up the rounding of tiny ones.
JOB = {"grad_clip": 0.25, "learning_rate": 1e-2, "adam_eps": 1e-3}


def curve(ranks, model, devices, **recipe):
    outcome = ranks.train(make_run(make_problem(MODELS[model], devices=devices, **JOB), **recipe))
    assert outcome.status == "ok", outcome.traceback
    return [step.loss for step in outcome.steps], [step.grad_norm for step in outcome.steps]


@cache
def one_process(ranks, model):
    losses, norms = curve(ranks, model, 1, micro_batch=8)
    assert losses[-1] < losses[0] - 0.05
    assert min(norms) > JOB["grad_clip"]
    return losses, norms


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
    losses, norms = curve(ranks, model, devices, **recipe)
    expected_losses, expected_norms = one_process(ranks, model)
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    assert norms == pytest.approx(expected_norms, rel=1e-4)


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
    losses, norms = curve(ranks, model, devices, precision="bf16", **recipe)
    expected_losses, expected_norms = one_process(ranks, model)
    assert losses != pytest.approx(expected_losses, abs=1e-5)
    assert losses == pytest.approx(expected_losses, abs=1e-2)
    assert norms == pytest.approx(expected_norms, rel=3e-2)
