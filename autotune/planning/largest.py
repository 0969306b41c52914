"""Answer `job.seq_len=max` and `recipe.micro_batch=max`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autotune.inputs.config.comparisons import refused
from autotune.inputs.config.largest import OpenRequest
from autotune.planning.estimate import Estimate
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.reach import Reach, fastest_that_fits, reach_of
from autotune.planning.size_steps import Step, further_steps, steps_up_to
from autotune.planning.sizer import Sizer, low_memory_space
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.request import Request

MOST_ANSWERS_WITH_STEPS = 4  # The JSON of a longer list has its sizes alone, to stay quick.


@dataclass(frozen=True, kw_only=True)
class Largest:
    """This is the answer to `max` for one job on one cluster."""

    request: Request = field(repr=False)
    """The request with the number in place of `max`."""
    reach: Reach
    sizer: Sizer = field(repr=False, compare=False)
    has_steps: bool
    """Whether it has `steps` and `further`. Those take most of the time, so they wait for a use."""

    @property
    def key(self) -> str:
        """The setting that was `max`."""
        return self.sizer.request.key

    @property
    def is_length(self) -> bool:
        """Whether that is `job.seq_len`."""
        return self.sizer.is_length

    @property
    def value(self) -> int:
        """The longest length in tokens, or the largest micro-batch."""
        return self.reach.size

    @property
    def best(self) -> Estimate:
        """The fastest recipe that fits at that size."""
        return self.reach.best

    @property
    def settings(self) -> dict[str, int]:
        """What to type in place of `max`, for the same plan."""
        return self.sizer.settings_at(self.value)

    @cached_property
    def steps(self) -> list[Step]:
        """The default recipe, and each technique that the plan adds to it to reach the answer."""
        return steps_up_to(self.sizer, self.reach) if self.has_steps else []

    @cached_property
    def further(self) -> list[Step]:
        """The changes that the plan does not make by itself, each taken alone."""
        return further_steps(self.sizer, self.reach) if self.has_steps else []

    @cached_property
    def fastest(self) -> Estimate | None:
        """For a micro-batch, the recipe that a plan recommends if it may choose any."""
        if self.is_length or not self.has_steps:
            return None
        request = self.sizer.stand_in
        with suppress(BadInput):  # A pinned field may suit no micro-batch of the default batch.
            return fastest_that_fits(self.sizer, request, request.axes)
        return None

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `largest` in the plan's document."""
        return {
            "key": self.key,
            "value": self.value,
            "next_value": self.reach.next_size,
            "limit": self.reach.limit,
            "min_fit_probability": self.sizer.fit_probability,
            "settings": self.settings,
            "compared": dict(self.request.compared),
            "best": self.best.to_json(),
            "fastest": self.fastest.to_json() if self.fastest else None,
            "steps": [step.to_json() for step in self.steps],
            "further": [step.to_json() for step in self.further],
        }


def with_largest_sizes(requests: Sequence[Request]) -> tuple[list[Request], list[Largest]]:
    """Return the requests with a number in place of each `max`, and how each was found.

    One that fits at no size keeps its place, with the reason. If none is left, that is raised.
    """
    has_steps = len(requests) <= MOST_ANSWERS_WITH_STEPS
    sized: list[Request] = []
    answers = []
    failed = []
    for request in requests:
        if not isinstance(request, OpenRequest):
            sized.append(request)
            continue
        sizer = Sizer(request)
        reach = reach_of(sizer, {}, exact=True)
        if reach is None:
            failed.append(sizer)
            sized.append(
                replace(refused(request, request.compared, _why_none(sizer)), notes=request.notes)
            )
            continue
        found = sizer.at(reach.size)
        # The open request was given these after it was assembled.
        notes = (*request.notes, *found.notes)
        found = replace(found, notes=notes, compared=request.compared, offer=request.offer)
        sized.append(found)
        answers.append(Largest(request=found, reach=reach, sizer=sizer, has_steps=has_steps))
    if len(failed) == len(requests):
        raise _nothing_fits(max(failed, key=_total_memory_bytes))
    return sized, answers


def with_the_size(words: Sequence[str], answers: Sequence[Largest]) -> list[str]:
    """Return the settings of a plan with one answer, with the number in place of `max`."""
    if len(answers) != 1:
        return list(words)
    settings = answers[0].settings
    others = [word for word in words if word.lstrip("+").partition("=")[0] not in settings]
    return [*others, *(f"{key}={value}" for key, value in settings.items())]


def _smallest_request(sizer: Sizer) -> Request:
    """Return the request at the smallest size, or else the stand-in if that size is illegal."""
    try:
        request = sizer.at(sizer.smallest)
        low_memory_space(sizer.ranker, request, request.axes)
    except BadInput:
        return sizer.stand_in
    return request


def _why_none(sizer: Sizer) -> str:
    """Return why a request has no answer: the rule that it breaks, or else the want of memory."""
    request = _smallest_request(sizer)
    try:
        low_memory_space(sizer.ranker, request, request.axes)
    except BadInput as error:
        return str(error)
    return _no_size(sizer)


def _no_size(sizer: Sizer) -> str:
    key = sizer.request.key
    return f"{key}=max has no answer, since not even {key}={sizer.smallest} fits safely."


def _nothing_fits(sizer: Sizer) -> NothingFits:
    """Return the error with the usual advice. Raise BadInput if no recipe is even legal."""
    request = _smallest_request(sizer)
    likely = request.search.likely_to_fit
    if sizer.ranker.rank(request.problem, request.axes, likely, sizer.estimator).best(likely):
        advice = "A borderline recipe may. To allow it, add search.min_fit_probability=0.5."
    else:
        advice = explain_nothing_fits(request, sizer.ranker)
    return NothingFits(f"{_no_size(sizer)} {advice}")


def _total_memory_bytes(sizer: Sizer) -> float:
    cluster = sizer.stand_in.problem.cluster
    return cluster.devices * cluster.most_memory_bytes
