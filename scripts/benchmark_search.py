"""The search against published sweeps, beside the prior alone, TPE and random search. Prints Markdown tables.

.venv/bin/python scripts/benchmark_search.py RUN_TABLES --plot docs/regret.png

It takes every table that has groups with at least 8 timed runs. Those that also measured memory are replayed with
their memory capped, and with a prior whose memory is biased.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from benchmark_accuracy import print_header, print_row

from autotune.inputs.tables.run_table import RunRow
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.replay import Replay, search
from autotune.schema.request import SearchSettings
from autotune.schema.units import GIB
from autotune.search.surrogate import Surrogate
from fitting.generic import GenericFit
from fitting.overheads import Evidence
from fitting.runs import Run, read_runs, with_framework

FEWEST_TIMED = 8
FEWEST_GROUPS = 10
NEAR_THE_BEST = 0.02
SWEEP_TRIALS = SearchSettings.trials
PLOTTED_TRIALS = 12
SEEDS = 5
CAPS_GIB = (60, 40, 24)
BIASES = (-0.25, 0, 0.25)

Group = list[RunRow]


def candidates_of(rows: Group) -> Group:
    return [row for row in rows if row.timed or row.status == "oom"]


def groups_of(runs: Sequence[Run], row_of: Callable[[Run], RunRow]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run in runs:
        if run.row:
            groups.setdefault(run.group, []).append(row_of(run))
    return [rows for rows in groups.values() if sum(row.timed for row in rows) >= FEWEST_TIMED]


def capped(rows: Group, cap_gib: float) -> Group:
    def one(row: RunRow) -> RunRow:
        problem = replace(
            row.problem, cluster=replace(row.problem.cluster, memory_bytes=round(cap_gib * GIB))
        )
        overflows = row.finished and (row.reserved_bytes or 0) > cap_gib * GIB
        return replace(row, problem=problem, status="oom" if overflows else row.status)

    return [one(row) for row in rows]


@dataclass(frozen=True)
class Method:
    sampler: str | None  # None follows the prior's ranking, with what it predicts to fit first
    memory_bias: float = 0
    sees_peaks: bool = True

    def replays(self, groups: Sequence[Group]) -> Iterator[Replay]:
        for group in groups:
            rows = candidates_of(group)
            prior = prior_of(rows)
            outcomes = [
                each if self.sees_peaks else replace(each, peak_bytes=None)
                for each in observations_of(rows, prior)
            ]
            scale = 1 + self.memory_bias
            belief = Surrogate(
                replace(prior, peak_bytes=scale * prior.peak_bytes, fullness=scale * prior.fullness)
            )
            start = Replay(
                group="", candidates=dict(enumerate(rows)), order=[], would_stop_after=None
            )
            if self.sampler is None:
                yield replace(
                    start, order=np.lexsort((-prior.speed, belief.prior.fullness > 1)).tolist()
                )
                continue
            for seed in range(1 if self.sampler == "belief" else SEEDS):
                settings = SearchSettings(sampler=self.sampler, headroom=0, seed=seed)
                yield _until_all_is_known(
                    start, search(belief, outcomes.__getitem__, settings), settings
                )


def _until_all_is_known(
    replay: Replay, picks: Iterator[tuple[int, bool]], settings: SearchSettings
) -> Replay:
    for row, converged in picks:
        if converged and replay.would_stop_after is None:
            replay = replace(replay, would_stop_after=len(replay.order))
        if len(replay.order) >= PLOTTED_TRIALS and replay.trials_until(NEAR_THE_BEST):
            break
        replay.order.append(row)
    return replay


def trials_cell(replays: Sequence[Replay]) -> str:
    counts = [each.trials_until(NEAR_THE_BEST) for each in replays]
    return f"{statistics.mean(counts):.2f} ({max(counts)})"


def regret_cell(replays: Sequence[Replay]) -> str:
    regrets = [each.regrets()[-1] for each in replays]
    return f"{statistics.mean(regrets):.1%} ({max(regrets):.0%})"


def as_swept(replay: Replay) -> Replay:
    """What a sweep with the default settings would have tried."""
    return replace(
        replay, order=replay.order[: min(SWEEP_TRIALS, replay.would_stop_after or SWEEP_TRIALS)]
    )


METHODS = {
    "belief": Method("belief"),
    "prior alone": Method(None),
    "TPE": Method("tpe"),
    "random": Method("random"),
}


def compare(
    sets: dict[str, list[Group]], methods: dict[str, Method]
) -> dict[str, dict[str, list[Replay]]]:
    print_header("Table (groups)", *methods, "A sweep stops after", "Short of the best then")
    results = {}
    for name, groups in sets.items():
        results[name] = {title: list(method.replays(groups)) for title, method in methods.items()}
        sweeps = [as_swept(each) for each in results[name]["belief"]]
        print_row(
            f"{name} ({len(groups)})",
            *map(trials_cell, results[name].values()),
            f"{statistics.mean(len(each.order) for each in sweeps):.1f}",
            regret_cell(sweeps),
        )
    return results


def tight_memory(name: str, groups: Sequence[Group]) -> None:
    tight = [capped(rows, cap_gib) for rows in groups for cap_gib in CAPS_GIB]
    tight = [
        rows
        for rows in tight
        if any(row.timed for row in rows) and any(row.status == "oom" for row in rows)
    ]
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
    for title, sampler, sees_peaks in (
        ("belief", "belief", True),
        ("belief, peaks hidden", "belief", False),
        ("prior alone", None, True),
    ):
        for bias in BIASES:
            replays = list(Method(sampler, bias, sees_peaks).replays(tight))
            sweeps = [as_swept(each) for each in replays]
            print_row(
                title,
                f"{bias:+.0%}",
                trials_cell(replays),
                f"{statistics.mean(replace(each, order=each.order[:1]).ooms for each in replays):.0%}",
                f"{statistics.mean(each.ooms for each in sweeps):.2f}",
                regret_cell(sweeps),
                f"{statistics.mean(replace(each, order=each.order[:SWEEP_TRIALS]).ooms for each in replays):.2f}",
            )
    forced = statistics.mean(
        sum(
            row.status == "oom"
            for row in sorted(rows, key=lambda row: row.status == "oom")[:SWEEP_TRIALS]
        )
        for rows in map(candidates_of, tight)
    )
    print(f"\nFew rows fit, so any order has at least {forced:.2f} OOMs in {SWEEP_TRIALS} trials.")


def plot(results: dict[str, dict[str, list[Replay]]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4.5 * len(results), 3.4), layout="constrained")
    for axes, (name, by_method) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for title, replays in by_method.items():
            curves = [
                (regrets := each.regrets()) + regrets[-1:] * PLOTTED_TRIALS for each in replays
            ]
            means = np.mean([curve[:PLOTTED_TRIALS] for curve in curves], axis=0)
            axes.plot(
                range(1, PLOTTED_TRIALS + 1),
                means,
                marker=".",
                label=title,
                zorder=3 if title == "belief" else 2,
            )
        axes.set_yscale("symlog", linthresh=0.01)
        axes.set(title=name, xlabel="trials", ylabel="short of the best speed, mean", ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    runs = read_runs(arguments.runs)
    generic, shipped, unseen = GenericFit(Evidence(runs, as_generic=True)), {}, {}
    for table in dict.fromkeys(run.table for run in runs):
        its = [run for run in runs if run.table == table]
        if len(groups := groups_of(its, lambda run: run.row)) >= FEWEST_GROUPS and any(
            run.is_stated for run in its
        ):
            shipped[table], profile = groups, generic.without(*{run.framework for run in its})
            unseen[f"{table}, unseen"] = groups_of(
                its, lambda run, profile=profile: with_framework(run.as_generic, profile)
            )
    results = compare(shipped | unseen, METHODS)
    for name, groups in (shipped | unseen).items():
        if any(row.reserved_bytes for rows in groups for row in rows):
            tight_memory(name, groups)
    if arguments.plot:
        plot({name: results[name] for name in shipped}, arguments.plot)


if __name__ == "__main__":
    main()
