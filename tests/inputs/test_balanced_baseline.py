"""Megatron's default balancing of Muon does not narrow what a template searches."""

from autotune.inputs.config.request import load_request
from autotune.schema.observer import Observer
from autotune.tuning.preflight import find_candidates


def test_a_balanced_baseline_leaves_the_optimizer_and_the_stage_open(here):
    words = (
        "model=llama3-8b model.layers=4 cluster=h100 cluster.devices=8 framework=megatron "
        "trainer=command baseline.optimizer=muon recipe.optimizer=adamw,muon recipe.zero=0,1"
    )
    request = load_request([*words.split(), "trainer.command=python train.py {optimizer} {zero}"])
    recipes = find_candidates(request, Observer()).recipes
    assert request.baseline.balanced_muon
    assert recipes.values_of("optimizer") == {"adamw", "muon"}
    assert recipes.values_of("zero") == {0, 1}
