"""Print the benchmark's tables and its targets, and draw its plot."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from benchmark_common import print_header, print_row

from autotune.search.regression import Array
from searching.methods import by_prior
from searching.scores import SWEEP_TRIALS, Attempt, Score, score
from searching.sweep import Sweep

Results = Mapping[str, Sequence[Attempt]]
"""Each method's attempts at one set of sweeps."""

TITLES = {
    "belief": "`belief`",
    "prior": "Prior alone",
    "tpe": "TPE",
    "gp": "GP",
    "random": "Random",
}
MOST_MEAN_TRIALS = 3
MOST_TRIALS_P95 = 6
OOMS_LIMIT = 1
MOST_SHARE_OF_PRIORS_TRIALS = 0.6
SUGGESTION_LIMIT_S = 0.3
# The mean trials of the search before it weighed costs and causes, which it must not exceed.
EARLIER_TRIALS = {
    "vtrain": 1.74,
    "vtrain, unseen": 1.83,
    "ultrascale": 2.00,
    "ultrascale, unseen": 2.06,
}


def print_methods(results_by_name: Mapping[str, Results]) -> None:
    """Print a row for each method on each set of sweeps.

    The ratios are to the prior's order alone, on the sweeps that the method had.
    """
    print()
    print_header(
        *("Sweeps", "Method", "Trials", "95%", "Worst", "Given up", "Trials / prior's"),
        *("Device time / prior's", "OOMs", "Stops after", "Device time then / prior's"),
        "Short of the best then",
    )
    for name, results in results_by_name.items():
        for method, attempts in results.items():
            own, priors = Score.of(attempts), _priors_score(attempts)
            print_row(
                *(f"{name} ({len(attempts)})", TITLES[method]),
                *(f"{own.trials:.2f}", own.trials_p95, own.most_trials),
                f"{own.given_up_share:.0%}",
                f"{own.trials / priors.trials:.2f}",
                f"{own.cost_to_find / priors.cost_to_find:.2f}",
                *(f"{own.ooms:.2f}", f"{own.stops_after:.1f}"),
                f"{own.cost_to_stop / priors.cost_to_stop:.2f}",
                f"{own.shortfall:.1%} ({own.worst_shortfall:.0%})",
            )


def _priors_score(attempts: Sequence[Attempt]) -> Score:
    return score(by_prior, [one.sweep for one in attempts])


def print_causes(results: Results) -> None:
    """Print each method's mean trials in the simulated sweeps that have each hidden cause."""
    causes = sorted({cause for attempts in results.values() for cause in _by_cause(attempts)})
    by_method = [_by_cause(attempts) for attempts in results.values()]
    print()
    print_header("Hidden cause", *(f"{TITLES[method]} (sweeps)" for method in results))
    for cause in causes:
        counts = [by_cause.get(cause) for by_cause in by_method]
        cells = [f"{statistics.fmean(own):.1f} ({len(own)})" if own else "-" for own in counts]
        print_row(cause, *cells)


def _by_cause(attempts: Sequence[Attempt]) -> dict[str, list[int]]:
    trials: dict[str, list[int]] = {}
    for one in attempts:
        for cause in one.sweep.causes or ["(none)"]:
            trials.setdefault(cause, []).append(one.trials)
    return trials


def print_difficulty(sweeps_by_name: Mapping[str, Sequence[Sweep]]) -> None:
    """Print how large and tight the median sweep is, and how far its prior is off."""
    print()
    print_header(
        *("Median sweep of", "Recipes", "OOMs", "Error in speed", "Its spread within"),
        *("Error in memory", "Its spread within"),
    )
    for name, sweeps in sweeps_by_name.items():
        speeds = [_ratios(sweep, "speed") for sweep in sweeps]
        peaks = [_ratios(sweep, "peak_bytes") for sweep in sweeps]
        print_row(
            name,
            f"{statistics.median(len(sweep.fits) for sweep in sweeps):,.0f}",
            f"{statistics.median(1 - sweep.fits.mean() for sweep in sweeps):.0%}",
            *_error_cells(speeds),
            *_error_cells(peaks),
        )


def _ratios(sweep: Sweep, figure: str) -> Array:
    """Return predicted over measured, for each trial that fits and shows this figure."""
    measured = np.array([getattr(outcome, figure) or 0 for outcome in sweep.outcomes])
    is_shown = sweep.fits & (measured > 0)
    return getattr(sweep.prior, figure)[is_shown] / measured[is_shown]


def _error_cells(ratios_by_sweep: Sequence[Array]) -> list[str]:
    """Return the median sweep's median error, and the standard deviation of its log ratios."""
    shown = [ratios for ratios in ratios_by_sweep if len(ratios) > 1]
    if not shown:
        return ["-", "-"]
    error = np.median([np.median(np.abs(ratios - 1)) for ratios in shown])
    spread = np.median([np.log(ratios).std(ddof=1) for ratios in shown])
    return [f"{error:.1%}", f"{spread:.1%}"]


def print_targets(
    tight: Mapping[str, Results], ample: Mapping[str, Results], suggestion_s: Mapping[int, float]
) -> None:
    """Print each target of the search that this run measured, and whether it is met."""
    print()
    print_header("Target", "On", "Figure", "Verdict")
    for name, attempts in _searches(tight).items():
        own = Score.of(attempts)
        share = own.trials / _priors_score(attempts).trials
        _print_at_most("Mean trials", name, own.trials, MOST_MEAN_TRIALS)
        _print_at_most("Trials in 95% of sweeps", name, own.trials_p95, MOST_TRIALS_P95)
        _print_target(f"OOMs a sweep under {OOMS_LIMIT}", name, own.ooms, own.ooms < OOMS_LIMIT)
        _print_at_most("Share of the prior's trials", name, share, MOST_SHARE_OF_PRIORS_TRIALS)
    for name, attempts in _searches(ample).items():
        if name in EARLIER_TRIALS:
            trials = round(Score.of(attempts).trials, 2)
            _print_at_most("Mean trials", name, trials, EARLIER_TRIALS[name])
    for trials, seconds in suggestion_s.items():
        target = f"Seconds for a suggestion under {SUGGESTION_LIMIT_S}"
        _print_target(target, f"after {trials} trials", seconds, seconds < SUGGESTION_LIMIT_S)


def _searches(results_by_name: Mapping[str, Results]) -> dict[str, Sequence[Attempt]]:
    return {name: own["belief"] for name, own in results_by_name.items() if "belief" in own}


def _print_at_most(what: str, name: str, figure: float, most: float) -> None:
    _print_target(f"{what} at most {most}", name, figure, figure <= most)


def _print_target(target: str, name: str, figure: float, is_met: bool) -> None:
    print_row(target, name, f"{figure:.3g}", "met" if is_met else "**missed**")


def plot(results_by_name: Mapping[str, Results], path: Path) -> None:
    """Draw each method's mean regret by trial, with a panel for each set of sweeps."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(3.4 * len(results_by_name), 3.4), layout="constrained")
    [panels] = figure.subplots(1, len(results_by_name), squeeze=False, sharey=True)
    trials = range(1, SWEEP_TRIALS + 1)
    for panel, (name, results) in zip(panels, results_by_name.items(), strict=True):
        for method, attempts in results.items():
            means = np.mean([_regret_curve(one) for one in attempts], axis=0)
            label = TITLES[method].strip("`")
            panel.plot(trials, means, marker=".", label=label, zorder=2 + (method == "belief"))
        panel.set_yscale("symlog", linthresh=0.01)
        panel.set(title=name, xlabel="trials", xticks=trials, ylim=(0, 1))
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("short of the best speed, mean")
    panels[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)


def _regret_curve(attempt: Attempt) -> list[float]:
    """Return the regret after each of a sweep's trials. One with fewer rows keeps its last."""
    regrets = attempt.regrets
    return (regrets + regrets[-1:] * SWEEP_TRIALS)[:SWEEP_TRIALS]
