"""The winner of a default sweep against the best of an exhaustive one, with real trials on this machine's CPU.

.venv/bin/python scripts/benchmark_winner.py

The fastest trial of an exhaustive sweep is partly the luckiest. So its leaders and the short sweeps' winners run
again side by side, and only those runs are compared. It takes about 25 minutes, on a machine with nothing else to do.
"""

import argparse
import contextlib
import math
import statistics
import tempfile

from autotune.inputs.config.request import load_request
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.tuning.runners.ray.start import warm_pool
from autotune.tuning.sweep import sweep

PROBLEM = (
    "model=tiny cluster=cpu cluster.memory=96MiB job.seq_len=32 job.global_batch=24 recipe.pp=1"
)
EXHAUSTIVE = "search.sampler=grid search.trials=1000 search.repeats=0"
LEADERS = 5


def swept(words: str) -> SweepResult:
    return sweep(load_request(f"{words} search.concurrency=1".split()))


def side_by_side(request: Request, recipes: list[Recipe], rounds: int) -> dict[Recipe, list[float]]:
    speeds: dict[Recipe, list[float]] = {recipe: [] for recipe in recipes}
    with warm_pool(request, worker_groups=1) as pool:
        for number in range(rounds):
            for recipe in recipes[:: -1 if number % 2 else 1]:
                pool.submit(0, request.run(recipe), timeout_s=600)
                *_, (_, outcome) = pool.updates()
                assert isinstance(outcome, Outcome) and outcome.figures, outcome
                speeds[recipe].append(outcome.figures.tokens_per_s_per_device)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help=f"by default {PROBLEM}")
    parser.add_argument("--sweeps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    problem = " ".join(arguments.overrides) or PROBLEM
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        short = [swept(f"{problem} out=short{number}") for number in range(arguments.sweeps)]
        whole = swept(f"{problem} {EXHAUSTIVE} out=whole")
    leaders = [trial.recipe for trial in whole.ranked if whole.has_headroom(trial)][:LEADERS]
    winners = [result.best.recipe for result in short if result.best]
    speeds = side_by_side(
        whole.request, list(dict.fromkeys([*leaders, *winners])), arguments.rounds
    )

    means = {recipe: statistics.geometric_mean(runs) for recipe, runs in speeds.items()}
    noise = math.sqrt(
        statistics.mean(statistics.variance(map(math.log, runs)) for runs in speeds.values())
    )
    print(
        f"The exhaustive sweep ran {len(whole.trials)} recipes, and {len(whole.ranked)} finished."
    )
    print(f"Two runs of one recipe differ by {math.sqrt(2) * noise:.1%} (a standard deviation).")
    for recipe, mean in sorted(means.items(), key=lambda item: -item[1]):
        roles = (
            [f"number {leaders.index(recipe) + 1} of the exhaustive sweep"]
            if recipe in leaders
            else []
        )
        won = (each for each in short if each.best and each.best.recipe == recipe)
        roles += [
            f"won {len(each.trials)} trials{' in a tie' * bool(each.verdict.tied)}" for each in won
        ]
        print(f"  {recipe.label:<40} {mean / max(means.values()) - 1:+6.1%}  {', '.join(roles)}")


if __name__ == "__main__":
    main()
