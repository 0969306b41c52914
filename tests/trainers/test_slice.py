"""What a slice builds and reports. How well its times project is in scripts/benchmark_proxies.py."""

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


def sliced(ranks, problem, recipe):
    return [
        slice_of(ranks, make_run(problem, **asdict(each))) for each in slices_of(problem, recipe)
    ]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[heavy] * (name not in ("ep", "sp", "interleaved", "share")))
        for name in CASES
    ],
)
def test_every_technique_is_sliced_for_64_ranks_and_projected(ranks, name):
    model = DEEP if name == "compile" else replace(DEEPSEEK, layers=8)
    problem = replace(parity_problem(model, 64, global_batch=512), emulate=True)
    recipe = legal_recipe(problem, CASES[name])
    slices = sliced(ranks, problem, recipe)
    assert len(slices) == 1 + (name == "share")
    for each in slices:
        assert {kind.sparse for kind in each.layers} == {False, bool(model.experts)}
        for part in (each.embedding, each.head, *each.layers.values()):
            assert len(part.passes) == 3
            assert all(cost.time_s > 0 for cost in part.passes)
    layers_s = min(
        cost.time_s for each in slices for part in each.layers.values() for cost in part.passes
    )
    least_s = layers_s * model.layers / recipe.pp * problem.accumulation_steps(recipe)
    assert projected_step_s(problem, recipe, slices) > least_s


def test_it_holds_one_ranks_share_and_sends_what_the_trace_of_every_layer_does(ranks):
    problem = parity_problem(DEEP, 16, global_batch=24)
    recipe = legal_recipe(problem, {"tp": 4, "zero": 3})
    [measured], [stage] = (
        sliced(ranks, problem, recipe),
        trace_of(ranks, make_run(problem, **asdict(recipe))).stages,
    )
    [layer] = measured.layers.values()
    whole = measured.embedding.trained + measured.head.trained + DEEP.layers * layer.trained
    assert 4 * whole == pytest.approx(stage.memory_bytes["weights"], rel=0.1)
    assert whole == pytest.approx(DEEP.parameters / 16, rel=0.05)

    sent = Counter()
    for part, times in ((measured.embedding, 1), (measured.head, 1), (layer, DEEP.layers)):
        for each in (
            each for cost in part.passes for each in cost.collectives if each.purpose == "tp"
        ):
            sent[each.kind, each.ranks] += times * each.calls * each.size_bytes
    traced = sum(each.calls * each.size_bytes for each in stage.collectives if each.purpose == "tp")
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
    [measured], real = (
        sliced(ranks, problem, recipe),
        ranks.train(make_run(problem, steps=3, **asdict(recipe))),
    )
    memory = projected_memory(problem, recipe, recipe, measured)
    assert memory.peak_bytes == pytest.approx(real.figures.peak_bytes, rel=0.03)
    twice = projected_memory(
        problem, recipe, recipe, replace(measured, allocated_bytes=2 * measured.allocated_bytes)
    )
    assert twice.peak_bytes == pytest.approx(2 * memory.peak_bytes, rel=1e-6)


def test_a_slice_keeps_to_the_devices_memory_and_leaves_its_worker_fit(ranks):
    *_, failure = ranks.events(
        make_run(parity_problem(DEEP, 8, memory_bytes=100_000)), SLICE, processes=1
    )[0]
    assert isinstance(failure, Failure)
    assert failure.status == "oom"
    assert ranks.train(make_run()).status == "ok"
