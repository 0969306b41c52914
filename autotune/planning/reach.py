"""Find how far a length or a micro-batch can go, with one set of recipes to choose from.

Estimates of the low-memory recipes alone locate the size. The ranking of an ordinary plan then
settles it, so the answer is the one that a plan gives with that number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.largest import OpenRequest, Settings
from autotune.inputs.config.maximum import GLOBAL_BATCH_KEY, MICRO_BATCH_KEY, SEQ_LEN_KEY
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.ranker import LOW_MEMORY_FIELDS, Ranker
from autotune.planning.ranking import Estimator
from autotune.planning.size_search import last_that_fits, last_within_capacity
from autotune.planning.suggestions import LOWEST_MEMORY, SHORTEST_SEQ_LEN
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, LOGISTIC_SLOPE, SAFE, capacity_to_fit
from autotune.rules.counts import divisors
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Axes
from autotune.schema.request import Request
from autotune.search.space import Space

LONGEST_SEQ_LEN = 2**24  # `Job` takes no more, of tokens or of sequences.
LARGEST_MICRO_BATCH = 4096
STEP_TOKENS = 256
FINE_STEP_TOKENS = SHORTEST_SEQ_LEN
FEW_STEPS = 16  # A length of fewer steps than this is found again, in fine steps.
# With one, no gradient would be held during a forward pass, and the answer would not survive
# gradient accumulation.
MICRO_BATCHES_PER_STEP = 2

Limit = Literal["memory", "positions", "data", "global_batch", "rules", "search"]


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


class Sizer:
    """A sizer gives one job's request at any size. `settings` change the job or its cluster."""

    def __init__(self, request: OpenRequest, settings: Settings | None = None) -> None:
        self.request = request
        self.is_length = request.key == SEQ_LEN_KEY
        self._settings = dict(settings or {})
        self.stand_in = request.with_settings(self._settings)
        frees_batch = self._settings.get(GLOBAL_BATCH_KEY) == AUTO
        self.has_own_batch = request.has_own_batch and not frees_batch
        self.ranker = Ranker.for_plan(request)
        stated = request.search.min_fit_probability
        self.fit_probability = SAFE if stated is None else stated
        self._requests: dict[int, Request] = {}

    def at(self, size: int) -> Request:
        """Return the request with this number in place of `max`, or raise BadInput."""
        if size not in self._requests:
            settings = {**self._settings, **self.settings_at(size)}
            self._requests[size] = self.request.with_settings(settings)
        return self._requests[size]

    def settings_at(self, size: int) -> dict[str, int]:
        """Return what to type in place of `max`. A default batch must not cap the micro-batch."""
        if self.is_length or self.has_own_batch:
            return {self.request.key: size}
        batch = MICRO_BATCHES_PER_STEP * size * self.stand_in.problem.cluster.devices
        return {MICRO_BATCH_KEY: size, GLOBAL_BATCH_KEY: batch}

    @cached_property
    def ceiling(self) -> tuple[int, Limit]:
        """The size that no memory would let the job pass, and the reason."""
        problem = self.stand_in.problem
        if not self.is_length:
            if self.has_own_batch:
                return problem.job.global_batch, "global_batch"
            most = LONGEST_SEQ_LEN // (MICRO_BATCHES_PER_STEP * problem.cluster.devices)
            return min(LARGEST_MICRO_BATCH, most), "search"
        model = problem.model
        positions = model.learned_positions or (model.profiled.seq_len if model.profiled else None)
        longest = positions or LONGEST_SEQ_LEN
        if problem.job.padded:
            settings = {SEQ_LEN_KEY: longest, GLOBAL_BATCH_KEY: problem.job.global_batch}
            longest_row = self.request.with_settings(self._settings | settings).problem.job.seq_len
            if longest_row < longest:
                return longest_row, "data"
        return longest, "positions" if positions else "search"

    @property
    def smallest(self) -> int:
        """The least size that is tried. A length must hold the prompt and the images."""
        if not self.is_length:
            return 1
        job = self.stand_in.problem.job
        prompt_len = job.prompt_len if job.task == "grpo" else 0
        steps = max(prompt_len, job.image_tokens) // FINE_STEP_TOKENS + 1
        return min(steps * FINE_STEP_TOKENS, self.ceiling[0])

    @cached_property
    def estimator(self) -> Estimator:
        """The prior, corrected by any history."""
        return estimator_for(self.stand_in, lambda note: None)


def reach_of(sizer: Sizer, changes: Axes, start: int | None = None) -> Reach | None:
    """Return the largest size that fits with these axes changed, or None if no size does."""
    return _Search(sizer, changes).run(start)


def fastest_that_fits(sizer: Sizer, request: Request, axes: Axes) -> Estimate | None:
    """Return the recipe that a plan recommends, if it fits. Raise BadInput if none is legal."""
    estimator = estimator_for(request, lambda note: None)
    ranking = sizer.ranker.rank(request.problem, axes, request.search.likely_to_fit, estimator)
    rows = ranking.fastest_first(sizer.fit_probability)
    return Estimate.of(ranking, rows[0]) if len(rows) else None


def searched_axes(ranker: Ranker, axes: Axes) -> Axes:
    """Return the axes with the fields opened that a plan searches unasked if memory is short."""
    if axes["offload"] is None or (ranker.refines and axes["recompute"] is None):
        return axes | {field: None for field in LOW_MEMORY_FIELDS if axes[field] == ()}
    return axes


class _Search:
    """This ranks each size that is asked of it once, and keeps what it found."""

    def __init__(self, sizer: Sizer, changes: Axes) -> None:
        self._sizer = sizer
        self._changes = changes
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
        """Return the multiples of the step in a range, and the range's end."""
        ceiling, _ = self._sizer.ceiling
        last = min(last or ceiling, ceiling)
        first = math.ceil(max(first, self._sizer.smallest) / step) * step
        return [*range(first, last, step), last]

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
        size = last_that_fits(sizes, lambda size: self._best(size) is not None, guess or 0)
        best = self._bests[size] if size else None
        if size is None or best is None:
            return None
        if size == sizes[-1]:
            return Reach(size=size, best=best, limit=self._sizer.ceiling[1], next_size=None)
        next_size = sizes[sizes.index(size) + 1]
        refusal = self._refusals.get(next_size)
        limit: Limit = "rules" if refusal else "memory"
        return Reach(size=size, best=best, limit=limit, next_size=next_size, refusal=refusal)

    def _best(self, size: int) -> Estimate | None:
        if size not in self._bests:
            try:
                request = self._sizer.at(size)
                axes = request.axes | self._changes
                self._bests[size] = fastest_that_fits(self._sizer, request, axes)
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
        except BadInput:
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
        is_close = (0.01 < estimates.fit_probability) & (estimates.fit_probability < 0.99)
        chances = estimates.fit_probability.clip(0.01, 0.99)
        odds_short = chance / (1 - chance) * (1 - chances) / chances
        loads = np.where(is_close, odds_short ** (estimates.memory_error / LOGISTIC_SLOPE), loads)
        return float(loads.min())

    def _low_memory_space(self, request: Request, changes: Axes) -> Space:
        ranker = self._sizer.ranker
        axes = searched_axes(ranker, request.axes | self._changes | changes)
        pins = {field: values for field, values in LOWEST_MEMORY.items() if axes[field] is None}
        try:
            return ranker.space(request.problem, axes | pins)
        except BadInput:  # A field that the user pinned may need one of the other values.
            return ranker.space(request.problem, axes)
