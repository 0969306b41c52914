"""Which matrices the built-in trainer quantises, and why the others stay in BF16."""

from collections import defaultdict

from autotune.schema.cluster import Cluster
from autotune.schema.formats import Format, bits_of, format_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Recipe, Scaling
from autotune.workload.blocks.experts import EXPERTS_PATH
from autotune.workload.matrices import Matrix

FLOPS_PER_WEIGHT = 6  # for one token, in the three matmuls of a training step
SENSITIVE = "most sensitive to error"


def matrices(model: Model) -> dict[str, Matrix]:
    """Return the matrices that may be quantised, by their path in a layer."""
    return model.stack.matrices


def passed_over(
    problem: Problem, tp: int, ep: int, precision: Precision, scaling: Scaling | None
) -> dict[str, str]:
    """Return the paths of the matrices that stay in BF16 in every layer, each with the reason."""
    low_format = format_of(precision, scaling)
    if low_format is None:
        return {}
    multiple = low_format.multiple
    break_even = _break_even(problem.cluster, precision, low_format)
    impossible, too_small = {}, {}
    for path, matrix in matrices(problem.model).items():
        ranks = max(1, tp // ep) if path == EXPERTS_PATH else tp
        inputs, outputs = map(int, matrix.sides(ranks))
        if inputs % multiple or outputs % multiple:
            impossible[path] = f"a rank's sides are not multiples of {multiple}"
        elif matrix.split == "none" and tp > 1 and bits_of(precision) == 4:
            impossible[path] = (
                "tp repeats them, and each rank would round their gradients differently"
            )
        elif inputs * outputs / (inputs + outputs) < break_even:
            too_small[path] = "too small to win back their casts"
    # If nothing would gain, the format still runs as it was asked for, and its time shows the loss.
    if len(impossible) + len(too_small) == len(matrices(problem.model)):
        return impossible
    return impossible | too_small


def _break_even(cluster: Cluster, precision: Precision, low_format: Format) -> float:
    """Return the inputs x outputs / (inputs + outputs) at which a matrix wins back its casts.

    A token's matmuls grow with the product of the sides, and its casts with their sum.
    """
    bf16_rate, low_rate = cluster.peak_flops_per_s("bf16"), cluster.peak_flops_per_s(precision)
    if not (bf16_rate and low_rate and low_rate > bf16_rate and cluster.memory_gb_per_s):
        return 0
    cast_s = low_format.cast_bytes / (cluster.memory_gb_per_s * 1e9)
    saved_s = FLOPS_PER_WEIGHT * (1 / bf16_rate - 1 / low_rate)
    return cast_s / saved_s


def kept_in_bf16(problem: Problem, recipe: Recipe) -> dict[str, list[str]]:
    """Return all that a low precision leaves in BF16, by reason. For 16 bits or more, nothing."""
    if recipe.precision not in LOW_PRECISIONS:
        return {}
    kept: dict[str, list[str]] = defaultdict(list)
    kept[SENSITIVE] = ["head", "router"] if problem.model.experts else ["head"]
    reasons = passed_over(problem, recipe.tp, recipe.ep, recipe.precision, recipe.scaling)
    for path, reason in reasons.items():
        kept[reason].append(path)
    if recipe.bf16_last_layers:
        numbers = range(problem.model.layers)[-recipe.bf16_last_layers :]
        reason = f"recipe.bf16_last_layers={recipe.bf16_last_layers}"
        kept[reason] = [f"layer {number}" for number in numbers]
    return dict(kept)
