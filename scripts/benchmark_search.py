"""Compare the search with the prior alone, TPE, Optuna's GP sampler and random order.

    .venv/bin/python scripts/benchmark_search.py RUN_TABLES --aside reports,llmq \\
        --failed-is-oom fms_liger,fms_acceleration --plot docs/regret.png
    .venv/bin/python scripts/benchmark_search.py --only simulated --seeds tuning --methods belief

simulated  sweeps with tight memory, whose truth differs from the prior by hidden causes
published  the sweeps in RUN_TABLES, with a prior that is fitted without their table
latency    the time of one suggestion among 100,000 recipes

Change the search with the `tuning` seeds in view, and keep the `report` seeds for the result.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import optuna
from benchmark_common import new_parser

from fitting.prior_fit import PriorFitter
from fitting.runs import add_table_arguments, names_in, read_runs, split_aside
from searching import output, published
from searching.latency import suggestion_seconds
from searching.methods import METHODS
from searching.output import Results
from searching.scores import attempt
from searching.simulation import SEEDS, SimulatedSweep, sweeps
from searching.sweep import Sweep

PARTS = ("simulated", "published", "latency")
SPLITS: dict[str, Callable[[SimulatedSweep], bool]] = {
    "grids": lambda sweep: sweep.kind == "grid",
    "default spaces": lambda sweep: sweep.kind == "default",
    "with peaks": lambda sweep: sweep.shows_peaks,
    "without peaks": lambda sweep: not sweep.shows_peaks,
}
MEMORY_BIASES = (-0.25, 0.25)
# A fit of the Gaussian process takes many times as long as any other method's choice.
GP_SWEEPS = 40


@dataclass
class Benchmark:
    """A benchmark runs some methods on sets of sweeps, and keeps what its targets and plot need."""

    methods: Sequence[str]
    gp_sweeps: int
    tight: dict[str, Results] = field(default_factory=dict)
    """The results on sweeps with OOMs."""
    ample: dict[str, Results] = field(default_factory=dict)
    """The results on sweeps in which everything fits."""

    def compare(self, sweeps: Sequence[Sweep], methods: Sequence[str] = tuple(METHODS)) -> Results:
        """Return the attempts of those of these methods that were asked for."""
        results = {}
        for method in methods:
            if method in self.methods:
                own = _spread_sample(sweeps, self.gp_sweeps) if method == "gp" else sweeps
                results[method] = [attempt(METHODS[method], sweep) for sweep in own]
        return results

    def run_simulated(self, seeds: Sequence[int]) -> None:
        """Print the results on these seeds' sweeps: together, split in two ways, and by cause."""
        simulated = sweeps(seeds)
        results = self.tight["simulated"] = self.compare(simulated)
        sweeps_by_name = {"simulated": simulated}
        results_by_name = {"simulated": results}
        for name, belongs in SPLITS.items():
            sweeps_by_name[name] = list(filter(belongs, simulated))
            results_by_name[name] = {
                method: [one for one in attempts if belongs(one.sweep)]
                for method, attempts in results.items()
            }
        output.print_difficulty(sweeps_by_name)
        output.print_methods(results_by_name)
        output.print_causes(results)

    def run_published(self, arguments: argparse.Namespace) -> None:
        """Print the results on each table, and on its capped devices if it has no OOM."""
        runs, _ = split_aside(read_runs(arguments.runs), arguments.aside)
        fitter = PriorFitter(runs)
        results_by_name = {}
        sweeps_by_name = {}
        with_ooms = defaultdict(list)
        for table, groups in published.groups_by_table(runs, arguments.failed_is_oom).items():
            fit = fitter.without(table)
            unseen = [fit.applied_to(rows) for rows in groups]
            name = f"{table}, unseen"
            sweeps_by_name[name] = _sweeps_of(unseen)
            if any(map(published.has_ooms, groups)):
                results = results_by_name[name] = self.compare(sweeps_by_name[name])
                for method, attempts in results.items():
                    with_ooms[method] += attempts
                continue
            self.ample[table] = self.compare(_sweeps_of(groups), ("belief", "prior"))
            self.ample[name] = self.compare(sweeps_by_name[name])
            results_by_name |= self._run_capped(table, list(published.capped_groups(unseen)))
        if with_ooms:
            self.tight["tables with OOMs"] = results_by_name["tables with OOMs"] = with_ooms
        output.print_difficulty(sweeps_by_name)
        output.print_methods(self.ample | results_by_name)

    def _run_capped(self, table: str, groups: Sequence[published.Group]) -> dict[str, Results]:
        """Return the results on capped devices, and with a prior whose memory is biased."""
        if not groups:  # the table measured no memory
            return {}
        name = f"{table}, capped"
        capped = _sweeps_of(groups)
        self.tight[name] = self.compare(capped)
        results_by_name = {name: self.tight[name]}
        for bias in (0, *MEMORY_BIASES):
            biased = [published.with_memory_bias(sweep, bias) for sweep in capped]
            title = f"{name}, memory {bias:+.0%}" if bias else name
            if bias:
                results_by_name[title] = self.compare(biased, ("belief", "prior"))
            blind = list(map(published.without_peaks, biased))
            results_by_name[f"{title}, no peaks"] = self.compare(blind, ("belief",))
        return results_by_name


def _spread_sample(sweeps: Sequence[Sweep], most: int) -> Sequence[Sweep]:
    """Return evenly spaced sweeps. The stride is odd, so that it meets each simulated kind."""
    stride = math.ceil(len(sweeps) / most)
    return sweeps[:: stride if stride % 2 else stride + 1]


def _sweeps_of(groups: Sequence[published.Group]) -> list[Sweep]:
    return [published.sweep_of(rows, seed) for seed, rows in enumerate(groups)]


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments."""
    parser = new_parser(__doc__)
    add_table_arguments(parser, optional=True)
    parser.add_argument(
        "--failed-is-oom",
        type=names_in,
        default=[],
        metavar="TABLE,TABLE",
        help="take these tables' failed runs to have run out of memory",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", choices=SEEDS, default="report")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument(
        "--gp-sweeps",
        type=int,
        default=GP_SWEEPS,
        metavar="COUNT",
        help="the GP sampler is slow, so it has at most %(default)s sweeps of each set",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if "published" in arguments.only and arguments.runs is None:
        parser.error("Name a folder of run tables, or add --only simulated latency.")
    if arguments.gp_sweeps < len(SPLITS):
        parser.error(f"--gp-sweeps must be at least {len(SPLITS)}, for one sweep of each kind.")
    return arguments


def main() -> None:
    """Print the tables and the targets, and draw the plot if asked."""
    arguments = parse_arguments()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    benchmark = Benchmark(arguments.methods, arguments.gp_sweeps)
    if "simulated" in arguments.only:
        benchmark.run_simulated(SEEDS[arguments.seeds])
    if "published" in arguments.only:
        benchmark.run_published(arguments)
    suggestion_s = suggestion_seconds() if "latency" in arguments.only else {}
    output.print_targets(benchmark.tight, benchmark.ample, suggestion_s)
    if arguments.plot:
        unseen = {name: own for name, own in benchmark.ample.items() if name.endswith("unseen")}
        output.plot(benchmark.tight | unseen, arguments.plot)


if __name__ == "__main__":
    main()
