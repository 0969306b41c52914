"""Which recipes are legal. Each rule gives the legal values of one field, given the fields before it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from autotune.rules.jobs import check_job
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Precision, Recipe, Recompute


@dataclass(frozen=True)
class Legal:
    values: tuple[Choice, ...]
    rule: str

    def refusal(self, field: str, *refused: Choice) -> str:
        way_out = f"Legal values: {as_typed(*self.values)}." if self.values else "No value is legal."
        return f"recipe.{field}={as_typed(*refused)} is illegal: {self.rule}. {way_out}"


def as_typed(*values: Choice) -> str:
    return ",".join(str(value).lower() for value in values)


def divisors(number: int) -> tuple[int, ...]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def _tp(problem: Problem, _: Recipe) -> Legal:
    model, job, cluster = problem.model, problem.job, problem.cluster
    splits = divisors(math.gcd(model.kv_heads, model.ffn_hidden, cluster.devices_on_a_node))
    return Legal(
        tuple(tp for tp in splits if job.global_batch % (cluster.devices // tp) == 0),
        f"tp must divide model.kv_heads={model.kv_heads}, model.ffn_hidden={model.ffn_hidden} and the "
        f"{cluster.devices_on_a_node} devices of a node, and cluster.devices={cluster.devices} / tp must divide "
        f"job.global_batch={job.global_batch}",
    )


def _sequence_parallel(problem: Problem, recipe: Recipe) -> Legal:
    possible = recipe.tp > 1 and problem.job.seq_len % recipe.tp == 0
    return Legal(
        (False, True) if possible else (False,),
        f"sequence parallelism needs a tp above 1 that divides job.seq_len={problem.job.seq_len}, "
        f"and tp is {recipe.tp}",
    )


def _micro_batch(problem: Problem, recipe: Recipe) -> Legal:
    dp = problem.dp(recipe)
    return Legal(
        divisors(problem.job.global_batch // dp),
        f"micro_batch x dp must divide job.global_batch={problem.job.global_batch}, and dp is {dp} at tp={recipe.tp}",
    )


def _zero(problem: Problem, _: Recipe) -> Legal:
    return Legal((0, 1, 2, 3), "ZeRO has stages 0 to 3")


def _recompute(problem: Problem, _: Recipe) -> Legal:
    return Legal(get_args(Recompute), "the trainer has no such recompute mode")


def _precision(problem: Problem, _: Recipe) -> Legal:
    cluster = problem.cluster
    # Torch has CPU kernels for every format here, however slow.
    runnable = (name for name in get_args(Precision) if name in ("fp32", *cluster.formats) or cluster.platform == "cpu")
    return Legal(tuple(runnable), f"the trainer cannot run that format on {cluster.device}")


RULES: dict[str, Callable[[Problem, Recipe], Legal]] = {
    "tp": _tp,
    "sequence_parallel": _sequence_parallel,
    "micro_batch": _micro_batch,
    "zero": _zero,
    "recompute": _recompute,
    "precision": _precision,
}


def check_recipe(problem: Problem, recipe: Recipe) -> None:
    """Raise BadInput with the first rule that the job or the recipe breaks."""
    check_job(problem)
    for field, rule in RULES.items():
        legal, value = rule(problem, recipe), getattr(recipe, field)
        if value not in legal.values:
            raise BadInput(legal.refusal(field, value))
