"""Traces, slices and a calibrated prior against full runs of the same recipes, on two CPU ranks.

.venv/bin/python scripts/benchmark_proxies.py

Each round screens a few recipes and then runs them in full, so that both sides meet the same state of the machine.
"""

import argparse
import math
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from scipy.stats import spearmanr

from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.observer import Observer
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.search.space import legal_space
from autotune.tuning.calibrate import calibrate
from autotune.tuning.fidelity import FidelityPlan
from autotune.tuning.runners.ray.start import warm_pool
from autotune.tuning.runners.screening import Screening

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool

PROBLEM = (
    "model=tiny model.layers=16 cluster=cpu cluster.memory=4GiB job.seq_len=128 job.global_batch=16 "
    "recipe.compile=false recipe.recompute=none,selective,full recipe.pp_schedule=auto"
)
TIMEOUT_S = 900

Runs = dict[Recipe, list[Outcome]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the problem")
    parser.add_argument("--recipes", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        request = load_request(
            [*PROBLEM.split(), *arguments.overrides, f"out={folder}/cluster.yaml"]
        )
        catalogue, rates = request.problem, calibrate(request).rates
    request = replace(
        request, problem=replace(catalogue, cluster=catalogue.cluster.with_rates(rates))
    )
    legal = list(legal_space(request.problem, request.axes, for_trials=True).recipes)
    recipes = random.Random(arguments.seed).sample(legal, arguments.recipes)
    print(f"{len(recipes)} of {len(legal)} legal recipes; calibrated to {rates}", flush=True)

    proxies: Runs = defaultdict(list)
    full: Runs = defaultdict(list)
    with warm_pool(request, worker_groups=1) as pool:
        for number in range(arguments.rounds):
            run_round(request, pool, recipes[:: (-1) ** number], proxies, full)
    priors = {
        name: {recipe: each.step_time_s for recipe, each in predict(problem, recipes).items()}
        for name, problem in (("calibrated", request.problem), ("catalogue", catalogue))
    }
    return 0 if report(proxies, full, priors) else 1


def run_round(
    request: Request, pool: "Pool", recipes: list[Recipe], proxies: Runs, full: Runs
) -> None:
    cluster, predictions = request.problem.cluster, predict(request.problem, recipes)
    screening = Screening(
        request,
        FidelityPlan(
            first="slice", whole=True, worker_group=cluster, worker_groups=1, wave=cluster.devices
        ),
        pool,
        Observer(),
    )
    for start in range(0, len(recipes), cluster.devices):
        some = recipes[start : start + cluster.devices]
        for recipe in some:
            screening.submit(0, request.run(recipe), predictions[recipe], TIMEOUT_S)
        for recipe in some:
            proxies[recipe].append(screening.next_outcome()[1])
        for recipe in some:
            pool.submit(0, request.run(recipe), TIMEOUT_S)
            *_, (_, outcome) = pool.updates()
            assert isinstance(outcome, Outcome)
            full[recipe].append(outcome)
            proxy, real, prior_s = (
                figures(proxies[recipe][-1]),
                figures(outcome),
                predictions[recipe].step_time_s,
            )
            print(
                f"{recipe.label:<52} step {real.step_time_s:5.2f} s, projected "
                f"{proxy.step_time_s / real.step_time_s - 1:+4.0%}, prior {prior_s / real.step_time_s - 1:+4.0%}; "
                f"{proxy.memory_evidence} peak {proxy.peak_bytes / real.peak_bytes - 1:+.2%}; "
                f"{proxies[recipe][-1].device_s:.1f} against {outcome.device_s:.1f} device-seconds",
                flush=True,
            )


def report(proxies: Runs, full: Runs, priors: dict[str, dict[Recipe, float]]) -> bool:
    def step_s(runs: list[Outcome]) -> float:
        return statistics.geometric_mean(figures(each).step_time_s for each in runs)

    def against_full(times_s: list[float], real_s: list[float]) -> tuple[float, float]:
        errors = (abs(one / other - 1) for one, other in zip(times_s, real_s, strict=True))
        return statistics.median(errors), float(spearmanr(times_s, real_s).statistic)

    def device_s(runs: Runs) -> float:
        return sum(each.device_s or math.nan for its in runs.values() for each in its)

    real_s = [step_s(runs) for runs in full.values()]
    error, correlation = against_full([step_s(proxies[recipe]) for recipe in full], real_s)
    of_priors = {
        name: against_full([times_s[recipe] for recipe in full], real_s)
        for name, times_s in priors.items()
    }
    memory = max(
        abs(figures(proxies[each][0]).peak_bytes / figures(full[each][0]).peak_bytes - 1)
        for each in full
    )
    cost = device_s(proxies) / device_s(full)
    targets = {
        f"projected step time: median error {error:.1%} (10%)": error <= 0.1,
        f"projected step time: rank correlation {correlation:.3f} (0.9)": correlation >= 0.9,
        f"device-seconds, traces included: {cost:.2f} of the full runs' (0.25)": cost <= 0.25,
        f"peak memory: worst error {memory:.2%} (3%)": memory <= 0.03,
        f"calibrated prior: median error {of_priors['calibrated'][0]:.1%} (20%)": of_priors[
            "calibrated"
        ][0]
        <= 0.2,
    }
    for line, is_met in targets.items():
        print(line + ": MISSED" * (not is_met))
    for name, (error, correlation) in of_priors.items():
        print(f"{name} prior: median error {error:.1%}, rank correlation {correlation:.3f}")
    first_s, last_s = ([step_s([runs[index]]) for runs in full.values()] for index in (0, -1))
    if first_s != last_s:
        print(
            "noise, one full run against another: median {:.1%}, rank correlation {:.3f}".format(
                *against_full(first_s, last_s)
            )
        )
    return all(targets.values())


def figures(outcome: Outcome) -> Figures:
    assert outcome.figures, outcome.traceback or outcome.message
    return outcome.figures


if __name__ == "__main__":
    sys.exit(main())
