"""A run table's row may leave settings unstated. It then stands for several possible runs."""

from dataclasses import replace
from typing import Any, NamedTuple

from autotune.frameworks.legality import legal_values
from autotune.inputs.tables.run_row import RunRow
from autotune.schema.pools import with_settings
from autotune.schema.recipe import IMPLIED_FIELDS, Choice

RECOMPUTE_MODES = ("none", "selective", "full")
# The other settings that people change without saying so, with the values that they choose among.
SWITCHES: dict[str, tuple[Choice, ...]] = {
    "zero": (0, 1),
    "tp_overlap": (False, True),
    "fused_loss": (False, True),
    "moe_dispatcher": ("alltoall", "deepep"),
    "compile": (False, True),
}
# Stating the one settles the other.
SETTLED_BY = {implied: field for field, implied in IMPLIED_FIELDS.items()}
# No column gives the release. This is how the Trainer of Transformers 4 differs from its profile.
TRANSFORMERS_4: dict[str, Any] = {
    "fused_optimizer": False,
    "reentrant_recompute": True,
    "sharding": "fsdp1",
    "rl_sharding": "fsdp1",
}
# The odds against the default are assumed. Reports often pass over checkpointing and the machine,
# but seldom over a switch that somebody turned on.
ODDS_IF_OFTEN_OMITTED = 0.2
ODDS_IF_SELDOM_OMITTED = 0.05
# People seldom keep a setting that runs out of memory if another fits. This share is assumed too.
KEPT_THOUGH_UNFIT = 0.1


class PossibleRun(NamedTuple):
    """One run that a row may describe, with its odds before memory is taken into account."""

    row: RunRow
    odds: float


def possible_runs(row: RunRow) -> list[PossibleRun]:
    """Return the row as it most likely ran, and then with each unstated setting changed in turn."""
    row, *releases = _in_each_release(row)
    often_omitted = [
        *releases,
        *_with_other_values(row, "recompute", RECOMPUTE_MODES),
        *_with_half_recomputed(row),
        *_with_other_tf32(row),
        *_on_larger_hosts(row),
        *_with_bridges(row),
    ]
    runs = [PossibleRun(row, 1.0)]
    runs += [PossibleRun(other, ODDS_IF_OFTEN_OMITTED) for other in often_omitted]
    for field, choices in SWITCHES.items():
        others = _with_other_values(row, field, choices)
        runs += [PossibleRun(other, ODDS_IF_SELDOM_OMITTED) for other in others]
    return runs


def unstated_columns(row: RunRow) -> frozenset[str]:
    """Return the recipe's settings that the row leaves to be guessed."""
    return frozenset({"recompute", *SWITCHES}) - row.stated


def weight_of(run: PossibleRun, fit_probability: float) -> float:
    """Return a possible run's weight among its row's. It reads none of the row's results."""
    return run.odds * (fit_probability + KEPT_THOUGH_UNFIT * (1 - fit_probability))


def _in_each_release(row: RunRow) -> list[RunRow]:
    """Return the run in each release of its framework, with the likeliest first."""
    problem = row.problem
    if problem.framework.model_code != "transformers":
        return [row]
    framework = replace(problem.framework, **TRANSFORMERS_4)
    earlier = replace(row, problem=replace(problem, framework=framework))
    # Transformers 5 deprecates FSDP1.
    return [earlier, row] if row.recipe.sharding_backend == "fsdp1" else [row, earlier]


def _on_larger_hosts(row: RunRow) -> list[RunRow]:
    """Return a run that offloads as if its host had room. A GPU's name does not say how much."""
    problem = row.problem
    if row.recipe.offload == "none" or "host_memory_gib" in row.stated:
        return []
    cluster = with_settings(problem.cluster, host_memory_bytes=None, host_tiers=())
    return [replace(row, problem=replace(problem, cluster=cluster))]


def _with_bridges(row: RunRow) -> list[RunRow]:
    """Return a run on PCIe cards as if their optional NVLink bridges were fitted."""
    problem, cluster = row.problem, row.problem.cluster
    take_bridges = all(part.bridge_gb_per_s for part in cluster.kinds)
    if "bridged" in row.stated or not take_bridges or cluster.devices_on_a_node % 2:
        return []
    return [replace(row, problem=replace(problem, cluster=with_settings(cluster, bridged=True)))]


def _with_other_values(row: RunRow, field: str, choices: tuple[Choice, ...]) -> list[RunRow]:
    """Return the run with each other legal value of a recipe field, unless the row states it."""
    default = getattr(row.recipe, field)
    if field in row.stated or SETTLED_BY.get(field) in row.stated or default not in choices:
        return []
    legal = legal_values(row.problem, field, row.recipe.values)
    rows = []
    for value in choices:
        if value != default and legal.allows(value):
            change: dict[str, Any] = {field: value}
            rows.append(replace(row, recipe=replace(row.recipe, **change)))
    return rows


def _with_half_recomputed(row: RunRow) -> list[RunRow]:
    """Return the run with checkpointing in every other layer, if the row allows that."""
    if row.stated & {"recompute", "recompute_share", "recompute_modules"}:
        return []
    recipe = replace(row.recipe, recompute="full", recompute_share=0.5)
    for field in ("recompute", "recompute_share"):
        if not legal_values(row.problem, field, recipe.values).allows(getattr(recipe, field)):
            return []
    return [replace(row, recipe=recipe)]


def _with_other_tf32(row: RunRow) -> list[RunRow]:
    """Return a run in fp32 with TF32 switched the other way, if its device has that."""
    problem = row.problem
    if "tf32" in row.stated or row.recipe.precision != "fp32" or not problem.cluster.tf32_tflops:
        return []
    job = replace(problem.job, tf32=not problem.tf32)
    return [replace(row, problem=replace(problem, job=job))]
