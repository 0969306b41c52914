"""Compare traces, slices and a calibrated prior with full runs of the same recipes, on CPU ranks.

    .venv/bin/python scripts/benchmark_proxies.py

Each round screens a few recipes and then runs them in full, so that both sides meet the same state
of the machine. Exits with 1 if a figure is beyond its limit.
"""

import math
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from benchmark_common import TRIAL_TIMEOUT_S, figures_of, new_parser, run_trial
from scipy.stats import spearmanr

from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.search.space import legal_space
from autotune.tuning.calibrate import calibrate
from autotune.tuning.runners.protocol import Submission
from autotune.tuning.runners.proxies.pool import ProxyPool
from autotune.tuning.runners.ray.start import warm_pool

if TYPE_CHECKING:  # Ray must not be imported before its environment is set
    from autotune.tuning.runners.ray.pool import Pool

PROBLEM = (
    "model=tiny model.layers=16 cluster=cpu cluster.memory=4GiB job.seq_len=128 "
    "job.global_batch=16 recipe.compile=false recipe.recompute=none,selective,full "
    "recipe.pp_schedule=auto"
)
MAX_SLICE_ERROR = 0.1
MIN_RANK_CORRELATION = 0.9
MAX_COST_SHARE = 0.25
MAX_MEMORY_ERROR = 0.03
MAX_CALIBRATED_ERROR = 0.2

Runs = dict[Recipe, list[Outcome]]
StepTimes = dict[Recipe, float]


def run_round(
    request: Request, pool: "Pool", recipes: list[Recipe], proxies: Runs, full: Runs
) -> None:
    """Run each recipe as a proxy and in full, and add the outcomes to `proxies` and `full`."""
    cluster = request.problem.cluster
    predictions = predict(request.problem, recipes)
    proxy_pool = ProxyPool(
        request, pool, fidelity="slice", max_trials=cluster.devices, checks_device=False, note=print
    )
    for start in range(0, len(recipes), cluster.devices):
        batch = recipes[start : start + cluster.devices]
        for number, recipe in enumerate(batch):
            submission = Submission(
                number=number,
                run=request.run(recipe),
                prediction=predictions[recipe],
                timeout_s=TRIAL_TIMEOUT_S,
            )
            proxy_pool.submit(submission)
        for _ in batch:
            number, outcome = next(proxy_pool.updates())
            proxies[batch[number]].append(outcome)
        for recipe in batch:
            full[recipe].append(run_trial(pool, request.run(recipe)))
            prior_s = predictions[recipe].step_time_s
            print_pair(recipe, proxies[recipe][-1], full[recipe][-1], prior_s)


def print_pair(recipe: Recipe, proxy: Outcome, full: Outcome, prior_s: float) -> None:
    """Print the errors of one proxy and of the prior, against one full run."""
    projected = figures_of(proxy)
    measured = figures_of(full)
    print(
        f"{recipe.label:<52} step {measured.step_time_s:5.2f} s, "
        f"projected {projected.step_time_s / measured.step_time_s - 1:+4.0%}, "
        f"prior {prior_s / measured.step_time_s - 1:+4.0%}; "
        f"{projected.memory_evidence} peak {projected.peak_bytes / measured.peak_bytes - 1:+.2%}; "
        f"{proxy.device_s:.1f} against {full.device_s:.1f} device-seconds",
        flush=True,
    )


def step_times_s(runs: Runs, rounds: slice = slice(None)) -> StepTimes:
    """Return each recipe's geometric mean step time over these rounds."""
    return {
        recipe: statistics.geometric_mean(figures_of(run).step_time_s for run in outcomes[rounds])
        for recipe, outcomes in runs.items()
    }


def predicted_times_s(problem: Problem, recipes: list[Recipe]) -> StepTimes:
    """Return the prior's step time for each recipe."""
    predictions = predict(problem, recipes)
    return {recipe: prediction.step_time_s for recipe, prediction in predictions.items()}


def total_device_s(runs: Runs) -> float:
    """Return the device-seconds of all the runs."""
    return sum(run.device_s or math.nan for outcomes in runs.values() for run in outcomes)


def compare_times(name: str, times_s: StepTimes, real_s: StepTimes) -> tuple[float, float]:
    """Print and return the median error and the rank correlation of some step times."""
    error = statistics.median(abs(times_s[recipe] / real_s[recipe] - 1) for recipe in real_s)
    correlation = spearmanr([times_s[recipe] for recipe in real_s], list(real_s.values())).statistic
    print(f"{name}: median error {error:.1%}, rank correlation {correlation:.3f}")
    return error, float(correlation)


def report(proxies: Runs, full: Runs, calibrated: Problem, catalogue: Problem) -> bool:
    """Print the summary, and return whether every figure is within its limit."""
    recipes = list(full)
    real_s = step_times_s(full)
    slice_error, correlation = compare_times("Slices", step_times_s(proxies), real_s)
    calibrated_s = predicted_times_s(calibrated, recipes)
    calibrated_error, _ = compare_times("The calibrated prior", calibrated_s, real_s)
    compare_times("The catalogue's prior", predicted_times_s(catalogue, recipes), real_s)
    first_s = step_times_s(full, slice(1))
    last_s = step_times_s(full, slice(-1, None))
    if first_s != last_s:
        compare_times("Noise, one full run against another", first_s, last_s)

    memory_error = max(
        abs(figures_of(proxies[recipe][0]).peak_bytes / figures_of(full[recipe][0]).peak_bytes - 1)
        for recipe in recipes
    )
    cost_share = total_device_s(proxies) / total_device_s(full)
    print(f"Peak memory: worst error {memory_error:.2%}")
    print(f"Device-seconds, traces included: {cost_share:.2f} of the full runs'")
    return (
        slice_error <= MAX_SLICE_ERROR
        and correlation >= MIN_RANK_CORRELATION
        and cost_share <= MAX_COST_SHARE
        and memory_error <= MAX_MEMORY_ERROR
        and calibrated_error <= MAX_CALIBRATED_ERROR
    )


def main() -> int:
    """Calibrate, run the rounds, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="of the problem")
    parser.add_argument("--recipes", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    words = [*PROBLEM.split(), *arguments.overrides]
    with tempfile.TemporaryDirectory() as folder:
        request = load_request([*words, f"out={folder}/cluster.yaml"])
        rates = calibrate(request).rates
    catalogue = request.problem
    calibrated = replace(catalogue, cluster=catalogue.cluster.with_rates(rates))
    request = replace(request, problem=calibrated)
    legal = list(legal_space(calibrated, request.axes, for_trials=True).recipes)
    recipes = random.Random(arguments.seed).sample(legal, arguments.recipes)
    print(f"{len(recipes)} of {len(legal)} legal recipes; calibrated to {rates}", flush=True)

    proxies: Runs = defaultdict(list)
    full: Runs = defaultdict(list)
    with warm_pool(request, worker_groups=1) as pool:
        for number in range(arguments.rounds):
            run_round(request, pool, recipes[::-1] if number % 2 else recipes, proxies, full)
    if report(proxies, full, calibrated, catalogue):
        return 0
    print("A figure is beyond the limits at the top of this script.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
