"""Fit everything that the prior takes from run tables, with any of the tables left out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.predict import PredictedRow, predict_rows
from autotune.priors.evidence import Evidence, hardware_of, techniques_of
from autotune.priors.time.step import TRANSFERS
from autotune.priors.uncertainty import exposures, unseen_in
from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework
from autotune.schema.pools import with_pools
from fitting.coefficients import (
    Coefficient,
    Group,
    device_starts,
    framework_groups,
    generation_group,
    profile_groups,
    profile_starts,
    quantities_for,
)
from fitting.errors import covering_deviation, fit_errors
from fitting.runs import PublishedRun, table_weights
from fitting.timed_runs import TimedRuns

# A larger table is thinned to so many timed runs, and as many with a peak, to keep a fit quick.
MOST_RUNS_OF_A_TABLE = 150
# A row's likeliest run is chosen with this error of memory, and not with a fitted one.
NEUTRAL_MEMORY_ERROR = 0.15
# The errors of a framework that is not known are so much larger. Too few tables show by how much,
# so it is assumed.
WIDENING = 1.3

Tables = frozenset[str]


@dataclass(frozen=True, kw_only=True)
class PriorFit:
    """All the figures that come from run tables."""

    coefficients: Mapping[Coefficient, float]
    evidence: Evidence
    time_error: float
    memory_error: float
    timed_profiles: frozenset[Group]

    def of_profile(self, framework: Framework) -> dict[str, float]:
        """Return the fitted keys of a shipped profile."""
        groups = framework_groups(framework)
        overheads = quantities_for(groups, self.coefficients, profile_starts(framework))
        own_groups = profile_groups(framework.name)
        has_runs = not self.timed_profiles.isdisjoint(own_groups)
        return overheads | {
            "time_error": self.time_error * (1 if has_runs else WIDENING),
            # A profile's memory is from its source, so only that of `generic` is a guess.
            "memory_error": self.memory_error * (1 if own_groups else WIDENING),
        }

    def of_device(self, cluster: Cluster) -> dict[str, float]:
        """Return the fitted keys of the cluster's device."""
        return quantities_for(
            [generation_group(cluster)], self.coefficients, device_starts(cluster)
        )

    def applied_to(self, rows: Sequence[RunRow]) -> list[RunRow]:
        """Return the rows with this fit's figures in place of the shipped ones."""
        problems = {}
        for problem in {row.problem for row in rows}:
            problems[problem] = replace(
                problem,
                framework=replace(problem.framework, **self.of_profile(problem.framework)),
                cluster=self._with_fitted_rates(problem.cluster),
            )
        return [replace(row, problem=problems[row.problem]) for row in rows]

    def _with_fitted_rates(self, cluster: Cluster) -> Cluster:
        if cluster.pools:
            return with_pools(cluster, [self._with_fitted_rates(pool) for pool in cluster.pools])
        return cluster.with_rates(self.of_device(cluster))


class PriorFitter:
    """Fits the prior to some published runs, again and again with other tables left out."""

    def __init__(self, runs: Sequence[PublishedRun]) -> None:
        # A fitted figure belongs to one kind of device, so runs on mixed ones are only scored.
        finished = [run for run in runs if run.ok and run.row and not run.row.problem.cluster.pools]
        timed = _thinned([run for run in finished if run.row and run.row.timed])
        sized = _thinned([run for run in finished if run.row and run.row.has_peak])
        rows = [predicted.row for predicted in _likeliest(timed)]
        self._timed = TimedRuns(rows, [run.table for run in timed])
        self._sized = list(zip((run.table for run in sized), _likeliest(sized), strict=True))
        self._coefficients = cache(self._timed.fit)

        self._features: dict[str, set[str]] = defaultdict(set)
        for run, row in zip(timed, rows, strict=True):
            self._features[run.table].update(hardware_of(row.problem))
            self._features[run.table].update(techniques_of(row.problem, row.recipe))

    def without(self, *tables: str) -> PriorFit:
        """Return the fit to all the other tables."""
        left_out = frozenset(tables)
        errors = self._time_errors(left_out)
        time_error = errors.pop("time_error")
        return PriorFit(
            coefficients=self._coefficients(left_out),
            evidence=Evidence(**errors, seen=self._seen(left_out)),
            time_error=time_error,
            memory_error=self._memory_error(left_out),
            timed_profiles=self._timed_profiles(left_out),
        )

    def _time_errors(self, left_out: Tables) -> dict[str, float]:
        """Return the errors on each remaining table, when that is left out as well."""
        timed = self._timed
        residuals, sizes, tables = [], [], []
        for table in sorted(self._features.keys() - left_out):
            unseen = left_out | {table}
            seconds = timed.seconds(self._coefficients(unseen))
            transfer_shares = seconds.total_of(*TRANSFERS) / seconds.total
            launch_shares = seconds["launch"] / seconds.total
            seen = self._seen(unseen)
            places = np.flatnonzero(timed.tables == table)
            residuals += timed.residuals(seconds)[places].tolist()
            tables += [table] * len(places)
            for place in places:
                problem, recipe = timed.rows[place].problem, timed.rows[place].recipe
                shares = transfer_shares[place], launch_shares[place]
                unlike = unseen_in(problem, recipe, seen)
                sizes.append({"time_error": 1.0} | exposures(problem, unlike, *shares))
        return fit_errors(np.array(residuals), sizes, table_weights(tables))

    def _memory_error(self, left_out: Tables) -> float:
        """Return the error of a peak that is all activations. Nothing else of memory is fitted."""
        residuals, tables = [], []
        for table, predicted in self._sized:
            if table not in left_out and predicted.memory_ratio:
                error_share = predicted.memory_error / NEUTRAL_MEMORY_ERROR
                residuals.append(np.log(predicted.memory_ratio) / error_share)
                tables.append(table)
        if not tables:
            return NEUTRAL_MEMORY_ERROR
        return covering_deviation(np.array(residuals), table_weights(tables))

    def _timed_profiles(self, left_out: Tables) -> frozenset[Group]:
        groups: set[Group] = set()
        for table, row in zip(self._timed.tables, self._timed.rows, strict=True):
            if table not in left_out:
                groups.update(profile_groups(row.problem.framework.name))
        return frozenset(groups)

    def _seen(self, left_out: Tables) -> frozenset[str]:
        return frozenset().union(
            *(own for table, own in self._features.items() if table not in left_out)
        )


def _thinned(runs: Sequence[PublishedRun]) -> list[PublishedRun]:
    """Return the runs, with a random sample in place of each large table's."""
    by_table = defaultdict(list)
    for run in runs:
        by_table[run.table].append(run)
    kept = []
    for own in by_table.values():
        places = np.random.default_rng(0).permutation(len(own))[:MOST_RUNS_OF_A_TABLE]
        kept += [own[place] for place in sorted(places)]
    return kept


def _likeliest(runs: Sequence[PublishedRun]) -> list[PredictedRow]:
    """Return each run's prediction, whose row has the likeliest of its unstated settings."""
    rows = []
    for row in filter(None, (run.row for run in runs)):
        framework = replace(row.problem.framework, memory_error=NEUTRAL_MEMORY_ERROR)
        rows.append(replace(row, problem=replace(row.problem, framework=framework)))
    return predict_rows(rows)
