"""Find how far a length or a micro-batch can go, with one set of recipes to choose from.

Estimates of the low-memory recipes alone locate the size. The ranking of an ordinary plan then
settles it, so the answer is the one that a plan gives with that number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.frameworks.legality import unlaunchable
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.ranking import PARALLEL_SIZES
from autotune.planning.size_search import last_that_fits, last_within_capacity, thinned
from autotune.planning.sizer import FINE_STEP_TOKENS, Limit, Sizer, low_memory_space
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, LOGISTIC_SLOPE, capacity_to_fit
from autotune.rules.counts import divisors
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Request
from autotune.search.space import Space

STEP_TOKENS = 256
FEW_STEPS = 16  # A length of fewer steps than this is found again, in fine steps.
MANY_STEPS = 512  # At a length of so many steps the step doubles, since no estimate is finer.
ROUGH_STEP = 1.05


@dataclass(frozen=True, kw_only=True)
class Reach:
    """A reach is the largest size that fits, and what stops the next one."""

    size: int
    best: Estimate
    """The fastest recipe that fits at that size."""
    limit: Limit
    next_size: int | None
    """The next size that was tried, at which nothing fits. There is none at a hard limit."""
    refusal: str | None = None
    """The rule that the next size breaks, if that is the limit."""


def reach_of(
    sizer: Sizer, changes: Axes, start: int | None = None, *, exact: bool = False
) -> Reach | None:
    """Return the largest size that fits with these axes changed, or None if no size does.

    Unless it is `exact`, it may be a few percent short where uneven pipeline stages go further.
    """
    return _Search(sizer, changes, exact).run(start)


def fastest_that_fits(sizer: Sizer, request: Request, axes: Axes) -> Estimate | None:
    """Return the recipe that a plan recommends, if it fits. Raise BadInput if none is legal."""
    estimator = estimator_for(request, lambda note: None)
    ranking = sizer.ranker.rank(request.problem, axes, request.search.likely_to_fit, estimator)
    rows = ranking.fastest_first(sizer.fit_probability)
    return Estimate.of(ranking, rows[0]) if len(rows) else None


class _Search:
    """This ranks each size that is asked of it once, and keeps what it found."""

    def __init__(self, sizer: Sizer, changes: Axes, exact: bool) -> None:
        self._sizer = sizer
        self._changes = changes
        self._is_exact = exact
        self._bests: dict[int, Estimate | None] = {}
        self._refusals: dict[int, str] = {}

    def run(self, start: int | None) -> Reach | None:
        sizer = self._sizer
        if not sizer.is_length:
            return self._last_of(self._micro_batches(), start or 1)
        step = self._step_tokens()
        reach = self._last_of(self._lengths(step), start or sizer.stand_in.problem.job.seq_len)
        if reach and (reach.next_size is None or reach.size >= FEW_STEPS * step):
            return reach
        first, last = (reach.size, reach.next_size) if reach else (0, sizer.smallest + step)
        finer = self._lengths(FINE_STEP_TOKENS, first, last)
        return self._last_of(finer, first)

    def _step_tokens(self) -> int:
        """Return a step at whose multiples no layout is illegal for want of a divisor."""
        axes = self._sizer.stand_in.axes | self._changes
        devices = self._sizer.stand_in.problem.cluster.devices
        # Twice cp, times tp, may have to divide the length. Together they divide the devices.
        if axes["cp"] is None:
            return math.lcm(STEP_TOKENS, 2 * devices)
        cps = [cp for cp in axes["cp"] if isinstance(cp, int)]
        tps = math.gcd(devices, self._sizer.stand_in.problem.model.heads)
        return math.lcm(STEP_TOKENS, math.gcd(2 * devices, 2 * tps * math.lcm(*cps)))

    def _lengths(self, step: int, first: int = 0, last: int | None = None) -> list[int]:
        """Return multiples of the step in a range, and the range's end."""
        ceiling, _ = self._sizer.ceiling
        last = min(last or ceiling, ceiling)
        length = math.ceil(max(first, self._sizer.smallest) / step) * step
        lengths = []
        while length < last:
            lengths.append(length)
            if length >= MANY_STEPS * step and length % (2 * step) == 0:
                step *= 2
            length += step
        return [*lengths, last]

    def _micro_batches(self) -> Sequence[int]:
        sizer = self._sizer
        ceiling, _ = sizer.ceiling
        if not sizer.has_own_batch:
            return range(1, ceiling + 1)
        try:
            space = self._low_memory_space(sizer.stand_in, {"micro_batch": divisors(ceiling)})
        except BadInput:
            return []
        legal = (space.unlisted.layouts if space.unlisted else space.recipes).values_of(
            "micro_batch"
        )
        return [size for size in divisors(ceiling) if size in legal]

    def _last_of(self, sizes: Sequence[int], start: int) -> Reach | None:
        guess = last_within_capacity(sizes, self._load, start)
        size = self._settled(sizes, guess or 0)
        best = self._bests[size] if size else None
        if size is None or best is None:
            return None
        if size == sizes[-1]:
            return Reach(size=size, best=best, limit=self._sizer.ceiling[1], next_size=None)
        next_size = sizes[sizes.index(size) + 1]
        refusal = self._refusals.get(next_size)
        limit: Limit = "rules" if refusal else "memory"
        return Reach(size=size, best=best, limit=limit, next_size=next_size, refusal=refusal)

    def _settled(self, sizes: Sequence[int], guess: int) -> int | None:
        """Return the size that a plan's ranking gives. Its solved stages may pass the guess."""
        at_guess = self._best(guess) if guess else None
        if at_guess and not self._is_exact:
            if at_guess.recipe.pp == 1 and self._sizer.estimator is estimate_recipes:
                return guess
            sizes = thinned(sizes, guess, ROUGH_STEP)
        return last_that_fits(sizes, lambda size: self._best(size) is not None, guess)

    def _best(self, size: int) -> Estimate | None:
        if size not in self._bests:
            try:
                request = self._sizer.at(size)
                axes = request.axes | self._changes
                best = fastest_that_fits(self._sizer, request, axes)
                if best:
                    self._check_export(request, best.recipe)
                self._bests[size] = best
            except BadInput as error:
                self._bests[size] = None
                self._refusals[size] = str(error)
        return self._bests[size]

    def _load(self, size: int) -> float:
        """Return the least share of the device, the host or the disk that a recipe needs to fit."""
        sizer = self._sizer
        try:
            request = sizer.at(size)
            recipes = self._low_memory_space(request, {}).recipes
            self._check_export(request, recipes[0])  # A space has only such recipes, or none.
        except BadInput as error:
            self._refusals[size] = str(error)
            return math.inf
        estimates, cluster = sizer.estimator(request.problem, recipes), request.problem.cluster
        chance = sizer.fit_probability
        margins = (chance / (1 - chance)) ** (estimates.memory_error / LOGISTIC_SLOPE)
        offloaded = np.maximum(
            estimates.host_bytes / (cluster.host_capacity_bytes or np.inf),
            estimates.disk_bytes / (cluster.disk_bytes or np.inf),
        )
        loads = np.maximum(
            margins * estimates.memory_use,
            capacity_to_fit(1, chance, HOST_MEMORY_ERROR) * offloaded,
        )
        # Two risks multiply, so a recipe can be within each margin and still not be safe.
        is_close = (estimates.fit_probability > 0.01) & (estimates.fit_probability < 0.99)
        chances = estimates.fit_probability.clip(0.01, 0.99)
        odds_short = chance / (1 - chance) * (1 - chances) / chances
        loads = np.where(is_close, odds_short ** (estimates.memory_error / LOGISTIC_SLOPE), loads)
        return float(loads.min())

    def _check_export(self, request: Request, recipe: Recipe) -> None:
        """Raise BadInput if this size has left a plan only layouts that the export lacks."""
        problem = request.problem
        if self._sizer.has_an_export and unlaunchable(problem, recipe, PARALLEL_SIZES):
            raise BadInput(
                f"job.global_batch={problem.job.global_batch} leaves no layout on "
                f"{problem.cluster.label} that the export to {problem.framework.name} can write."
            )

    def _low_memory_space(self, request: Request, changes: Axes) -> Space:
        return low_memory_space(self._sizer.ranker, request, request.axes | self._changes | changes)
