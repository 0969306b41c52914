"""What a trace can stand in for, and which slices a recipe's time is put together from."""

from dataclasses import replace

from autotune.rules.stages import chunk_layers
from autotune.schema.problem import Problem
from autotune.schema.readings import LayerKind
from autotune.schema.recipe import LOW_PRECISIONS, MATRIX_OPTIMIZERS, Recipe
from autotune.schema.strategies import recomputed_layers

PROXY_MICRO_BATCHES = 3  # the first gathers and the last reduces. All between them are alike
SLICE_LAYERS = 3  # at the least


def untraceable(problem: Problem, recipe: Recipe) -> str | None:
    """The setting that a trace cannot follow, and why."""
    reasons = {
        "compile=true, since the compiler plans its own buffers": recipe.compile,
        f"optimizer={recipe.optimizer}, whose step torchao compiles": recipe.optimizer.endswith(
            "8bit"
        ),
        f"optimizer={recipe.optimizer} with zero=1, which deals its matrices out unevenly": (
            recipe.optimizer in MATRIX_OPTIMIZERS and recipe.zero == 1
        ),
        "token_rounding=true, whose shapes depend on the router's scores": recipe.token_rounding,
        "job.expert_imbalance=null, which leaves the shapes to the router's scores": (
            problem.model.experts and problem.job.expert_imbalance is None
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def layer_kinds(problem: Problem, recipe: Recipe) -> list[LayerKind]:
    """Of each layer."""
    model, seq_len = problem.model, problem.job.seq_len
    return [
        LayerKind(
            sparse=bool(model.experts) and number >= model.dense_layers,
            windowed=(model.window_of(number) or seq_len) < seq_len,
            quantised=recipe.precision in LOW_PRECISIONS
            and number < model.layers - recipe.bf16_last_layers,
            recomputed=recipe.recompute != "none"
            and number in chunk[: recomputed_layers(recipe.recompute_share, len(chunk))],
        )
        for chunk in chunk_layers(model, seq_len, recipe.pp * recipe.vpp)
        for number in chunk
    ]


def slices_of(problem: Problem, recipe: Recipe) -> list[Recipe]:
    """A slice has no schedule and no overlap, and recomputes all of its layers or none. So many recipes share one."""
    unscheduled = replace(recipe, vpp=1, pp_schedule="1f1b", tp_overlap=False, recompute_share=1.0)
    recomputed = dict.fromkeys(kind.recomputed for kind in layer_kinds(problem, recipe))
    return [unscheduled if each else replace(unscheduled, recompute="none") for each in recomputed]


def slice_layers(problem: Problem, recipe: Recipe) -> list[int]:
    """The first of each kind, and then more of the commonest."""
    kinds = layer_kinds(problem, recipe)
    chosen = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    commonest = max(dict.fromkeys(kinds), key=kinds.count)
    more = [
        number for number, kind in enumerate(kinds) if kind == commonest and number not in chosen
    ]
    return sorted(chosen + more[: max(0, SLICE_LAYERS - len(chosen))])
