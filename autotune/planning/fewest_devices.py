"""Answer `cluster.devices=min`: the fewest devices that safely fit, and that meet `job.days`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from autotune.inputs.config.unsized import DEVICES_KEY, FEWEST, UnsizedRequest
from autotune.planning.count_search import Finding, smallest_enough
from autotune.planning.device_counts import fewest_at_peak_flops, layouts_by_count
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.ranker import NO_OFFLOAD, Ranker
from autotune.planning.ranking import Ranking
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.request import Request
from autotune.schema.units import counted, rounded

# The search ends once so many times the devices have brought less than this gain.
GROWTH_WITHOUT_GAIN = 8
LEAST_GAIN = 1.02
# Its effort is counted in recipes, so that its answer does not depend on the machine.
EFFORT_OF_A_PLAN = 30_000
MOST_EFFORT = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Fewest:
    """This is the answer to `cluster.devices=min` on one cluster."""

    best: Estimate
    """The recommended recipe, on the fewest devices."""
    counts_planned: int
    is_complete: bool
    """Whether every smaller count was planned or ruled out. Otherwise the search was cut short."""
    has_own_batch: bool
    has_baseline: bool
    """Whether there is a user's recipe, which rules out the counts on which it is illegal."""
    without_offload: int | None = None
    """The fewest devices with no offload, if the recommended recipe has to offload."""


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """An attempt is the plan for one count."""

    request: Request
    best: Estimate | None
    """The fastest recipe that fits safely, if one does."""
    shortfall: float
    """Its days over the deadline, or else the least share of the memory that any recipe needs."""

    @property
    def distance(self) -> tuple[bool, float]:
        """A key that sorts the attempt which is nearest to being enough first."""
        return self.best is None, self.shortfall


class _SearchEnded(Exception):
    """More devices have stopped helping, or the search has spent its effort."""


def with_fewest_devices(requests: Sequence[Request]) -> tuple[list[Request], list[Fewest]]:
    """Return the requests with a number in place of each `min`, and how each was found.

    A cluster that has no such number is left out with a note. Its error is raised if none is left.
    """
    sized: list[Request] = []
    answers = []
    errors: dict[str, AutotuneError] = {}
    for request in requests:
        if not isinstance(request, UnsizedRequest):
            sized.append(request)
            continue
        try:
            found, answer = _fewest(request)
        except (BadInput, NothingFits) as error:
            cluster = request.problem.cluster
            errors[cluster.name or cluster.device] = error
            continue
        sized.append(replace(found, notes=(*request.notes, *found.notes)))
        answers.append(answer)
    if not sized:
        raise next(iter(errors.values()))
    left_out = tuple(f"Left out: {name}. {error}" for name, error in errors.items())
    sized[0] = replace(sized[0], notes=(*sized[0].notes, *left_out))
    return sized, answers


def with_the_number(words: Sequence[str], answers: Sequence[Fewest]) -> list[str]:
    """Return the settings of a plan for one cluster, with the number in place of `min`."""
    if len(answers) != 1:
        return list(words)
    number = f"{DEVICES_KEY}={answers[0].best.problem.cluster.devices}"
    return [number if word.lstrip("+").startswith(f"{DEVICES_KEY}=") else word for word in words]


def _fewest(request: UnsizedRequest) -> tuple[Request, Fewest]:
    search = _Search(request)
    at_peak = fewest_at_peak_flops(request)
    attempt = search.run(at_least=at_peak)
    if attempt is None:
        # The error names the soonest that can be done. Only so many devices could be any sooner.
        attempt = search.run(at_least=at_peak / search.least_lateness)
    if attempt is None or attempt.best is None:
        raise search.error()

    without_offload = None
    if attempt.best.recipe.offload != "none" and request.axes["offload"] is None:
        on_devices = _Search(replace(request, axes=request.axes | NO_OFFLOAD))
        if other := on_devices.run(at_least=attempt.request.problem.cluster.devices):
            without_offload = other.request.problem.cluster.devices
    return attempt.request, Fewest(
        best=attempt.best,
        counts_planned=len(search.attempts),
        is_complete=search.is_complete,
        has_own_batch=request.has_own_batch,
        has_baseline=request.baseline is not None,
        without_offload=without_offload,
    )


class _Search:
    """This plans each count that is asked of it once, and keeps what it found."""

    def __init__(self, request: UnsizedRequest) -> None:
        self._request = request
        self._layouts = layouts_by_count(request)
        self._errors: dict[int, BadInput] = {}
        self._effort = 0
        self.attempts: dict[int, _Attempt] = {}
        self.is_complete = True

    def run(self, at_least: float) -> _Attempt | None:
        """Return the attempt on the fewest devices that are enough, if any are."""
        layouts = {count: ways for count, ways in self._layouts.items() if count >= at_least}
        self._effort = 0
        with suppress(_SearchEnded):
            smallest_enough(layouts, self._try)
        enough = [count for count, attempt in self.attempts.items() if _is_enough(attempt)]
        return self.attempts[min(enough)] if enough else None

    @property
    def least_lateness(self) -> float:
        """The least days so far as a multiple of the deadline. It is infinite if nothing fitted."""
        fitting = [attempt for attempt in self.attempts.values() if attempt.best]
        return min((attempt.shortfall for attempt in fitting), default=math.inf)

    def error(self) -> AutotuneError:
        """Return why no count is enough."""
        if not self.attempts:
            return BadInput(
                f"{DEVICES_KEY}={FEWEST} found no number of devices with a legal recipe. "
                + next((f"On {count:,}: {error}" for count, error in self._errors.items()), "")
            )
        nearest = self.attempts[self._nearest_count()]
        if nearest.best:
            return NothingFits(_explain_too_slow(nearest.best, self._request.has_own_batch))
        request = nearest.request
        start = f"No number of devices fits safely. {request.problem.cluster.label} comes nearest"
        if nearest.shortfall < 1:
            return NothingFits(
                f"{start}, with a borderline recipe. To allow it, add "
                "search.min_fit_probability=0.5."
            )
        return NothingFits(f"{start}. {explain_nothing_fits(request, Ranker.for_plan(request))}")

    def _try(self, count: int) -> Finding:
        if count not in self.attempts and count not in self._errors:
            self._check_worth_planning(count)
            self._effort += EFFORT_OF_A_PLAN
            try:
                self.attempts[count] = self._plan(count)
            except BadInput as error:
                self._errors[count] = error
                self._effort -= EFFORT_OF_A_PLAN * 9 // 10  # A refusal takes little.
        if count in self._errors:
            return Finding(is_enough=False, devices_needed=None)
        attempt = self.attempts[count]
        return Finding(_is_enough(attempt), count * attempt.shortfall)

    def _check_worth_planning(self, count: int) -> None:
        has_answer = any(map(_is_enough, self.attempts.values()))
        # Until some count is enough there is nothing to give, so that may take longer.
        if self._effort > (1 if has_answer else 4) * MOST_EFFORT:
            self.is_complete = False
            raise _SearchEnded
        if self.attempts and not has_answer:
            node = self._request.problem.cluster.devices_per_node
            if count > GROWTH_WITHOUT_GAIN * max(node, self._nearest_count()):
                raise _SearchEnded

    def _nearest_count(self) -> int:
        """Return the smallest count that comes about as near to being enough as any."""
        lacks_fit, least = min(attempt.distance for attempt in self.attempts.values())
        near = (lacks_fit, LEAST_GAIN * least)
        return min(count for count, attempt in self.attempts.items() if attempt.distance <= near)

    def _plan(self, count: int) -> _Attempt:
        request = self._request.sized(count)
        request = replace(request, axes=request.axes | {"offload": self._request.axes["offload"]})
        search = request.search
        estimator = estimator_for(request, lambda note: None)
        ranker = Ranker.for_plan(request)
        ranking = ranker.rank(request.problem, request.axes, search.likely_to_fit, estimator)
        self._effort += len(ranking.recipes)

        required = SAFE if search.min_fit_probability is None else search.min_fit_probability
        rows = ranking.fastest_first(required)
        if not len(rows):
            return _Attempt(request=request, best=None, shortfall=_least_memory_use(ranking))
        best = Estimate.of(ranking, rows[0])
        deadline_days = request.problem.job.days
        if deadline_days and best.days:
            return _Attempt(request=request, best=best, shortfall=best.days / deadline_days)
        return _Attempt(request=request, best=best, shortfall=_least_memory_use(ranking))


def _is_enough(attempt: _Attempt) -> bool:
    if attempt.best is None:
        return False
    duration = attempt.best.duration
    return duration is None or duration.meets_deadline


def _least_memory_use(ranking: Ranking) -> float:
    """Return the least share that any recipe needs of the device, or of the host if that's more."""
    estimates = ranking.estimates
    host_use = estimates.host_bytes / (ranking.problem.cluster.host_capacity_bytes or np.inf)
    return float(np.maximum(estimates.memory_use, host_use).min())


def _explain_too_slow(best: Estimate, has_own_batch: bool) -> str:
    job, duration = best.problem.job, best.duration
    assert duration is not None and job.tokens and job.days, "only a deadline can be missed"
    lines = [
        f"No number of devices trains {job.tokens:.3g} tokens within job.days={job.days:g}. About "
        f"the soonest is {best.problem.cluster.label}, with {best.name}: "
        f"{rounded(duration.days)} days, predicted."
    ]
    batch = f"job.global_batch={job.global_batch}"
    if not has_own_batch:
        batch = f"The default {batch}"
    ranks = counted(job.global_batch, "data-parallel rank")
    lines.append(f"{batch} allows at most {ranks}, so more devices only split the model further.")
    ways_out = ["a larger job.global_batch, if the training allows it"]
    if duration.goodput < 0.8:
        lines.append(f"Failures and checkpoints take {1 - duration.goodput:.0%} of that time.")
        ways_out.append("your own cluster.device_hours_per_failure and cluster.checkpoint_s")
    if "fp8" in best.problem.cluster.formats and best.recipe.precision == "bf16":
        ways_out.append("precision=fp8, which changes what is learned")
    ways_out += [
        f"job.days={math.ceil(duration.days)}",
        f"job.tokens={0.99 * job.tokens * job.days / duration.days:.3g}",
    ]
    return "\n".join([*lines, "What would help:", *(f"  {way}" for way in ways_out)])
