"""One exported module runs on both releases of torchtitan, but each lacks something."""

from autotune.frameworks.cautions import Caution
from autotune.frameworks.torchtitan.families import QWEN3_5, family_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe

OLDER, CURRENT = "0.3", "0.4"
LARGER_SIZES = tuple(range(2, 257))

ONLY_IN_OLDER = (
    Caution(
        "torchtitan 0.4 has no FP8 but MXFP8, so this recipe needs 0.3.",
        lambda _, recipe: recipe.precision == "fp8",
    ),
    Caution(
        "torchtitan 0.4 cannot split experts by tp, so this recipe needs 0.3.",
        lambda problem, recipe: problem.model.experts and recipe.ep < recipe.tp,
        ways_out=({"tp": (1,)}, {"ep": LARGER_SIZES}),
    ),
    Caution(
        "torchtitan 0.4 has no tp_overlap in a precision under 16 bits, so this recipe needs 0.3.",
        lambda _, recipe: recipe.tp_overlap and recipe.precision in ("mxfp8", "nvfp4"),
        ways_out=({"tp_overlap": (False,)},),
    ),
)
CAUTIONS = (
    *ONLY_IN_OLDER,
    Caution(
        "torchtitan 0.3 warns that a precision under 16 bits is slow without compile.",
        lambda _, recipe: recipe.precision in LOW_PRECISIONS and not recipe.compile,
        ways_out=({"compile": (True,)},),
    ),
    Caution(
        "torchtitan warns of a pipeline with fewer micro-batches than chunks.",
        lambda problem, recipe: problem.accumulation_steps(recipe) < recipe.pp * recipe.vpp,
        ways_out=({"vpp": (1,)}, {"pp": (1,)}),
    ),
)


def refusals(problem: Problem, recipe: Recipe) -> dict[str, str]:
    """Return why each release that cannot run the recipe cannot."""
    reasons = {}
    for caution in ONLY_IN_OLDER:
        if caution.applies(problem, recipe):
            reasons[CURRENT] = caution.sentence
    if family_of(problem.model) is QWEN3_5:
        reasons[OLDER] = (
            "torchtitan 0.3 builds Qwen 3.5 only with a vision tower, so this needs 0.4."
        )
    return reasons
