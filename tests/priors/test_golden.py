"""The prior's figures for the recipes in golden.yaml, so that no change shifts them unseen.

If a change is meant to shift them, write them again and let the diff show by how much:

    .venv/bin/python tests/priors/test_golden.py
"""

from pathlib import Path

import pytest
import yaml

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.units import GIB

GOLDEN_FILE = Path(__file__).with_name("golden.yaml")
PROBLEMS = yaml.safe_load(GOLDEN_FILE.read_text())


def figures_by_recipe(settings, recipes):
    problem = load_request(settings.split()).problem
    whole_recipes = [completed(problem, stated_fields(recipe), checked=True) for recipe in recipes]
    estimates = estimate_recipes(problem, Recipes.of(whole_recipes))
    return {
        recipe: {
            "step_s": float(estimates.step_time_s[row]),
            "peak_gib": float(estimates.reserved_bytes[row] / GIB),
        }
        for row, recipe in enumerate(recipes)
    }


def stated_fields(recipe):
    pairs = (word.split("=") for word in recipe.split())
    return {"precision": "bf16"} | {field: yaml.safe_load(value) for field, value in pairs}


@pytest.mark.parametrize("settings", PROBLEMS)
def test_the_prior_gives_the_recorded_figures(settings):
    recorded = PROBLEMS[settings]
    for recipe, figures in figures_by_recipe(settings, recorded).items():
        assert figures == pytest.approx(recorded[recipe], rel=1e-9), recipe


if __name__ == "__main__":
    blocks = []
    for settings, recipes in PROBLEMS.items():
        lines = [f"{settings}:"]
        for recipe, figures in figures_by_recipe(settings, recipes).items():
            cells = ", ".join(f"{name}: {figure:#.11g}" for name, figure in figures.items())
            lines.append(f"  {recipe}: {{{cells}}}")
        blocks.append("\n".join(lines) + "\n")
    GOLDEN_FILE.write_text("\n".join(blocks))
