"""torchtitan 0.3's `flash` is FlexAttention, so naming that kernel gains nothing."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import completed, legal_values
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.recipe import SIMPLEST
from support.requests import request_of


@pytest.mark.parametrize(
    "words", ["model=llama3-8b cluster=b200", "model=deepseek-v3 cluster=h100"]
)
def test_flash_and_flex_have_one_estimate(words):
    words += " model.layers=4 cluster.devices=8 framework=torchtitan"
    problem = request_of(words).problem
    stated = {"precision": "bf16", "micro_batch": 1}
    recipes = [
        completed(problem, stated | {"attention_kernel": name}) for name in ("flash", "flex")
    ]
    flash_s, flex_s = estimate_recipes(problem, Recipes.of(recipes)).step_time_s
    assert flash_s == flex_s


@pytest.mark.parametrize("choices", ["flash,flex", "flash,flash2,flash3,flash4"])
def test_auto_keeps_flash_where_it_is_a_back_ends_only_name(choices):
    words = "model=llama3-8b cluster=h100 framework=torchtitan"
    problem = request_of(words).problem
    framework = replace(problem.framework, choices={"attention_kernel": tuple(choices.split(","))})
    problem = replace(problem, framework=framework)
    assert "flash" in legal_values(problem, "attention_kernel", SIMPLEST.values).searched
