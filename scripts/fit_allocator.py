"""Fit the prior's estimate of the allocator's reserve to replays of traces of varied jobs.

It prints `SHARES` for autotune/priors/memory/allocator.py, and the error of the reserved memory on
jobs that were left out of the fit. It needs no GPU, and about five CPU-seconds for each new job.

example:
  python scripts/fit_allocator.py /tmp/traces
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from allocator.samples import Sample, samples_of
from benchmark_common import new_parser, print_header, print_row
from numpy.typing import NDArray
from scipy.optimize import nnls

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.memory.allocator import Shares, causes_of_reserve
from autotune.priors.memory.state import State
from autotune.priors.pipeline import stage_at

Array = NDArray[np.float64]

JOBS = 76
FOLDS = 5
REWEIGHTINGS = 10
# Errors above this count by their size, and not by its square.
SMALL_ERROR = 0.01
# A cause is dropped if it explains less than this share of the memory in nine jobs out of ten.
LEAST_EFFECT = 0.005


def causes_of(sample: Sample) -> dict[str, float]:
    """Return the sizes that the prior weighs, for the sample's stage."""
    problem = load_request(sample.settings).problem
    problem = replace(problem, framework=replace(problem.framework, activation_factor=1.0))
    layouts = Layouts(problem, Recipes.of([completed(problem, sample.fields)]))
    stage = stage_at(layouts, sample.stage)
    held = StageActivations(stage, Activations(layouts))
    causes = causes_of_reserve(held, State(stage), sample.live_bytes)
    return {name: as_float(size_bytes) for name, size_bytes in causes.items()}


def fitted(causes: Array, reserves: Array) -> Array:
    """Return the shares with the least absolute error. None is negative, and none is negligible."""
    shares = _least_absolute(causes, reserves)
    matters = np.percentile(causes * shares, 90, axis=0) >= LEAST_EFFECT
    return _least_absolute(causes * matters, reserves)


def _least_absolute(causes: Array, reserves: Array) -> Array:
    weights = np.ones(len(reserves))
    for _ in range(REWEIGHTINGS):
        shares, _ = nnls(causes * weights[:, None], reserves * weights)
        weights = np.maximum(abs(causes @ shares - reserves), SMALL_ERROR) ** -0.5
    return shares


def unseen_errors(causes: Array, reserves: Array, folds: Array) -> Array:
    """Return each sample's error, under a fit that saw no job of its fold."""
    errors = np.zeros(len(reserves))
    for fold in range(FOLDS):
        is_unseen = folds == fold
        shares = fitted(causes[~is_unseen], reserves[~is_unseen])
        errors[is_unseen] = causes[is_unseen] @ shares - reserves[is_unseen]
    return abs(errors)


def main() -> None:
    """Trace, fit and print."""
    parser = new_parser(__doc__)
    parser.add_argument("cache", type=Path, help="a folder that keeps the traces for the next fit")
    parser.add_argument("--jobs", type=int, default=JOBS, help=f"(default: {JOBS})")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    by_seed = [samples_of(seed, arguments.cache) for seed in range(arguments.jobs)]
    samples = [sample for stages in by_seed for sample in stages]
    folds = np.array([seed % FOLDS for seed, stages in enumerate(by_seed) for _ in stages])
    by_name = [causes_of(sample) for sample in samples]
    causes_bytes = np.array([list(causes.values()) for causes in by_name])
    live_bytes = np.array([sample.live_bytes for sample in samples])

    print(f"{len(samples)} stages of {sum(map(bool, by_seed))} jobs\n")
    print_header("Expandable", "Reserve", "Median share", "Median error", "90th percentile")
    all_shares = {}
    for expandable in (False, True):
        found = {}
        for kind in Shares._fields:
            replays = [sample.reserves[expandable] for sample in samples]
            reserve_bytes = np.array([getattr(replay, f"{kind}_bytes") for replay in replays])
            # All sizes are shares of the reserved memory, so that the errors are relative ones.
            reserved_bytes = live_bytes + reserve_bytes
            causes = causes_bytes / reserved_bytes[:, None]
            reserves = reserve_bytes / reserved_bytes
            shares = zip(by_name[0], fitted(causes, reserves), strict=True)
            found[kind] = {name: round(float(share), 3) for name, share in shares if share}
            errors = np.percentile(unseen_errors(causes, reserves, folds), [50, 90])
            print_row(expandable, kind, *(f"{x:.1%}" for x in (np.median(reserves), *errors)))
        all_shares[expandable] = Shares(**found)
    print(f"\nSHARES = {all_shares}")


if __name__ == "__main__":
    main()
