import math
from dataclasses import replace

import pytest

from autotune.inputs.request import load_request
from autotune.priors.predict import predict
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB
from autotune.search.space import legal_space
from support.problems import MODELS, make_problem, make_run


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "recipe",
    [
        {"micro_batch": 4},
        {"micro_batch": 1, "zero": 1, "precision": "bf16"},
        {"micro_batch": 4, "zero": 2, "recompute": "selective"},
        {"micro_batch": 2, "zero": 3, "recompute": "full"},
        {"micro_batch": 8, "tp": 2, "sequence_parallel": True},
    ],
    ids=str,
)
def test_predicted_memory_is_within_a_tenth_of_the_real_peak(ranks, model, recipe):
    shape = replace(MODELS[model], layers=4, hidden=128, head_dim=16, ffn_hidden=384, vocab=3001)
    run = make_run(
        make_problem(replace(shape, learned_positions=shape.learned_positions and 64), seq_len=64), steps=3, **recipe
    )
    prediction = predict(run.problem, [run.recipe])[run.recipe]
    assert prediction.peak_bytes == pytest.approx(ranks.train(run).figures.peak_bytes, rel=0.1)


def llama_8b(*words, **recipe):
    problem = load_request(["model=llama3-8b", "cluster=h100", "job.seq_len=8192", *words]).problem
    [prediction] = predict(problem, [Recipe(precision="bf16", **recipe)]).values()
    return prediction


def test_llama_8b_on_eight_h100s_is_near_the_published_run():
    # torchao's training benchmarks: FSDP2 and per-operator recompute reserve 34 to 48 GiB, by device and release.
    prediction = llama_8b(zero=3, recompute="selective")
    assert 33 * GIB < prediction.peak_bytes < 48 * GIB
    assert prediction.fit_probability > 0.99
    assert llama_8b(zero=0, recompute="full").fit_probability < 0.01  # 16 bytes a parameter are 120 GiB


def test_recompute_and_slow_links_cost_time():
    none, selective, full = (llama_8b(zero=3, recompute=mode).step_time_s for mode in ("none", "selective", "full"))
    assert none < selective < full < 1.4 * none
    assert llama_8b("cluster.link_gb_per_s=5", zero=3).step_time_s > 2 * none
    two_nodes = llama_8b("cluster.devices=16", zero=3).step_time_s
    assert llama_8b("cluster.devices=16", "cluster.nic_gbps_per_node=25", zero=3).step_time_s > 2 * two_nodes


@pytest.mark.parametrize("words", ["model=gpt2 cluster=cpu", "model=llama3-70b cluster=mi300x cluster.devices=512"])
def test_every_legal_recipe_gets_finite_positive_figures(words):
    request = load_request([*words.split(), "precision=all"])
    for prediction in predict(request.problem, legal_space(request.problem, request.axes).recipes).values():
        assert 0 < prediction.step_time_s < math.inf
        assert prediction.peak_bytes > 0
        assert 0 <= prediction.fit_probability <= 1
