"""The prior's memory strategies, against real peaks, published results and its own advice."""

import re

import pytest
from benchmark_strategies import RUNS_BY_DEVICES, STRATEGIES, words_of

from autotune.frameworks.legality import broken_limit
from autotune.inputs.config.request import load_requests
from autotune.planning.explain import explain
from autotune.planning.plan import plan
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import stage_at
from autotune.schema.errors import NothingFits
from support.requests import explained, memory_of, request_of, step_s

ALONE = "cluster.devices=1 job.global_batch=1"
GALORE = (
    f"model=llama2-7b cluster=rtx4090 {ALONE} job.seq_len=256 job.grad_clip=null "
    "recipe.offload=none"
)
GALORE += " recipe.master_weights=false"
GPT = (
    f"model=gpt3-13b cluster=v100 {ALONE} job.seq_len=1024 cluster.host_memory=512GiB "
    "model.head_dim=128"
)
GPT_10B = (
    f"{GPT} model.layers=50 model.hidden=4096 model.heads=32 model.kv_heads=32 "
    "model.ffn_hidden=16384"
)
GPT_3B = (
    f"{GPT} model.layers=26 model.hidden=3072 model.heads=24 model.kv_heads=24 "
    "model.ffn_hidden=12288"
)
GPT_175B = (
    f"model=gpt3-175b cluster=rtx4090 {ALONE} job.seq_len=1024 job.grad_clip=null "
    "cluster.host_memory=256GiB"
)
QWEN = f"model=qwen2.5-1.5b cluster=rtx4060 {ALONE} job.seq_len=2048 recipe.offload=none"
BF16_3B = f"{GPT_3B} cluster=a100-80gb"  # fp16 cannot update in backward
LLAMA = "model=llama3-8b cluster=h100 recipe.zero=3"


def planned(words):
    return plan(load_requests(words.split())).clusters[0]


def advice(words):
    """Return each suggestion's overrides, and the speed that it names."""
    with pytest.raises(NothingFits) as raised:
        planned(words)
    found = re.findall(r"^  (.*?), .*: ([\d,.]+) \([+-]\d+%\)$", str(raised.value), re.MULTILINE)
    return {overrides: float(speed.replace(",", "")) for overrides, speed in found}


@pytest.mark.parametrize(
    ("fits", "does_not"),
    [
        (
            f"{GALORE} recipe.optimizer=galore8bit recipe.optimizer_in_backward=true",
            f"{GALORE} memory=all",
        ),
        (f"{GPT_10B} recipe.offload=optimizer", f"{GPT_3B} recipe.offload=none"),
        (f"{GPT_175B} cluster.disk=8TB", GPT_175B),
        (f"{QWEN} job.adapter=qlora", f"{QWEN} memory=all"),
    ],
    ids=["GaLore", "ZeRO-Offload", "Fuyou", "QLoRA"],
)
def test_plan_agrees_with_a_published_result(fits, does_not):
    assert planned(fits).safest
    with pytest.raises(NothingFits):
        planned(does_not)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (GALORE, "recipe.optimizer=galore8bit"),
        (GALORE, "cluster.devices=2 job.global_batch=1"),
        (f"{GPT_10B} recipe.offload=none", "recipe.offload=optimizer"),
        pytest.param(GPT_175B, "cluster.disk=", marks=pytest.mark.heavy),
        (
            f"{QWEN} job.adapter=qlora job.seq_len=4096 recipe.fused_loss=false",
            "recipe.fused_loss=true",
        ),
        (
            f"{BF16_3B} recipe.offload=none cluster.memory=48GiB",
            "job.grad_clip=null recipe.optimizer_in_backward=true",
        ),
    ],
)
def test_each_suggestion_fits_at_the_speed_that_it_names(words, expected):
    suggestions = advice(words)
    assert any(overrides.startswith(expected) for overrides in suggestions), suggestions
    for overrides, speed in suggestions.items():
        safest = planned(f"{words} {overrides}").safest
        assert safest.prediction.tokens_per_s_per_device == pytest.approx(speed, rel=0.01), (
            overrides
        )


def test_the_advice_is_the_least_that_would_do_and_what_the_trainer_runs():
    words = "model=llama3-8b cluster=rtx4060 job.adapter=dora cluster.host_memory=8GiB"
    [size] = re.findall(r"cluster.host_memory=([\d.]+)GiB", " ".join(advice(words)))
    with pytest.raises(NothingFits):
        planned(f"{words} cluster.host_memory={0.75 * float(size)}GiB")
    galore = f"{GALORE} recipe.optimizer=galore8bit recipe.optimizer_in_backward=false"
    assert "offload" not in " ".join(advice(galore))


def test_a_fused_loss_is_searched_unasked_where_it_spares_the_recompute():
    words = QWEN.replace("recipe.offload=none", "job.adapter=qlora")
    best, pinned = (
        planned(settings).ranked[0].recipe
        for settings in (words, f"{words} recipe.fused_loss=false")
    )
    assert (best.fused_loss, best.recompute, pinned.recompute) == (True, "none", "full")
    assert not planned(f"{words} cluster.memory=80GiB").ranked[0].recipe.fused_loss


def test_a_plan_prices_offload_beside_a_pinned_tp_and_knows_that_trials_cannot_run_it():
    best = planned("model=llama3-70b cluster=h100 cluster.devices=8 recipe.tp=8").ranked[0]
    assert "not beside tp or pp" in broken_limit(best.problem, best.recipe)


def test_it_says_when_giving_up_the_clip_would_help():
    words = f"{BF16_3B} cluster.memory=48GiB"
    [choice] = [offer for offer in planned(words).lossy if "job.grad_clip=null" in offer.setting]
    assert choice.gain > 0.5
    assert not [offer for offer in planned(BF16_3B).lossy if "grad_clip" in offer.setting]
    in_backward = explained(words).in_backward
    assert (
        in_backward.prediction.peak_bytes < 0.95 * explained(words).estimate.prediction.peak_bytes
    )
    assert explained(f"{words} job.global_batch=2").in_backward is None


@pytest.mark.parametrize(
    "name",
    [
        name if name == "offload parameters" else pytest.param(name, marks=pytest.mark.heavy)
        for name in STRATEGIES
        if not re.search("8-bit|Muon, Z", name)  # slow on a CPU
    ],
)
def test_a_strategys_peak_is_within_a_tenth_of_the_prediction(ranks, name):
    words, (problem, *_), beside, devices = STRATEGIES[name]
    request = request_of(words_of(problem, devices, beside, words, "trainer.steps=3"))
    estimate = explain(request).estimate
    runs = (
        ranks.train(request.run(estimate.recipe)).figures for _ in range(RUNS_BY_DEVICES[devices])
    )
    figures = min(runs, key=lambda run: run.peak_bytes)
    assert estimate.prediction.peak_bytes == pytest.approx(figures.peak_bytes, rel=0.1)
    assert estimate.disk_bytes == pytest.approx(figures.disk_bytes, rel=0.01)
    assert figures.host_bytes <= estimate.host_bytes
    assert figures.disk_bytes or estimate.host_bytes <= 1.25 * figures.host_bytes


def test_lora_of_queries_and_values_has_the_published_count():
    estimate = explained(
        "model=llama2-7b cluster=h100 job.adapter=lora job.lora_rank=8 "
        "job.lora_targets=q_proj,v_proj"
    ).estimate
    assert (
        stage_at(Layouts(estimate.problem, Recipes.of([estimate.recipe])), 0).trained.whole
        == 4_194_304
    )


def test_muon_nearly_halves_the_moments_and_only_zero_1_shares_out_its_work():
    assert memory_of(f"{LLAMA} recipe.optimizer=muon")["optimizer"] == pytest.approx(
        0.565 * memory_of(LLAMA)["optimizer"], rel=0.01
    )
    replicated, dealt, sharded = (
        explained(f"{LLAMA} recipe.optimizer=muon recipe.zero={zero}").account.time_s["optimizer"]
        for zero in (0, 1, 3)
    )
    assert dealt == pytest.approx(replicated / 8)
    assert sharded > 6 * dealt


def test_a_slower_tier_gives_room_and_costs_time_only_once_it_is_used():
    words, cxl = (
        f"{GPT_10B} recipe.offload=optimizer",
        "cluster.host_tiers={cxl:{capacity:256GiB,gb_per_s:25}}",
    )
    assert step_s(f"{words} {cxl}") == step_s(words)
    small = f"{words} recipe.recompute=full cluster.host_memory=64GiB"
    assert [explained(settings).estimate.fit for settings in (small, f"{small} {cxl}")] == [
        "does not fit",
        "fits",
    ]
    # Nearly two thirds of the state is then at a quarter of the rate.
    # The copies to the device are not slowed.
    slow_s, quick_s = (
        explained(settings).account.time_s["offload"] for settings in (f"{small} {cxl}", small)
    )
    assert 2 < slow_s / quick_s < 1 / 3 + 4 * 2 / 3


def test_memory_goes_by_the_longest_batch_and_speed_by_real_tokens():
    def prediction(words):
        return explained(
            f"{LLAMA} job.seq_len=4096 recipe.micro_batch=4 {words}"
        ).estimate.prediction

    full, padded, packed = map(
        prediction, ("", "job.lengths=600,4096", "job.lengths=600,4096 job.packing=true")
    )
    assert padded.peak_bytes == packed.peak_bytes == full.peak_bytes
    assert padded.step_time_s < 0.7 * full.step_time_s
    assert padded.tokens_per_s_per_device * padded.step_time_s == pytest.approx(8 * 600, rel=1e-3)
    assert (
        2 * padded.tokens_per_s_per_device
        < full.tokens_per_s_per_device
        < packed.tokens_per_s_per_device
    )
