"""A field that refines another completes it, and a search has no two recipes that run alike."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import adjusted, check_recipe, completed, legal_values
from autotune.schema.errors import BadInput
from autotune.search.space import legal_space
from support.requests import problem_of, request_of

JOB = "cluster=h100 cluster.devices=8 job.global_batch=16 job.seq_len=1024 framework=generic"
DENSE, EXPERTS = f"model=llama3-8b {JOB}", f"model=qwen3-30b-a3b {JOB}"
BF16 = {"precision": "bf16"}
TUNED = {
    "moe_dispatcher": "deepep",
    "expert_kernel": "loop",
    "recompute_modules": "moe_act",
    "loss_kernel": "chunked",
    "fp8_param_gather": True,
    "moe_overlap": True,
    "cuda_graphs": True,
}


def with_usual(problem, **usual):
    return replace(problem, framework=replace(problem.framework, usual=usual))


def searched(words, *fields, **usual):
    """Return these fields' values in each recipe of a search that varies only what is typed."""
    if "micro_batch" not in words:
        words += " recipe.micro_batch=1"
    request = request_of(f"{words} parallelism=none memory=none")
    recipes = legal_space(with_usual(request.problem, **usual), request.axes).recipes
    rows = [tuple(recipes.row(row, fields).values()) for row in range(len(recipes))]
    assert len(rows) == len(set(rows))
    return set(rows)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"loss_kernel": "chunked"}, {"fused_loss": True}),
        ({"loss_kernel": "bf16"}, {"fused_loss": False}),
        ({"loss_kernel": "in_place", "fused_loss": True}, {"fused_loss": True}),
        ({"recompute_modules": "layernorm"}, {"recompute": "selective"}),
        ({"sharding_backend": "deepspeed"}, {"grad_dtype": "bf16", "sync_each_batch": True}),
    ],
)
def test_stating_one_field_completes_another(stated, expected):
    problem = with_usual(problem_of(DENSE), sync_each_batch=False)
    recipe = completed(problem, BF16 | stated, checked=True)
    assert expected.items() <= recipe.values.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{DENSE} recipe.loss_kernel=fp32 recipe.fused_loss=true", "fp32 is no fused loss"),
        (f"{DENSE} recipe.moe_dispatcher=deepep", "the model has no experts"),
        (f"{EXPERTS} recipe.moe_dispatcher=deepep", "an ep or an expert_tp above 1"),
        (f"{EXPERTS} recipe.moe_overlap=true", "an ep above 1"),
        (f"{EXPERTS} recipe.ep=4 recipe.expert_tp=4", r"\(pp x ep\) = 2"),
        (f"{DENSE} recipe.fp8_param_gather=true", "precision=fp8 or mxfp8"),
        (f"{DENSE} recipe.recompute_modules=moe_act", "only the modules core_attn, layernorm, mlp"),
        (f"{DENSE} recipe.recompute_modules=layer_norm", "layernorm"),
        (f"{DENSE} model.dropout=1", "below 1"),
    ],
)
def test_what_cannot_run_is_refused_with_its_rule(words, message):
    with pytest.raises(BadInput, match=message):
        searched(words)


def test_norms_that_run_inside_matmuls_are_not_searched_for_recompute():
    def searches_norms(model, modules="auto"):
        words = f"model={model} {JOB} framework=megatron recipe.recompute_modules={modules}"
        return ("layernorm",) in searched(
            f"{words} recipe.recompute=selective", "recompute_modules"
        )

    assert not searches_norms("llama3-8b")
    assert searches_norms("llama3-8b", "layernorm")
    assert searches_norms("qwen3-30b-a3b")


def test_modules_have_one_order():
    request = request_of(f"{EXPERTS} recipe.recompute_modules=layernorm+moe_act,moe_act+layernorm")
    assert request.axes["recompute_modules"] == ("moe_act+layernorm",)


def test_no_sync_is_searched_only_beside_sharded_gradients_and_accumulation():
    words = f"{DENSE} recipe.zero=0,3 recipe.micro_batch=1,2 recipe.sync_each_batch=auto"
    fields = ("zero", "micro_batch", "sync_each_batch")
    usual = {(zero, micro_batch, False) for zero in (0, 3) for micro_batch in (1, 2)}
    assert searched(words, *fields, sync_each_batch=False) == usual | {(3, 1, True)}


def test_a_stated_value_is_taken_also_where_it_has_no_effect():
    words = f"{DENSE} recipe.zero=0,3 recipe.sharded_loading=false"
    assert searched(words, "zero", "sharded_loading") == {(0, False), (3, False)}


def test_null_and_the_size_that_it_stands_for_are_one_recipe():
    words = f"{EXPERTS} recipe.tp=2 recipe.ep=1,2 recipe.expert_tp=auto"
    assert searched(words, "ep", "expert_tp") == {(1, None), (1, 1), (2, None), (2, 2)}


def test_ddp_is_tried_once_for_both_versions_of_fsdp():
    words = f"{DENSE} recipe.zero=0,3 recipe.sharding_backend=fsdp1,fsdp2"
    assert searched(words, "sharding_backend", "zero") == {("fsdp1", 0), ("fsdp1", 3), ("fsdp2", 3)}


def test_usual_values_hold_where_they_are_legal():
    problem = with_usual(problem_of(EXPERTS), **TUNED)
    recipe = completed(problem, {"precision": "fp8", "zero": 1, "ep": 8}, checked=True)
    assert TUNED.items() <= recipe.values.items()


def test_they_give_way_elsewhere_and_are_then_not_in_the_label():
    problem = with_usual(problem_of(DENSE), **TUNED)
    recipe = completed(problem, BF16 | {"fused_loss": False}, checked=True)
    assert (recipe.loss_kernel, recipe.recompute_modules) == (None, None)
    assert problem.label(recipe) == "mb1 bf16"


def test_they_do_not_narrow_a_search_of_the_field_that_they_imply():
    found = searched(f"{DENSE} recipe.fused_loss=auto", "loss_kernel", "fused_loss", **TUNED)
    assert found == {(None, False), (None, True), ("chunked", True)}


def test_they_give_way_to_the_limits_of_the_release():
    problem = problem_of(EXPERTS.replace("generic", "megatron"))
    problem = with_usual(problem, moe_overlap=True, cuda_graphs=True)
    stated = BF16 | {"ep": 2, "pp": 2}
    assert completed(problem, stated | {"vpp": 2}).moe_overlap
    assert not completed(problem, stated).moe_overlap
    assert not completed(problem, stated | {"recompute": "full"}).cuda_graphs
    assert not completed(problem, BF16 | {"ep": 2, "zero": 3}).cuda_graphs


def test_changing_the_implied_field_drops_the_one_that_refined_it():
    problem = problem_of(DENSE)
    recipe = completed(problem, BF16 | {"recompute_modules": "mlp"})
    assert adjusted(problem, recipe, {"recompute": "full"}).recompute_modules is None


@pytest.mark.parametrize(
    ("setting", "stated"),
    [
        ("model.dropout=0.1", {}),
        ("job.tf32=true", {}),
        ("", {"dp_overlap": False}),
        ("", {"sharding_backend": "fsdp1"}),
        ("", {"loss_kernel": "bf16"}),
    ],
)
def test_trials_refuse_what_the_built_in_trainer_does_not_do(setting, stated):
    problem = problem_of(f"{DENSE} {setting}")
    with pytest.raises(BadInput, match=r"[Tt]rials cannot run"):
        check_recipe(problem, completed(problem, BF16 | stated), for_trials=True)


@pytest.mark.parametrize(("cluster", "has_deepep"), [("h100", True), ("gb200", False)])
def test_a_rack_is_searched_with_hybridep_and_not_with_deepep(cluster, has_deepep):
    problem = problem_of(f"{EXPERTS} cluster={cluster}")
    legal = legal_values(problem, "moe_dispatcher", {"tp": 1, "ep": 8, "expert_tp": None})
    assert "hybridep" in legal.searched and legal.allows("deepep")
    assert ("deepep" in legal.searched) == has_deepep
