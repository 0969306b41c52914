"""Replay the search on published sweeps, beside the prior alone, TPE and random search.

    .venv/bin/python scripts/benchmark_search.py RUN_TABLES --plot docs/regret.png

It takes every table that has groups with at least 8 timed runs. Those that also measured memory are
replayed with their memory capped, and with a prior whose memory is biased.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from benchmark_common import new_parser, print_header, print_row

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.replay import Replay, search
from autotune.schema.request import SearchSettings
from autotune.schema.units import GIB
from autotune.search.surrogate import Surrogate
from fitting.prior_fit import PriorFit, PriorFitter
from fitting.runs import PublishedRun, add_table_arguments, read_runs, split_aside

FEWEST_TIMED = 8
FEWEST_GROUPS = 10
NEAR_THE_BEST = 0.02
SWEEP_TRIALS = SearchSettings.trials
PLOTTED_TRIALS = 12
SEEDS = 5
CAPS_GIB = (60, 40, 24)
BIASES = (-0.25, 0, 0.25)

Group = list[RunRow]
ReplaysByMethod = dict[str, list[Replay]]


def candidates_of(rows: Group) -> Group:
    """Return the rows that have an outcome to reveal."""
    return [row for row in rows if row.timed or row.status == "oom"]


def groups_of(runs: Sequence[PublishedRun], fit: PriorFit | None = None) -> list[Group]:
    """Return the groups with enough timed runs. A fit takes the place of the shipped one."""
    groups: dict[str, Group] = {}
    for run in runs:
        if run.row:
            groups.setdefault(run.group, []).extend(fit.applied_to([run.row]) if fit else [run.row])
    return [rows for rows in groups.values() if sum(row.timed for row in rows) >= FEWEST_TIMED]


def states_recompute(rows: Group) -> bool:
    """Return whether the rows say what they recomputed, without which they are not recipes."""
    return all("recompute" in row.stated for row in rows)


def capped(row: RunRow, cap_gib: float) -> RunRow:
    """Return the row as it would have ended on a device with this much memory."""
    cluster = replace(row.problem.cluster, memory_bytes=round(cap_gib * GIB))
    overflows = row.finished and (row.reserved_bytes or 0) > cap_gib * GIB
    status = "oom" if overflows else row.status
    return replace(row, problem=replace(row.problem, cluster=cluster), status=status)


@dataclass(frozen=True)
class Method:
    """A way to order a group's rows."""

    sampler: str | None
    """None follows the prior's ranking, with what it predicts to fit first."""
    memory_bias: float = 0
    sees_peaks: bool = True

    def replays(self, groups: Sequence[Group]) -> list[Replay]:
        """Return a replay of each group, or one for each seed if the sampler is random."""
        return [replay for rows in groups for replay in self._replays_of(candidates_of(rows))]

    def _replays_of(self, rows: Group) -> Iterator[Replay]:
        prior = prior_of(rows)
        observations = observations_of(rows, prior)
        if not self.sees_peaks:
            observations = [replace(observation, peak_bytes=None) for observation in observations]
        scale = 1 + self.memory_bias
        biased = replace(
            prior, peak_bytes=scale * prior.peak_bytes, fullness=scale * prior.fullness
        )
        empty = Replay(group="", candidates=dict(enumerate(rows)), order=[], would_stop_after=None)
        if self.sampler is None:
            yield replace(empty, order=np.lexsort((-biased.speed, biased.fullness > 1)).tolist())
            return
        surrogate = Surrogate(biased)
        for seed in range(1 if self.sampler == "belief" else SEEDS):
            settings = SearchSettings(sampler=self.sampler, headroom=0, seed=seed)
            yield _follow(empty, search(surrogate, observations.__getitem__, settings))


METHODS = {
    "belief": Method("belief"),
    "prior alone": Method(None),
    "TPE": Method("tpe"),
    "random": Method("random"),
}
TIGHT_MEMORY_METHODS = {
    "belief": Method("belief"),
    "belief, peaks hidden": Method("belief", sees_peaks=False),
    "prior alone": Method(None),
}


def _follow(replay: Replay, picks: Iterator[tuple[int, bool]]) -> Replay:
    """Add picks to the replay until it has enough to plot, and one that is near the best."""
    for row, converged in picks:
        if converged and replay.would_stop_after is None:
            replay = replace(replay, would_stop_after=len(replay.order))
        if len(replay.order) >= PLOTTED_TRIALS and replay.trials_until(NEAR_THE_BEST):
            break
        replay = replace(replay, order=[*replay.order, row])
    return replay


def first_trials(replay: Replay, count: int) -> Replay:
    """Return the replay, cut short after so many trials."""
    return replace(replay, order=replay.order[:count])


def as_swept(replay: Replay) -> Replay:
    """Return what a sweep with the default settings would have tried."""
    return first_trials(replay, min(SWEEP_TRIALS, replay.would_stop_after or SWEEP_TRIALS))


def mean_ooms(replays: Sequence[Replay], trials: int) -> float:
    """Return the mean number of OOMs in the first so many trials."""
    return statistics.mean(first_trials(replay, trials).ooms for replay in replays)


def trials_cell(replays: Sequence[Replay]) -> str:
    """Return the mean and the most trials until one is near the best."""
    counts = [replay.trials_until(NEAR_THE_BEST) for replay in replays]
    return f"{statistics.mean(counts):.2f} ({max(counts)})"


def regret_cell(replays: Sequence[Replay]) -> str:
    """Return the mean and the largest share of the best speed that is missing at the end."""
    regrets = [replay.regrets()[-1] for replay in replays]
    return f"{statistics.mean(regrets):.1%} ({max(regrets):.0%})"


def compare_methods(tables: dict[str, list[Group]]) -> dict[str, ReplaysByMethod]:
    """Print a row for each table, and return its replays."""
    print_header("Table (groups)", *METHODS, "A sweep stops after", "Short of the best then")
    results = {}
    for name, groups in tables.items():
        results[name] = {title: method.replays(groups) for title, method in METHODS.items()}
        sweeps = [as_swept(replay) for replay in results[name]["belief"]]
        print_row(
            f"{name} ({len(groups)})",
            *map(trials_cell, results[name].values()),
            f"{statistics.mean(len(sweep.order) for sweep in sweeps):.1f}",
            regret_cell(sweeps),
        )
    return results


def tight_groups(groups: Sequence[Group]) -> Iterator[Group]:
    """Yield each group under each cap that leaves it both timed runs and OOMs."""
    for rows, cap_gib in product(groups, CAPS_GIB):
        tight = [capped(row, cap_gib) for row in rows]
        if any(row.timed for row in tight) and any(row.status == "oom" for row in tight):
            yield tight


def fewest_possible_ooms(rows: Group) -> int:
    """Return the OOMs in a sweep's trials if every row that fits is tried first."""
    overflows = sorted(row.status == "oom" for row in candidates_of(rows))
    return sum(overflows[:SWEEP_TRIALS])


def compare_with_tight_memory(name: str, groups: Sequence[Group]) -> None:
    """Print how each method fares on capped devices, with each bias in the prior's memory."""
    tight = list(tight_groups(groups))
    print()
    print_header(
        f"{name}, capped ({len(tight)})",
        "Bias",
        "Trials",
        "First is an OOM",
        "OOMs a sweep",
        "Short of the best then",
        f"OOMs in {SWEEP_TRIALS} trials",
    )
    for (title, method), bias in product(TIGHT_MEMORY_METHODS.items(), BIASES):
        replays = replace(method, memory_bias=bias).replays(tight)
        sweeps = [as_swept(replay) for replay in replays]
        print_row(
            title,
            f"{bias:+.0%}",
            trials_cell(replays),
            f"{mean_ooms(replays, 1):.0%}",
            f"{mean_ooms(sweeps, SWEEP_TRIALS):.2f}",
            regret_cell(sweeps),
            f"{mean_ooms(replays, SWEEP_TRIALS):.2f}",
        )
    fewest = statistics.mean(map(fewest_possible_ooms, tight))
    print(f"\nFew rows fit, so any order has at least {fewest:.2f} OOMs in {SWEEP_TRIALS} trials.")


def regret_curve(replay: Replay) -> list[float]:
    """Return the regret after each plotted trial. A shorter replay keeps its last."""
    regrets = replay.regrets()
    return (regrets + regrets[-1:] * PLOTTED_TRIALS)[:PLOTTED_TRIALS]


def plot(results: dict[str, ReplaysByMethod], path: Path) -> None:
    """Draw each method's mean regret by trial, with a panel for each table."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    [panels] = figure.subplots(1, len(results), squeeze=False)
    trials = range(1, PLOTTED_TRIALS + 1)
    for panel, (name, by_method) in zip(panels, results.items(), strict=True):
        for title, replays in by_method.items():
            means = np.mean([regret_curve(replay) for replay in replays], axis=0)
            panel.plot(trials, means, marker=".", label=title, zorder=3 if title == "belief" else 2)
        panel.set_yscale("symlog", linthresh=0.01)
        panel.set(title=name, xlabel="trials", ylabel="short of the best speed, mean", ylim=(0, 1))
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        panel.grid(alpha=0.3)
        panel.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    """Print the tables, and draw the plot if asked."""
    parser = new_parser(__doc__)
    add_table_arguments(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    runs, _ = split_aside(read_runs(arguments.runs), arguments.aside)
    fitter = PriorFitter(runs)
    shipped = {}
    unseen = {}
    for table in dict.fromkeys(run.table for run in runs):
        in_table = [run for run in runs if run.table == table]
        groups = groups_of(in_table)
        if len(groups) >= FEWEST_GROUPS and all(map(states_recompute, groups)):
            shipped[table] = groups
            unseen[f"{table}, unseen"] = groups_of(in_table, fitter.without(table))

    results = compare_methods(shipped | unseen)
    for name, groups in (shipped | unseen).items():
        if any(row.reserved_bytes for rows in groups for row in rows):
            compare_with_tight_memory(name, groups)
    if arguments.plot:
        plot({name: results[name] for name in shipped}, arguments.plot)


if __name__ == "__main__":
    main()
