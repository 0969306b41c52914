"""Score the confirmation runs on drawn step times, for `benchmark_winner.py --simulate`."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from autotune.inputs.config.request import load_request
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.result import Repeat, Verdict
from autotune.schema.trial import Trial, figures_of
from autotune.tuning.confirmation.finalists import Confirmation

RECIPES = 8
WRONG_BY = 1.02  # a winner is wrong if its true step is so much longer than the best
DRIFT_MEMORY = 0.9  # the correlation of the drift from one run to the next
PREDICTION = Prediction(step_time_s=1, tokens_per_s_per_device=1, peak_bytes=1, fit_probability=1)


class Scenario(NamedTuple):
    """A scenario gives standard deviations of log(step time), and the device that is assumed."""

    cluster: str
    between_recipes: float
    noise: float
    drift: float


SCENARIOS = {
    "quiet GPU": Scenario("h100", between_recipes=0.05, noise=0.01, drift=0),
    "noisy GPU": Scenario("h100", between_recipes=0.05, noise=0.03, drift=0),
    "equal recipes": Scenario("h100", between_recipes=0, noise=0.03, drift=0),
    "noisy CPU": Scenario("cpu", between_recipes=0.15, noise=0.08, drift=0),
    "drifting CPU": Scenario("cpu", between_recipes=0.15, noise=0.04, drift=0.1),
}


class Machine:
    """This machine draws each recipe's true step time, and then its runs in their order."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario = scenario
        self._random = np.random.default_rng(seed)
        self.true_s = np.exp(self._random.normal(0, scenario.between_recipes, RECIPES))
        self._peaks_bytes = self._random.permutation(RECIPES) + 1
        self._drift = self._random.normal(0, scenario.drift)
        self.drifts: list[float] = []

    def run(self, number: int) -> Outcome:
        """Return the outcome of the next run, which is of this recipe."""
        change = self._random.normal(0, self._scenario.drift * math.sqrt(1 - DRIFT_MEMORY**2))
        self._drift = DRIFT_MEMORY * self._drift + change
        self.drifts.append(self._drift)
        step_s = self.true_s[number] * math.exp(
            self._random.normal(self._drift, self._scenario.noise)
        )
        figures = Figures(
            step_time_s=step_s,
            step_time_spread_s=step_s * self._scenario.noise,
            tokens_per_s_per_device=1 / step_s,
            mfu=0.4,
            peak_bytes=int(self._peaks_bytes[number]),
        )
        return Outcome(status="ok", figures=figures)


def confirm(request: Request, machine: Machine) -> tuple[Verdict, list[Repeat]]:
    """Run every recipe once and then the confirmation runs. Return the verdict and those runs."""
    trials = [
        Trial(
            number=number,
            model=request.problem.model,
            recipe=Recipe(micro_batch=number + 1),
            prediction=PREDICTION,
            outcome=machine.run(number),
            started_at_s=0,
            finished_at_s=0,
        )
        for number in range(RECIPES)
    ]
    repeats: list[Repeat] = []
    while True:
        confirmation = Confirmation(request, trials, repeats)
        due = confirmation.rest_of_round()
        if not due:
            return confirmation.verdict(), repeats
        for trial in due:
            repeats.append(confirmation.repeat_of(trial, machine.run(trial.number)))


def score(request: Request, machine: Machine) -> dict[str, float]:
    """Return one sweep's part in each figure of the table."""
    verdict, repeats = confirm(request, machine)
    best, true_s = verdict.best, machine.true_s
    number = best.trial.number
    speed = figures_of(best.trial).tokens_per_s_per_device
    # No run can show how the machine does at other times, so the truth is its mean over the sweep.
    true_speed = math.exp(-statistics.mean(machine.drifts)) / true_s[number]
    is_wrong = true_s[number] > WRONG_BY * true_s.min()
    scores = {
        "interval holds": best.interval[0] <= true_speed <= best.interval[1],
        "bias": math.log(speed / true_speed),
        "half-width": math.log(best.interval[1] / speed),
        "wrong winner": is_wrong,
        "  and no tie named": is_wrong and not verdict.tied,
        "tie with a single run": not {*verdict.tied} <= {repeat.number for repeat in repeats},
    }
    if verdict.speedup_interval:
        low, high = verdict.speedup_interval
        speedup = true_s[verdict.baseline.trial.number] / true_s[number]
        scores["speed-up's holds"] = low <= speedup <= high
    return scores


def print_simulation(sweeps: int) -> None:
    """Print the mean of each score over so many sweeps of each scenario."""
    means: dict[str, list[float]] = defaultdict(list)
    for scenario in SCENARIOS.values():
        request = load_request(["model=tiny", f"cluster={scenario.cluster}"])
        scores = defaultdict(list)
        for seed in range(sweeps):
            for name, value in score(request, Machine(scenario, seed)).items():
                scores[name].append(float(value))
        for name, values in scores.items():
            means[name].append(statistics.mean(values))
    print(" " * 24 + "".join(f"{name:>15}" for name in SCENARIOS))
    for name, row in means.items():
        print(f"{name:<24}" + "".join(f"{value:>15.1%}" for value in row))
