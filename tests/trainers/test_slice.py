"""A slice builds one rank's share of a few layers, and reports their costs.

scripts/benchmark_proxies.py measures how well its times project.
"""

from collections import Counter
from dataclasses import asdict, replace

import pytest

from autotune.priors.proxies.memory import projected_memory
from autotune.priors.proxies.step_time import projected_step_s
from autotune.rules.proxies import slices_of
from autotune.schema.run import Failure
from support.parity import LOSSLESS, TECHNIQUES, legal_recipe, parity_problem
from support.problems import DEEPSEEK, GPT_OSS, LLAMA, make_run
from support.proxies import SLICE, slice_of, trace_of

heavy = pytest.mark.heavy

DEEP = replace(LLAMA, layers=12)
CASES = {name: fields for name, (_, fields) in TECHNIQUES.items()}
CASES |= {name: fields for name, fields in LOSSLESS.items() if "in_backward" not in name}
CASES |= {"muon": {"optimizer": "muon"}, "fp16": {"precision": "fp16"}}
QUICK_CASES = ("ep", "sp", "interleaved", "share")


def sliced(ranks, problem, recipe):
    """Return the measured slices that a recipe's projection needs."""
    runs = [make_run(problem, **asdict(variant)) for variant in slices_of(problem, recipe)]
    return [slice_of(ranks, run) for run in runs]


def tp_collectives(collectives):
    return [collective for collective in collectives if collective.purpose == "tp"]


@pytest.mark.parametrize(
    "name", [name if name in QUICK_CASES else pytest.param(name, marks=heavy) for name in CASES]
)
def test_every_technique_is_sliced_for_64_ranks_and_projected(ranks, name):
    model = DEEP if name == "compile" else replace(DEEPSEEK, layers=8)
    problem = replace(parity_problem(model, 64, global_batch=512), emulate=True)
    recipe = legal_recipe(problem, CASES[name])
    slices = sliced(ranks, problem, recipe)
    assert len(slices) == (2 if name == "share" else 1)
    layer_times_s = []
    for measured in slices:
        assert {kind.sparse for kind in measured.layers} == {False, bool(model.experts)}
        for part in (measured.embedding, measured.head, *measured.layers.values()):
            assert len(part.passes) == 3
            assert all(cost.time_s > 0 for cost in part.passes)
        for layer in measured.layers.values():
            layer_times_s += [cost.time_s for cost in layer.passes]
    least_s = min(layer_times_s) * model.layers / recipe.pp * problem.accumulation_steps(recipe)
    assert projected_step_s(problem, recipe, slices) > least_s


def test_it_holds_one_ranks_share_and_sends_what_the_trace_of_every_layer_does(ranks):
    problem = parity_problem(DEEP, 16, global_batch=24)
    recipe = legal_recipe(problem, {"tp": 4, "zero": 3})
    [measured] = sliced(ranks, problem, recipe)
    [stage] = trace_of(ranks, make_run(problem, **asdict(recipe))).stages
    [layer] = measured.layers.values()
    whole = measured.embedding.trained + measured.head.trained + DEEP.layers * layer.trained
    assert 4 * whole == pytest.approx(stage.memory_bytes["weights"], rel=0.1)
    assert whole == pytest.approx(DEEP.parameters / 16, rel=0.05)

    sent = Counter()
    for part, times in ((measured.embedding, 1), (measured.head, 1), (layer, DEEP.layers)):
        for cost in part.passes:
            for call in tp_collectives(cost.collectives):
                sent[call.kind, call.ranks] += times * call.calls * call.size_bytes
    traced = sum(call.calls * call.size_bytes for call in tp_collectives(stage.collectives))
    assert {ranks for _, ranks in sent} == {4}
    assert sent.total() == pytest.approx(traced, rel=0.01)


def test_windowed_and_full_layers_are_timed_apart(ranks):
    problem = parity_problem(GPT_OSS, 2)
    [measured] = sliced(ranks, problem, legal_recipe(problem, {}))
    assert {kind.windowed for kind in measured.layers} == {False, True}


@heavy
def test_without_a_trace_the_slice_corrects_the_predicted_peak(ranks):
    problem = parity_problem(replace(DEEP, hidden=64, head_dim=8), 2, seq_len=64)
    recipe = legal_recipe(problem, {"zero": 2})
    [measured] = sliced(ranks, problem, recipe)
    real = ranks.train(make_run(problem, steps=3, **asdict(recipe)))
    memory = projected_memory(problem, recipe, recipe, measured)
    assert memory.peak_bytes == pytest.approx(real.figures.peak_bytes, rel=0.03)
    twice = projected_memory(
        problem, recipe, recipe, replace(measured, allocated_bytes=2 * measured.allocated_bytes)
    )
    assert twice.peak_bytes == pytest.approx(2 * memory.peak_bytes, rel=1e-6)


def test_a_slice_keeps_to_the_devices_memory_and_leaves_its_worker_fit(ranks):
    run = make_run(parity_problem(DEEP, 8, memory_bytes=100_000))
    *_, failure = ranks.events(run, SLICE, processes=1)[0]
    assert isinstance(failure, Failure)
    assert failure.status == "oom"
    assert ranks.train(make_run()).status == "ok"
