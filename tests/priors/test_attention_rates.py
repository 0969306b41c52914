"""Each named attention kernel has its own rates, which published figures check."""

from dataclasses import replace
from functools import cache

import pytest

from autotune.frameworks.legality import completed
from autotune.priors.columns import Recipes
from autotune.priors.findings import findings_of
from autotune.priors.layouts import Layouts
from autotune.priors.predict import predict
from autotune.priors.rates import achieved_rates
from autotune.priors.time.attention import attention_cost
from autotune.rules.fields.attention import attention_calls
from support.requests import problem_of

LLAMA = "model=llama3-8b job.seq_len=8192"
PACKED = "job.lengths=600,2048 job.packing=true"
cached_problem = cache(problem_of)


def recipe_of(problem, kernel):
    return completed(problem, {"attention_kernel": kernel, "precision": "bf16", "zero": 3})


def seconds(words, kernel):
    """Return the time of one layer's attention, forward and backward."""
    problem = cached_problem(f"{LLAMA} {words}")
    layouts = Layouts(problem, Recipes.of([recipe_of(problem, kernel)]))
    rates = achieved_rates(problem.cluster)
    [call] = attention_calls(problem.model)
    costs = attention_cost(layouts, rates, call, rates.bf16_flops_per_s)
    return costs.forward["attention"], costs.backward["attention"]


@pytest.mark.parametrize(
    ("device", "kernel", "beside", "forward", "backward"),
    [
        ("a100-80gb", "flex", "flash2", 0.90, 0.85),
        ("h100", "cudnn", "flash3", 529 / 602, 0.89),
        ("h100", "flex", "flash3", 0.6, 0.54),
        ("b200", "flex", "flash4", (1.6 * 3.2) ** -0.5, (1.85 * 2.3) ** -0.5),
    ],
)
def test_the_published_ratios_that_are_inputs_reach_both_passes(
    device, kernel, beside, forward, backward
):
    passes = zip(*(seconds(f"cluster={device}", name) for name in (beside, kernel)), strict=True)
    assert [other_s / own_s for other_s, own_s in passes] == pytest.approx(
        [forward, backward], rel=0.03
    )


@pytest.mark.parametrize(
    ("device", "faster", "slower", "published"),
    [
        # The fit of flash2_share to training runs starts from the first, and may leave it.
        ("h100", "flash3", "flash2", 602 / 333),
        ("h100", "cudnn", "flash2", 529 / 333),
        ("h100", "flash3", "flex", 602 / 369),  # Triton's own kernel
        ("b200", "flash4", "flex", 2.7),  # the same, at best
    ],
)
def test_the_published_ratios_that_are_not_inputs_are_met_within_a_fifth(
    device, faster, slower, published
):
    fast_s, slow_s = (seconds(f"cluster={device}", name)[0] for name in (faster, slower))
    assert slow_s / fast_s == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize(("framework", "kernel"), [("native", "flash2"), ("megatron", "cudnn")])
def test_one_kernel_has_one_time_under_both_its_names(framework, kernel):
    words = f"cluster=h100 framework={framework}"
    assert seconds(words, kernel) == seconds(words, "flash")


def test_dropout_slows_cudnn_only_where_it_is_run():
    stated = cached_problem(f"{LLAMA} cluster=h100 model.dropout=0.1")
    from_a_config = replace(stated, job=replace(stated.job, stated=()))

    def gain(problem):
        recipes = [recipe_of(problem, kernel) for kernel in ("flash2", "cudnn")]
        flash2, cudnn = predict(problem, recipes).values()
        return flash2.step_time_s / cudnn.step_time_s

    assert gain(stated) == pytest.approx(1)
    assert gain(from_a_config) > 1.1
    in_transformers = problem_of(f"{LLAMA} cluster=h100 model.dropout=0.1 framework=transformers")
    assert gain(in_transformers) == pytest.approx(1)


def test_a_window_is_masked_in_cudnn_and_not_in_flex():
    problem = problem_of(f"{LLAMA} cluster=h100 model.sliding_window=1024")
    recipes = [recipe_of(problem, kernel) for kernel in ("flash", "flex", "cudnn")]
    flash, flex, cudnn = (found.peak_bytes for found in predict(problem, recipes).values())
    assert flash == flex < cudnn


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cluster=h100 model.sliding_window=4096", ["recipe.attention_kernel=flash3"]),
        (f"cluster=b200 {PACKED}", ["recipe.attention_kernel=flash4"]),
        # Torch itself picks cuDNN for these, and no kernel is clearly faster than that.
        ("cluster=h100", []),
        ("cluster=b200 framework=transformers", []),
        ("cluster=a100-80gb", []),
        ("cluster=h100 framework=automodel", []),
        ("cluster=h100 framework=torchtitan", []),
    ],
)
def test_a_clearly_faster_kernel_is_a_finding(words, expected):
    problem = cached_problem(f"{LLAMA} {words}")
    findings = findings_of(problem, recipe_of(problem, "flash"))
    fixes = [finding.fix[0] for finding in findings if finding.rule == "slow_attention_kernel"]
    assert fixes == expected
