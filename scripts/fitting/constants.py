"""Count the figures of the cost model that no fit to run tables sets."""

import ast
from pathlib import Path

import autotune
from autotune.inputs.config.presets import find_presets

PACKAGE = Path(autotune.__file__).parent
COST_MODEL = ("priors/**/*.py", "workload/**/*.py", "schema/formats.py", "planning/unstated.py")


def count_named_constants() -> int:
    """Return how many numbers the cost model's named constants hold."""
    count = 0
    for pattern in COST_MODEL:
        for path in PACKAGE.glob(pattern):
            for statement in ast.parse(path.read_text(encoding="utf-8")).body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    count += sum(map(_is_number, ast.walk(statement)))
    return count


def count_assumed_in_catalogue() -> int:
    """Return how many figures of the devices and instances are marked as assumed."""
    presets = find_presets()["cluster"].values()
    return sum(preset.path.read_text(encoding="utf-8").count("  # assumed") for preset in presets)


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)
