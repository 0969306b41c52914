"""A knob such as DeepEP needs a library that the user may lack. One failed trial shows that."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.priors.columns import Grid
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.recipe import SETTLED_BY_TRIAL, SIMPLEST, Choice
from autotune.search.observations import Observation


def shares_a_failed_knob(grid: Grid, observations: Sequence[Observation]) -> NDArray[np.bool_]:
    """Return whether each row has all the knobs that a trial failed with, and none has run with.

    The prior may expect much of them, and would otherwise spend every trial on the same error.
    """
    failed = [seen.row for seen in observations if seen.fitted is None and not seen.untimed]
    ran = [seen.row for seen in observations if seen.fitted]
    is_doomed = _has_a_failed_kernel(grid, failed, ran)
    if not (failed and ran):  # Until something has run, the fault may lie anywhere.
        return is_doomed
    proven = set().union(*(_knobs_that_are_on(grid, row) for row in ran))
    for row in failed:
        if suspects := _knobs_that_are_on(grid, row) - proven:
            is_doomed[grid.rows_with(dict(suspects))] = True
    return is_doomed


def _has_a_failed_kernel(grid: Grid, failed: list[int], ran: list[int]) -> NDArray[np.bool_]:
    """Return whether each row names an attention kernel that has failed twice and never run.

    The best recipes all name the same one, so this does not wait until something has run. One
    failure is not enough, since it may be another setting's.
    """
    is_doomed = np.zeros(len(grid), bool)
    field = "attention_kernel"
    if not failed or field not in grid.fields:
        return is_doomed
    proven = {grid.row(row, [field])[field] for row in ran}
    for kernel, failures in Counter(grid.row(row, [field])[field] for row in failed).items():
        if kernel in NAMED_KERNELS and kernel not in proven and failures >= 2:
            is_doomed[grid.rows_with({field: kernel})] = True
    # With no other kernel to turn to, the sweep goes on until it has an error to report.
    return ~is_doomed if is_doomed.all() else is_doomed


def _knobs_that_are_on(grid: Grid, row: int) -> set[tuple[str, Choice]]:
    values = grid.row(row, [field for field in SETTLED_BY_TRIAL if field in grid.fields])
    return {(field, value) for field, value in values.items() if value != getattr(SIMPLEST, field)}
