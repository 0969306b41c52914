"""Compare the winners of default sweeps with the best of an exhaustive one, on this machine's CPU.

    .venv/bin/python scripts/benchmark_winner.py
    .venv/bin/python scripts/benchmark_winner.py --simulate 2000

The fastest trial of an exhaustive sweep is partly the luckiest. So its leaders and the short
sweeps' winners run again side by side, and only those runs are compared. It takes about 25 minutes,
on a machine with nothing else to do.

--simulate runs nothing. It gives the confirmation runs drawn step times whose truth is known, and
counts how often the intervals hold it and how often the winner is wrong.
"""

import contextlib
import math
import statistics
import tempfile

from benchmark_common import measure, new_parser
from simulated_verdicts import print_simulation

from autotune.inputs.config.request import load_request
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


def run_sweep(words: str) -> SweepResult:
    """Run a sweep, one trial at a time."""
    return sweep(load_request(f"{words} search.concurrency=1".split()))


def side_by_side(request: Request, recipes: list[Recipe], rounds: int) -> dict[Recipe, list[float]]:
    """Return each recipe's speed in each round. The order alternates, so drift favours none."""
    speeds: dict[Recipe, list[float]] = {recipe: [] for recipe in recipes}
    with warm_pool(request, worker_groups=1) as pool:
        for number in range(rounds):
            for recipe in reversed(recipes) if number % 2 else recipes:
                speeds[recipe].append(measure(pool, request.run(recipe)).tokens_per_s_per_device)
    return speeds


def roles_of(recipe: Recipe, leaders: list[Recipe], short_sweeps: list[SweepResult]) -> list[str]:
    """Return the recipe's place in the exhaustive sweep, and the short sweeps that it won."""
    roles = []
    if recipe in leaders:
        roles.append(f"number {leaders.index(recipe) + 1} of the exhaustive sweep")
    for result in short_sweeps:
        if result.best and result.best.recipe == recipe:
            tie = " in a tie" if result.verdict.tied else ""
            roles.append(f"won {len(result.trials)} trials{tie}")
    return roles


def main() -> None:
    """Print how far each winner and leader is behind the fastest of them."""
    parser = new_parser(__doc__)
    parser.add_argument("overrides", nargs="*", help=f"by default {PROBLEM}")
    parser.add_argument("--sweeps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--simulate", type=int, metavar="SWEEPS", help="of each kind of noise")
    arguments = parser.parse_args()
    if arguments.simulate:
        print_simulation(arguments.simulate)
        return

    problem = " ".join(arguments.overrides) or PROBLEM
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        short = [run_sweep(f"{problem} out=short{number}") for number in range(arguments.sweeps)]
        whole = run_sweep(f"{problem} {EXHAUSTIVE} out=whole")
    leaders = [trial.recipe for trial in whole.ranked if whole.has_headroom(trial)][:LEADERS]
    winners = [result.best.recipe for result in short if result.best]
    speeds = side_by_side(whole.request, list(dict.fromkeys(leaders + winners)), arguments.rounds)

    means = {recipe: statistics.geometric_mean(runs) for recipe, runs in speeds.items()}
    variance = statistics.mean(statistics.variance(map(math.log, runs)) for runs in speeds.values())
    print(f"The exhaustive sweep ran {len(whole.trials)} recipes; {len(whole.ranked)} finished.")
    print(f"Two runs of one recipe differ by {math.sqrt(2 * variance):.1%} (a standard deviation).")
    for recipe in sorted(means, key=means.get, reverse=True):
        behind = means[recipe] / max(means.values()) - 1
        print(f"  {recipe.label:<40} {behind:+6.1%}  {', '.join(roles_of(recipe, leaders, short))}")


if __name__ == "__main__":
    main()
