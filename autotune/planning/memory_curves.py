"""Follow the peak memory of a few fixed recipes as the sequence length grows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from autotune.frameworks.legality import check_recipe
from autotune.inputs.config.maximum import SEQ_LEN_KEY
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.history import estimator_for
from autotune.planning.plan import Plan
from autotune.planning.ranking import Estimator
from autotune.planning.reach import FEW_STEPS, MANY_STEPS, STEP_TOKENS, Reach
from autotune.planning.same_layout import steps_in_the_same_layout
from autotune.planning.size_search import last_that_fits
from autotune.planning.size_steps import Step
from autotune.planning.sizer import FINE_STEP_TOKENS, LONGEST_SEQ_LEN
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem

MOST_CURVES = 7
LEAST_GAIN = 1.1  # A step that reaches no further than this would only crowd the chart.
SHORTER_BY = 8  # The curves start at this fraction of the shortest length that matters.
MOST_COMPARED = 5


@dataclass(frozen=True, kw_only=True)
class MemoryCurve:
    """A curve is one recipe of one job, with the same global batch at every length."""

    entry: ClusterPlan = field(repr=False)
    step: Step | None = None
    """The step towards a longer context that gave the recipe, if one did."""
    origin: Estimate
    """The estimate that the plan or the step has of the recipe. It is one of the points."""
    points: list[Estimate]
    """The estimates at rising lengths, up to the first that is beyond the device's memory."""
    last_safe: Estimate | None
    """The point with the longest length that fits safely, if any does."""

    @property
    def longest(self) -> int:
        """The longest length that fits safely, or 0."""
        return length_of(self.last_safe) if self.last_safe else 0


def length_of(estimate: Estimate) -> int:
    """Return the sequence length that an estimate is for."""
    return estimate.problem.job.seq_len


def required_fit_probability(entry: ClusterPlan) -> float:
    """Return the least chance of fitting that counts, as it does for `job.seq_len=max`."""
    return entry.request.search.min_fit_probability or SAFE


def memory_curves(plan: Plan, entries: Sequence[ClusterPlan]) -> list[MemoryCurve]:
    """Return a curve for the best recipe of each of these entries, which must have one.

    A plan of one job on one cluster also gets the user's own recipe, and those that reach further.
    There is no curve if the model's sequences are images, whose size sets their length.
    """
    profiled = entries[0].request.problem.model.profiled
    if profiled and profiled.seq_len:
        return []
    real = [_on_real_hardware(entry) for entry in plan.clusters if not entry.is_refused]
    shortest = min(entry.request.problem.job.seq_len for entry in entries)
    answers = [answer for answer in plan.largest if answer.key == SEQ_LEN_KEY]
    for step in (step for answer in answers for step in answer.steps):
        if step.reach and len(plan.clusters) == 1:
            shortest = min(shortest, step.reach.size)

    curves = []
    for entry in entries[:MOST_COMPARED]:
        request = replace(entry.request, problem=_on_real_hardware(entry))
        tracer = _Tracer(entry, estimator_for(request, lambda note: None, real), shortest)
        reach = next((answer.reach for answer in answers if answer.request is entry.request), None)
        curves.append(tracer.curve(entry.ranked[0], reach))
    if len(plan.clusters) > 1:
        return curves

    if entry.yours and entry.yours.recipe != entry.ranked[0].recipe:
        curves.append(tracer.curve(entry.yours))
    if answers:
        up_to_answer = _steps_that_matter(answers[0].steps, beyond=0)
        steps = [step for step in up_to_answer if _size(step) < answers[0].value]
        steps += [
            step for step in answers[0].further if _size(step) > LEAST_GAIN * curves[0].longest
        ]
    else:
        steps = _steps_that_matter(steps_in_the_same_layout(entry), beyond=curves[0].longest)
    drawn = [(curve.origin.recipe, curve.longest) for curve in curves]
    steps = [
        step for step in steps if step.reach and (step.reach.best.recipe, _size(step)) not in drawn
    ]
    for step in steps[: MOST_CURVES - len(curves)]:
        assert step.reach is not None
        curves.append(replace(tracer.curve(step.reach.best, step.reach), step=step))
    return curves


def _steps_that_matter(steps: Sequence[Step], beyond: int) -> list[Step]:
    """Return the steps that reach well beyond those before, and the one that goes furthest."""
    kept: list[Step] = []
    for step in steps:
        if step.name != "yours" and _size(step) > LEAST_GAIN * beyond:
            kept.append(step)
            beyond = _size(step)
    if steps and _size(steps[-1]) > beyond:
        kept.append(steps[-1])
    return kept


def _size(step: Step) -> int:
    return step.reach.size if step.reach else 0


def _on_real_hardware(entry: ClusterPlan) -> Problem:
    """Return the problem without its what-if figures, which is how a plan reads a history."""
    return replace(entry.request.problem, cluster=entry.own_cluster or entry.cluster)


@dataclass(frozen=True)
class _Tracer:
    """This makes the curves of one entry of a plan."""

    entry: ClusterPlan
    estimator: Estimator
    shortest: int

    def curve(self, origin: Estimate, reach: Reach | None = None) -> MemoryCurve:
        """Return the curve through an estimate. A `reach` may already say where it ends."""
        problem, recipe = origin.problem, origin.recipe
        points = {length_of(origin): origin}
        required = required_fit_probability(self.entry)

        @cache
        def fits(length: int) -> bool:
            try:
                changed = problem.at_length(length)
                check_recipe(changed, recipe)
            except BadInput:  # For example, the length cannot hold the prompt.
                return False
            if length not in points:
                points[length] = Estimate.of_recipe(changed, recipe, self.estimator)
            return points[length].prediction.fit_probability >= required

        for length in self._lengths(origin):
            is_beyond = not fits(length) and length in points
            if is_beyond and points[length].prediction.fit_probability < 0.01:
                break
        fits(self.entry.request.problem.job.seq_len)

        longest = reach.size if reach and reach.limit == "memory" else 0
        if not longest:
            safe = [length for length in sorted(points) if fits(length)]
            longest = max(safe, default=0)
            failing = min((length for length in points if length > longest), default=0)
            step = _step_tokens(origin, longest)
            between = range((longest // step + 1) * step, failing, step)
            longest = last_that_fits(between, fits, (longest + failing) // 2) or longest
        return MemoryCurve(
            entry=self.entry,
            origin=origin,
            points=[points[length] for length in sorted(points)],
            last_safe=points.get(longest),
        )

    def _lengths(self, origin: Estimate) -> list[int]:
        """Return lengths that are about evenly spaced on a logarithmic axis."""
        last = origin.problem.model.learned_positions or LONGEST_SEQ_LEN
        first = max(FINE_STEP_TOKENS, self.shortest / SHORTER_BY)
        lengths = {last}
        for power in range(int(math.log2(first)), last.bit_length()):
            for length in (2**power, 2**power * 3 // 2):
                step = _step_tokens(origin, length)
                lengths.add(min(last, step * math.ceil(length / step)))
        return sorted(lengths)


def _step_tokens(estimate: Estimate, length: int) -> int:
    """Return the distance between the lengths that `job.seq_len=max` tries from this one on."""
    step = STEP_TOKENS if length >= FEW_STEPS * STEP_TOKENS else FINE_STEP_TOKENS
    while length >= MANY_STEPS * step:
        step *= 2
    # The recipe's ranks must be able to split each length.
    return math.lcm(step, 2 * estimate.recipe.cp * estimate.recipe.tp)
