"""The minor lossless choices are searched by default, and only for promising recipes."""

from dataclasses import replace

import pytest

from autotune import Observer
from autotune.frameworks.transformers import trials
from autotune.inputs.config.request import load_request
from autotune.planning.plan import plan
from autotune.planning.ranker import NO_OFFLOAD, Ranker
from autotune.planning.refinement import ROUNDS
from autotune.planning.variants import variants_of
from autotune.priors.uncertainty import SAFE
from autotune.search.space import legal_space
from autotune.tuning.preflight import find_candidates

FINE_TUNING = (
    "model=qwen3-8b cluster=l40s cluster.devices=4 framework=transformers job.seq_len=2048 "
    "job.global_batch=16"
)
EXPERTS = "model=qwen3-30b-a3b cluster=h100 cluster.devices=16 framework=megatron"
MINOR_FIELDS = [field for fields in ROUNDS for field in fields]


def planned(words):
    return plan([load_request(words.split())]).clusters[0]


@pytest.mark.parametrize(
    "words",
    [
        FINE_TUNING,
        "model=llama3-8b cluster=a100-40gb job.seq_len=8192",
        "model=llama3-8b cluster=a100-80gb framework=deepspeed job.seq_len=16384",
        "model=llama3-8b cluster=rtx4090 cluster.host_memory=256GiB job.seq_len=2048",
        EXPERTS,
        "model=qwen3-30b-a3b cluster=a100-40gb cluster.devices=16 framework=torchtitan "
        "job.seq_len=2048",
    ],
)
def test_the_default_finds_what_the_whole_space_has_in_a_part_of_it(words):
    default, whole = planned(words), planned(f"{words} memory=all")
    assert default.ranked[0].tokens_per_s > 0.99 * whole.ranked[0].tokens_per_s
    assert default.recipes_scored < 0.7 * whole.recipes_scored


def test_a_field_that_the_user_closes_stays_closed():
    assert planned(FINE_TUNING).ranked[0].recipe.fused_loss
    closed = planned(f"{FINE_TUNING} recipe.fused_loss=false")
    assert not any(estimate.recipe.fused_loss for estimate in closed.ranked)
    words = "model=llama3-8b cluster=h100"
    for pinned in ("recipe.recompute=full", "memory=none"):
        ranked = planned(f"{words} {pinned}").ranked
        assert {estimate.recipe.recompute_share for estimate in ranked} == {1}


@pytest.mark.parametrize(
    ("words", "for_trials"),
    [(EXPERTS, False), ("model=gpt2 cluster=h100 job.grad_clip=null", True), (FINE_TUNING, False)],
)
def test_variants_are_the_legal_recipes_that_open_axes_would_list(words, for_trials):
    pins = "recipe.recompute=none recipe.pp=1 recipe.cp=1 recipe.micro_batch=1 recipe.tp=1,2"
    request = load_request([*words.split(), *pins.split()])
    problem, axes = request.problem, request.axes | NO_OFFLOAD
    fields = [field for field in MINOR_FIELDS if field != "recompute_modules"]
    recipes = legal_space(problem, axes, for_trials=for_trials).recipes
    whole = legal_space(problem, axes | dict.fromkeys(fields), for_trials=for_trials).recipes
    variants = variants_of(problem, recipes, fields, for_trials=for_trials)
    assert len(variants.recipes) == len(whole) > len(recipes)
    assert set(variants.recipes) == set(whole)


def test_a_sweep_starts_from_a_best_recipe_as_fast_as_the_plans():
    words = "model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8k recipe.cp=1"
    request = load_request(words.split())
    ranking = Ranker.for_sweep(request).rank(request.problem, request.axes, 0.5)
    sweeps_best_s = ranking.estimates.step_time_s[ranking.fastest_first(SAFE)[0]]
    assert planned(words).ranked[0].prediction.step_time_s == pytest.approx(sweeps_best_s, rel=0.01)


def test_a_sweep_says_when_its_trials_cannot_run_the_plans_recipe(monkeypatch):
    monkeypatch.setattr(trials, "_has_gpu_kernels", lambda problem, package: False)
    notes = []
    observer = Observer()
    observer.note = notes.append
    find_candidates(load_request(FINE_TUNING.split()), observer)
    [note] = [note for note in notes if "`autotune plan` recommends" in note]
    assert "use_liger_kernel=true" in note
    assert "pip install liger-kernel" in note


def test_a_loss_that_is_fused_by_default_stays_fused():
    ranked = planned("model=qwen3-8b cluster=h100 framework=trl plan.top=99").ranked
    assert all(estimate.recipe.fused_loss for estimate in ranked)


def test_no_recipe_is_listed_twice():
    request = load_request([*EXPERTS.split(), "recipe.pp=1", "recipe.cp=1"])
    recipes = Ranker().rank(request.problem, request.axes, 0.5).recipes
    assert len(recipes.distinct(recipes.fields)[0]) == len(recipes)


def test_a_trainer_of_the_users_own_gets_only_the_fields_that_the_axes_name():
    request = load_request(FINE_TUNING.split())
    trainer = replace(request.trainer, kind="command", command="train.sh {micro_batch}")
    request = replace(request, trainer=trainer)
    ranking = Ranker.for_sweep(request).rank(request.problem, request.axes | NO_OFFLOAD, 0.5)
    assert ranking.recipes.values_of("fused_loss") == {False}
