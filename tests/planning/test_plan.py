"""`plan`, `explain` and `shape` rank and advise by the prior alone."""

import re
from dataclasses import replace

import pytest

import autotune
from autotune.display.report.plan import plan_page
from autotune.display.terminal.plan import print_plan
from autotune.display.text.predictions import risk_lines
from autotune.inputs.config.request import load_requests
from autotune.planning.estimate import Estimate
from autotune.planning.plan import plan
from autotune.planning.shape import shape
from autotune.schema.errors import BadInput, NothingFits
from support.requests import explained, request_of, step_s

ONE_LAYOUT = (
    "model=llama3-8b cluster=h100 parallelism=none memory=none recipe.zero=3 recipe.micro_batch=1"
)
LLAMA = "model=llama3-8b cluster=h100 framework=megatron"


def planned(words):
    return plan(load_requests(words.split()))


def test_a_plan_lists_the_fastest_that_fit_and_explain_agrees():
    result = planned(f"{LLAMA} plan.top=5").to_json()
    times_s = [entry["step_time_s"] for entry in result["ranked"]]
    assert times_s == sorted(times_s)
    assert len(times_s) == 5 < result["clusters"][0]["recipes_fitting"] < result["recipes_scored"]
    for entry in result["ranked"]:
        assert entry["fit_probability"] >= 0.5
        assert (entry["time_evidence"], entry["memory_evidence"]) == ("predicted", "predicted")
        pins = " ".join(
            f"recipe.{key}={value}" for key, value in entry["recipe"].items() if value is not None
        )
        assert step_s(f"{LLAMA} {pins}") == pytest.approx(entry["step_time_s"])


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("model=llama3-8b cluster=b300 framework=megatron", "compute"),
        (
            "model=llama3-8b cluster=h100 cluster.memory=24GiB framework=torchtitan "
            "parallelism=data",
            "memory",
        ),
        (
            f"{LLAMA} cluster.devices=16 cluster.nic_gbps_per_node=10 "
            "parallelism=data recipe.zero=3",
            "network",
        ),
        (f"{LLAMA} parallelism=none recipe.pp=8 job.global_batch=4", "pipeline"),
        ("model=tiny cluster=h100 job.seq_len=128", "host"),
    ],
)
def test_it_names_the_limit_that_binds(words, limit):
    assert planned(words).clusters[0].limit.name == limit


def test_a_lossy_choice_is_estimated_but_not_chosen_and_only_where_it_exists():
    words = f"{LLAMA} search.min_fit_probability=0.9"
    [cluster] = planned(words).clusters
    [fp8] = cluster.lossy
    assert (cluster.ranked[0].recipe.precision, fp8.setting) == ("bf16", "recipe.precision=fp8")
    assert planned(f"{words} {fp8.setting}").answers[0].prediction.step_time_s == pytest.approx(
        cluster.ranked[0].prediction.step_time_s / (1 + fp8.gain), rel=0.01
    )
    assert planned(f"{LLAMA} cluster=a100-80gb").clusters[0].lossy == []


def memory_that_just_holds(words):
    """Return the setting under which the fastest recipe is more likely to fit than not, barely."""
    fastest = planned(f"{words} search.min_fit_probability=0").answers[0]
    size_bytes = fastest.prediction.peak_bytes
    while True:
        setting = f"cluster.memory={size_bytes:.0f}B"
        cluster = replace(fastest.problem.cluster, memory_bytes=round(size_bytes))
        problem = replace(fastest.problem, cluster=cluster)
        if Estimate.of_recipe(problem, fastest.recipe).prediction.fit_probability > 0.6:
            return setting
        size_bytes *= 1.005


def test_a_safe_recipe_is_recommended_and_a_faster_borderline_one_is_shown_beside_it(capsys):
    words = f"{ONE_LAYOUT} recipe.recompute=none,full"
    words += f" {memory_that_just_holds(words)}"
    result = planned(words)
    [cluster] = result.clusters
    assert (cluster.ranked[0].recipe.recompute, cluster.ranked[0].fit) == ("full", "fits")
    assert (cluster.borderline.recipe.recompute, cluster.borderline.fit) == ("none", "borderline")

    [entry] = result.to_json()["clusters"]
    assert entry["best"] == entry["safest"] == result.to_json()["ranked"][0]
    assert (entry["borderline"], entry["passed_over"]) == (cluster.borderline.to_json(), 1)
    print_plan(result, words.split())
    assert f"Riskier: {cluster.borderline.label}" in " ".join(capsys.readouterr().out.split())
    page = plan_page(planned(words), words.split())
    assert "Riskier" in dict(page.sections["Why it leads"][0].lines)


def test_a_borderline_recipe_leads_if_the_user_takes_the_risk_or_none_is_safe():
    memory = memory_that_just_holds(f"{ONE_LAYOUT} recipe.recompute=none")
    words = f"{ONE_LAYOUT} {memory} recipe.recompute=none"
    [daring] = planned(f"{words},full search.min_fit_probability=0.5").clusters
    assert (daring.ranked[0].fit, daring.borderline) == ("borderline", None)
    assert list(dict(risk_lines(daring))) == ["Safer"]
    [cornered] = planned(words).clusters
    assert cornered.ranked[0].fit == "borderline"
    assert list(dict(risk_lines(cornered))) == ["Risk"]


def test_days_cost_and_energy_follow_from_the_speed():
    best = planned(f"{LLAMA} job.tokens=1e11 cluster.price_per_device_hour=2.5").answers[0]
    hours = 1e11 / (8 * best.prediction.tokens_per_s_per_device) / 3600
    assert 0.97 < best.duration.goodput < 1
    hours /= best.duration.goodput
    assert (best.days, best.cost, best.energy_kwh) == pytest.approx(
        (hours / 24, hours * 8 * 2.5, hours * 8 * 0.7)
    )


def test_offers_are_compared_and_overlapping_ones_are_too_close_to_call(here):
    offers = {
        "dear": ("h100", 16, 4),
        "twin": ("h200", 16, 9),
        "cheap": ("a100-80gb", 8, 0.5),
        "small": ("rtx4060", 1, 0.01),
    }
    for name, (device, devices, price) in offers.items():
        (here / f"{name}.yaml").write_text(
            f"device: {device}\ndevices: {devices}\nprice_per_device_hour: {price}\n"
        )
    result = planned(
        f"model=llama3-8b framework=megatron cluster={','.join(f'{name}.yaml' for name in offers)}"
    )

    def names(verdict):
        estimates = [verdict.winner, *verdict.too_close_to_call]
        return [estimate.problem.cluster.name for estimate in estimates]

    assert (names(result.fastest), names(result.cheapest)) == (["twin", "dear"], ["cheap"])
    assert [cluster.problem for cluster in result.clusters] == [None, None, None, "nothing fits"]


def test_a_size_without_a_legal_recipe_leaves_the_others_their_answers():
    clusters = planned(f"{LLAMA} cluster.devices=8,16 recipe.tp=16").clusters
    assert [bool(cluster.ranked) for cluster in clusters] == [False, True]
    with pytest.raises(BadInput, match=r"recipe\.tp=3 is illegal"):
        planned(f"{LLAMA} cluster.devices=8,16 recipe.tp=3")


def test_llama_8b_does_not_fit_two_48_gb_cards_but_would_with_offload_or_an_adapter():
    words = "model=llama3-8b cluster=l40s cluster.devices=2"
    with pytest.raises(NothingFits) as raised:
        planned(f"{words} recipe.offload=none")
    message = str(raised.value)
    assert "optimizer 29.92 GiB, weights 14.96 GiB, gradients 14.96 GiB" in message
    suggestions = re.findall(r"^  (.*?), ", message, re.MULTILINE)
    assert {"recipe.offload=optimizer", "job.adapter=lora"} <= set(suggestions)
    for suggestion in suggestions:
        assert planned(f"{words} recipe.offload=none {suggestion}").clusters[0].safest
    # Offload is the last resort, unless it is ruled out.
    assert "optimizer" in planned(words).answers[0].recipe.offload
    assert planned(LLAMA).answers[0].recipe.offload == "none"


def test_when_the_host_is_too_small_to_offload_to_it_says_how_much_would_do():
    words = "model=gpt3-13b cluster=rtx4090"
    with pytest.raises(NothingFits) as raised:
        planned(words)
    [suggestion] = re.findall(r"cluster.host_memory=\w+\.?\w+", str(raised.value))
    assert planned(f"{words} {suggestion}").clusters[0].safest


def test_explain_takes_the_default_value_of_an_open_field_even_if_it_does_not_fit():
    estimate = explained("model=llama3-70b cluster=h100").estimate
    assert (estimate.label, estimate.fit) == ("mb1 bf16", "does not fit")
    assert explained(f"{LLAMA} recipe.pp=2 recipe.pp_schedule=interleaved").estimate.recipe.vpp == 2


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("model=gpt3-2.7b cluster=a100-80gb", [{"vocab"}, {"heads", "kv_heads", "head_dim"}]),
        ("model=llama2-7b cluster=h100 model.ffn_hidden=10922", [{"ffn_hidden"}]),
        (
            "model=qwen3-30b-a3b cluster=h100 cluster.devices=32 framework=megatron",
            [{"experts", "experts_per_token", "expert_ffn_hidden"}],
        ),
    ],
)
def test_proposed_shapes_are_of_the_same_size_and_really_plan_faster(words, changes):
    words += " search.min_fit_probability=0.9"
    shapes = shape(request_of(words))
    for expected in changes:
        assert any(proposal.changes.keys() == expected for proposal in shapes.faster)
    parameters = request_of(words).problem.model.parameters
    for proposal in shapes.faster:
        assert abs(proposal.estimate.problem.model.parameters / parameters - 1) <= 0.03
    best = shapes.faster[0]
    assert any("layers" in proposal.changes for proposal in shapes.faster)
    replanned = planned(
        f"{words} {' '.join(f'model.{key}={size}' for key, size in best.changes.items())}"
    ).answers[0]
    assert (
        replanned.prediction.step_time_s
        <= best.estimate.prediction.step_time_s * 1.001
        < planned(words).answers[0].prediction.step_time_s
    )


def test_the_list_has_the_best_of_each_layout_before_any_near_copy():
    words = "model=llama3-70b cluster=h100 cluster.devices=64 framework=megatron job.seq_len=8192"

    def listed(*more):
        answers = autotune.plan(*words.split(), "job.global_batch=128", *more).answers
        times_s = [answer.prediction.step_time_s for answer in answers]
        assert times_s == pytest.approx(sorted(times_s))
        return [answer.recipe for answer in answers]

    recipes = listed()
    assert len({(recipe.tp, recipe.cp, recipe.pp) for recipe in recipes}) == len(recipes) == 10
    # With one layout left, other micro-batches and recompute come before other values of vpp.
    alike = listed("recipe.tp=8", "recipe.cp=1", "recipe.pp=2", "plan.top=4")
    without_chunks = {replace(one, vpp=1, pp_schedule="1f1b", stage_layers=None) for one in alike}
    assert len(without_chunks) == 4
