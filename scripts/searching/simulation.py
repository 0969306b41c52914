"""Simulated sweeps, each of which follows from its seed alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Recipes
from autotune.schema.problem import Problem
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from searching.causes import hide_causes
from searching.problems import SpaceKind, draw_space
from searching.sweep import Sweep, device_seconds_of, trial_cost
from searching.truth import ordinary_world

SEEDS = {"tuning": range(200), "report": range(10_000, 10_200)}
RUN_NOISE = 0.01
FEWEST_THAT_FIT = 3
# These are assumed: from a small script on one node, to a job that loads a large checkpoint.
STARTUP_RANGE_S = (20, 240)


@dataclass(frozen=True, kw_only=True)
class SimulatedSweep(Sweep):
    """A simulated sweep also knows what it was made from."""

    problem: Problem
    recipes: Recipes
    kind: SpaceKind
    peak_bytes: np.ndarray
    shows_peaks: bool
    causes: dict[str, float]
    """The strength of each hidden cause."""


def sweeps(seeds: Iterable[int]) -> list[SimulatedSweep]:
    """Return the sweep of each seed."""
    return [simulate(seed) for seed in seeds]


def simulate(seed: int) -> SimulatedSweep:
    """Return this seed's sweep. Four seeds in a row have each kind, with peaks and without."""
    kind: SpaceKind = "grid" if seed % 4 < 2 else "default"
    shows_peaks = seed % 2 == 0
    # With a stream each, a change to how the truth is drawn leaves the problems as they are.
    for_space, for_world, for_causes, for_runs = np.random.default_rng(seed).spawn(4)
    while True:
        problem, recipes = draw_space(for_space, kind)
        world = ordinary_world(problem, recipes, for_world)
        causes = hide_causes(world, for_causes)
        truth = world.truth()
        if truth.fits.sum() >= FEWEST_THAT_FIT:
            break

    startup_s = math.exp(for_runs.uniform(*np.log(STARTUP_RANGE_S)))
    measured = truth.speed * for_runs.lognormal(0, RUN_NOISE, len(recipes))
    outcomes = [Observation(row=row, fitted=False) for row in range(len(recipes))]
    for row in np.flatnonzero(truth.fits).tolist():
        peak_bytes = float(truth.peak_bytes[row]) if shows_peaks else None
        speed = float(measured[row])
        outcomes[row] = Observation(row=row, speed=speed, peak_bytes=peak_bytes, fitted=True)
    return SimulatedSweep(
        prior=Prior.of(problem, recipes),
        outcomes=outcomes,
        cost=trial_cost(problem, startup_s),
        speed=truth.speed,
        fits=truth.fits,
        device_seconds=device_seconds_of(problem, startup_s, truth.speed, truth.fits),
        seed=seed,
        problem=problem,
        recipes=recipes,
        kind=kind,
        peak_bytes=truth.peak_bytes,
        shows_peaks=shows_peaks,
        causes=causes,
    )
