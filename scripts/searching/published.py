"""Turn the groups of published run tables into sweeps to replay."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.measurements import observations_of, prior_of
from autotune.schema.units import GIB
from fitting.runs import PublishedRun
from searching.sweep import Sweep, device_seconds_of, trial_cost

# A group in which all fits needs many runs to tell methods apart. An OOM makes a small one a test.
FEWEST_TIMED = 8
FEWEST_RUNS_WITH_AN_OOM = 6
FEWEST_TIMED_WITH_AN_OOM = 2
FEWEST_GROUPS = 5
CAPS_GIB = (60, 40, 24)
STARTUP_S = 60  # assumed: no table gives it

Group = list[RunRow]


def groups_by_table(
    runs: Sequence[PublishedRun], failed_is_oom: Collection[str] = ()
) -> dict[str, list[Group]]:
    """Return the groups that are worth a replay, of each table that has enough of them.

    In the tables that `failed_is_oom` names, a run that failed is taken to have run out of memory.
    """
    groups: dict[tuple[str, str], Group] = defaultdict(list)
    for run in runs:
        row = run.row
        if row and row.status == "failed" and run.table in failed_is_oom:
            row = replace(row, status="oom")
        if row and (row.finished or row.status == "oom"):
            groups[run.table, run.group].append(row)

    by_table = defaultdict(list)
    for (table, _), rows in groups.items():
        # Rows that do not say what they recomputed are not recipes.
        if _is_large_enough(rows) and all("recompute" in row.stated for row in rows):
            by_table[table].append(rows)
    return {table: own for table, own in by_table.items() if len(own) >= FEWEST_GROUPS}


def _candidates_of(rows: Group) -> Group:
    """Return the rows that have an outcome to reveal. One with only a peak has it under a cap."""
    return [row for row in rows if row.timed or row.status == "oom"]


def _is_large_enough(group: Group) -> bool:
    rows = _candidates_of(group)
    timed = sum(row.timed for row in rows)
    if has_ooms(rows):
        return len(rows) >= FEWEST_RUNS_WITH_AN_OOM and timed >= FEWEST_TIMED_WITH_AN_OOM
    return timed >= FEWEST_TIMED


def has_ooms(rows: Group) -> bool:
    """Return whether any of the rows ran out of memory."""
    return any(row.status == "oom" for row in rows)


def capped_groups(groups: Sequence[Group]) -> Iterator[Group]:
    """Yield each group under each cap on memory that leaves it both timed runs and OOMs."""
    for rows, cap_gib in product(groups, CAPS_GIB):
        capped = [_capped(row, cap_gib) for row in rows]
        if any(row.timed for row in capped) and has_ooms(capped):
            yield capped


def _capped(row: RunRow, cap_gib: float) -> RunRow:
    """Return the row as it would have ended on a device with this much memory."""
    cluster = replace(row.problem.cluster, memory_bytes=round(cap_gib * GIB))
    overflows = (row.reserved_bytes or 0) > cap_gib * GIB
    status = "oom" if overflows else row.status
    return replace(row, problem=replace(row.problem, cluster=cluster), status=status)


def sweep_of(group: Group, seed: int) -> Sweep:
    """Return the sweep of a group. The step that runs out of memory takes the prior's time."""
    rows = _candidates_of(group)
    prior = prior_of(rows)
    outcomes = observations_of(rows, prior)
    fits = np.array([row.timed for row in rows])
    speed = np.where(fits, [outcome.speed or 0 for outcome in outcomes], prior.speed)
    device_seconds = [
        device_seconds_of(row.problem, STARTUP_S, speed[index], fits[index])
        for index, row in enumerate(rows)
    ]
    # Some groups span several global batches, and the sampler takes one size of step.
    by_size = sorted(rows, key=lambda row: row.problem.job.tokens_per_step)
    return Sweep(
        prior=prior,
        outcomes=outcomes,
        cost=trial_cost(by_size[len(rows) // 2].problem, STARTUP_S),
        speed=speed,
        fits=fits,
        device_seconds=np.array(device_seconds),
        seed=seed,
    )


def with_memory_bias(sweep: Sweep, bias: float) -> Sweep:
    """Return the sweep with a prior whose every peak is off by this share."""
    prior, scale = sweep.prior, 1 + bias
    biased = replace(prior, peak_bytes=scale * prior.peak_bytes, fullness=scale * prior.fullness)
    return replace(sweep, prior=biased)


def without_peaks(sweep: Sweep) -> Sweep:
    """Return the sweep with trials that show only whether they fit."""
    outcomes = [replace(outcome, peak_bytes=None) for outcome in sweep.outcomes]
    return replace(sweep, outcomes=outcomes)
