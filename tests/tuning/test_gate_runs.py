"""The gate's runs keep a lossy technique with its needs, and probe only a comparable gradient."""

from dataclasses import replace

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.lossy_choices import choice_of, lossy_settings, needs_the_gate
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.tuning.gate_runs import gate_runs, predicted_run_s
from support.plugins import write_plugin
from support.problems import LLAMA
from support.requests import request_of

MINE = Recipe(technique="mine")


def request_with(folder, body="", *, lossy=True):
    write_plugin(folder, "mine", body, lossy=lossy)
    words = "model=tiny cluster=cpu gate.steps=4 gate.tokens=32 recipe.technique=mine"
    return load_request(words.split(), config_dir=folder)


@pytest.mark.parametrize("lossy", [True, False])
def test_only_a_lossy_technique_is_part_of_the_choice(tmp_path, lossy):
    request = request_with(tmp_path, lossy=lossy)
    assert needs_the_gate(MINE, request.problem) == lossy
    assert choice_of(replace(MINE, zero=3), request.problem) == (MINE if lossy else SIMPLEST)
    assert lossy_settings(MINE, request.problem) == (["technique=mine"] if lossy else [])
    judged, reference, *_ = gate_runs(request, LLAMA, replace(MINE, optimizer="adamw8bit"))
    assert (judged.recipe.technique, reference.recipe.technique) == (
        "mine" if lossy else None,
        None,
    )


def test_a_techniques_needs_hold_in_its_run_and_not_in_the_reference(tmp_path):
    request = request_with(tmp_path, 'needs = {"micro_batch": (1,), "fused_norm": (False,)}')
    judged, reference, *_ = gate_runs(request, LLAMA, replace(MINE, fused_norm=False))
    assert judged.recipe == replace(MINE, micro_batch=1, fused_norm=False)
    assert reference.recipe == Recipe(micro_batch=4)


ROUNDS = """
matrices = ("mlp.*",)
def matmul(self, inputs, weight):
    return inputs @ (weight + (weight.bfloat16() - weight).detach()).T
"""
ADDS_A_WEIGHT = """
def change_model(self, model, run):
    from torch import nn
    mlp = model.layers[0].mlp
    model.layers[0].mlp = nn.Sequential(mlp, nn.Linear(32, 32, bias=False, device="meta"))
"""
OWN_OPTIMIZER = """
def cost(self, problem):
    return Cost(optimizer_bytes_per_weight=0)
def optimizer(self, model, run):
    import torch
    return torch.optim.SGD(model.parameters(), lr=0.1)
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("body", "probes"),
    [(ROUNDS, 4), (ADDS_A_WEIGHT, 0), (ROUNDS + OWN_OPTIMIZER, 4)],
    ids=["matmul", "shapes", "optimizer"],
)
def test_only_a_gradient_of_the_plain_models_weights_is_probed(ranks, tmp_path, body, probes):
    request = request_with(tmp_path, body)
    outcome = ranks.train(gate_runs(request, LLAMA, MINE)[0], request.gate.entry)
    assert outcome.status == "ok", outcome.traceback or outcome.message
    assert len(outcome.probes) == probes
    assert all(0 < probe.angle_degrees < 1 for probe in outcome.probes)


@pytest.mark.parametrize(("devices", "ranks"), [(8, 2), (64, 4)])
def test_the_ranks_of_zeropp_share_the_references_batch_equally(devices, ranks):
    request = request_of(f"model=gpt2 cluster=h100 cluster.devices={devices} job.seq_len=120")
    recipe = Recipe(zero=3, collective_dtype="int8")
    judged, reference, *_ = gate_runs(request, request.problem.model, recipe)
    assert (judged.problem.cluster.devices, judged.recipe.shard_group) == (1, ranks)
    assert judged.problem.job == reference.problem.job
    assert judged.recipe.micro_batch * ranks == judged.problem.job.global_batch
    assert 1 <= predicted_run_s(judged) / predicted_run_s(reference) <= ranks
