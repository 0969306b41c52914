"""The ways to order a sweep's trials that the benchmark compares."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np

from autotune.planning.replay import picks_of, row_numbers, search
from autotune.schema.request import SearchSettings
from autotune.search.acquisition import Aim
from autotune.search.surrogate import Surrogate
from searching.gp import GpSampler
from searching.sweep import Sweep

Picks = Iterator[tuple[int, bool]]
"""Each row as it is picked, and whether a sweep would have stopped before it."""
Method = Callable[[Sweep], Picks]


def by_sampler(name: Literal["belief", "tpe", "random"], sweep: Sweep) -> Picks:
    """Yield the picks of one of the samplers that `search.sampler` names."""
    settings = SearchSettings(sampler=name, headroom=0, seed=sweep.seed)
    return search(Surrogate(sweep.prior), sweep.outcomes.__getitem__, settings, sweep.cost)


def by_gp(sweep: Sweep) -> Picks:
    """Yield the picks of Optuna's GPSampler, which never stops by itself."""
    sampler = GpSampler(sweep.prior, Aim(headroom=0), params=row_numbers(len(sweep.prior)))
    sampler.seed = sweep.seed
    for row, _ in picks_of(sampler, sweep.outcomes.__getitem__):
        yield row, False


def by_prior(sweep: Sweep) -> Picks:
    """Yield the rows that the prior predicts to fit and then the others, each fastest first."""
    for row in np.lexsort((-sweep.prior.speed, sweep.prior.fullness > 1)):
        yield int(row), False


METHODS: dict[str, Method] = {
    "belief": partial(by_sampler, "belief"),
    "prior": by_prior,
    "tpe": partial(by_sampler, "tpe"),
    "gp": by_gp,
    "random": partial(by_sampler, "random"),
}
