"""Answer `job.seq_len=max` and `recipe.micro_batch=max`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.inputs.config.largest import OpenRequest
from autotune.inputs.config.maximum import SEQ_LEN_KEY
from autotune.planning.estimate import Estimate
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.reach import Reach, fastest_that_fits, reach_of
from autotune.planning.size_steps import Step, further_steps, steps_up_to
from autotune.planning.sizer import Sizer
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.recipe import as_typed
from autotune.schema.request import Request

MOST_ANSWERS_WITH_STEPS = 4  # A longer list gets its sizes alone, to stay quick and readable.


@dataclass(frozen=True, kw_only=True)
class Largest:
    """This is the answer to `max` for one job on one cluster."""

    key: str
    """The setting that was `max`."""
    request: Request = field(repr=False)
    """The request with the number in its place."""
    settings: dict[str, int]
    """What to type in place of `max`, for the same plan."""
    reach: Reach
    fit_probability: float
    """The least chance of fitting that counts."""
    has_own_batch: bool
    steps: list[Step] = field(default_factory=list)
    """The plain recipe and each technique that the plan adds to it. The last reaches the answer."""
    further: list[Step] = field(default_factory=list)
    """The changes that the plan does not make by itself, each taken alone."""
    fastest: Estimate | None = None
    """For a micro-batch, the recipe that a plan recommends if it may choose any."""

    @property
    def value(self) -> int:
        """The longest length in tokens, or the largest micro-batch."""
        return self.reach.size

    @property
    def best(self) -> Estimate:
        """The fastest recipe that fits at that size."""
        return self.reach.best

    @property
    def is_length(self) -> bool:
        """Whether the question was `job.seq_len=max`."""
        return self.key == SEQ_LEN_KEY

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `largest` in the plan's document."""
        return {
            "key": self.key,
            "value": self.value,
            "next_value": self.reach.next_size,
            "limit": self.reach.limit,
            "min_fit_probability": self.fit_probability,
            "settings": self.settings,
            "compared": dict(self.request.compared),
            "best": self.best.to_json(),
            "fastest": self.fastest.to_json() if self.fastest else None,
            "steps": [step.to_json() for step in self.steps],
            "further": [step.to_json() for step in self.further],
        }


def with_largest_sizes(requests: Sequence[Request]) -> tuple[list[Request], list[Largest]]:
    """Return the requests with a number in place of each `max`, and how each was found.

    One that fits at no size gets the smallest, with a note. If none is left, NothingFits is raised.
    """
    with_steps = sum(isinstance(one, OpenRequest) for one in requests) <= MOST_ANSWERS_WITH_STEPS
    sized: list[Request] = []
    answers = []
    failed = []
    for request in requests:
        if not isinstance(request, OpenRequest):
            sized.append(request)
            continue
        sizer = Sizer(request)
        if reach := reach_of(sizer, {}, exact=True):
            answers.append(_answer(sizer, reach, with_steps))
            sized.append(answers[-1].request)
            continue
        failed.append(sizer)
        smallest = _in_place_of(request, _smallest_request(sizer))
        note = f"For {name_in_a_list(request)}, {_no_size(sizer)} Its row is for that size."
        sized.append(replace(smallest, notes=(*smallest.notes, note)))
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


def name_in_a_list(request: Request) -> str:
    """Return the cluster and the settings that tell a request from the others of its plan."""
    compared = [f"{key}={as_typed(value)}" for key, value in request.compared]
    return " ".join([request.problem.cluster.label, *compared])


def _answer(sizer: Sizer, reach: Reach, with_steps: bool) -> Largest:
    fastest = None
    if not sizer.is_length:
        with suppress(BadInput):  # A pinned field may suit no micro-batch of the default batch.
            fastest = fastest_that_fits(sizer, sizer.stand_in, sizer.stand_in.axes)
    return Largest(
        key=sizer.request.key,
        request=_in_place_of(sizer.request, sizer.at(reach.size)),
        settings=sizer.settings_at(reach.size),
        reach=reach,
        fit_probability=sizer.fit_probability,
        has_own_batch=sizer.has_own_batch,
        steps=steps_up_to(sizer, reach) if with_steps else [],
        further=further_steps(sizer, reach) if with_steps else [],
        fastest=fastest,
    )


def _in_place_of(request: OpenRequest, sized: Request) -> Request:
    """Return the sized request, with what the open one was given after it was assembled."""
    notes = (*request.notes, *sized.notes)
    return replace(sized, notes=notes, compared=request.compared, offer=request.offer)


def _smallest_request(sizer: Sizer) -> Request:
    """Return the request at the smallest size, or else the stand-in if that size is illegal."""
    try:
        request = sizer.at(sizer.smallest)
        sizer.ranker.space(request.problem, request.axes)
    except BadInput:
        return sizer.stand_in
    return request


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
