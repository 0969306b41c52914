"""Describe how earlier runs have changed an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autotune.inputs.tables.run_row import RunRow
from autotune.priors.account import Account, StageAccount, account_of
from autotune.priors.columns import Column
from autotune.priors.evidence import Evidence, hardware_of, shipped_evidence, techniques_of
from autotune.priors.predict import PriorEstimates
from autotune.priors.uncertainty import Uncertainty, unseen_in
from autotune.schema.lesson import Lesson
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# These follow from the number of parameters, so an error is seldom theirs.
COUNTED_MEMORY = ("weights", "gradients", "optimizer", "reference")


@dataclass(frozen=True, kw_only=True)
class CorrectedEstimates(PriorEstimates):
    """These are the prior's estimates after `search.history` has corrected them."""

    speed_error: Column
    """The standard deviation of log(measured / predicted) that is left."""
    speed_factor: Column
    """The corrected speed over the prior's."""
    basis: "Basis"


@dataclass(frozen=True)
class Basis:
    """A basis is the earlier runs that correct the estimates of one problem."""

    runs: int
    seen: frozenset[str]
    """Their hardware and their techniques, in words."""
    lessons: tuple[Lesson, ...] = field(default=(), compare=False)
    """What they say of the cluster and the framework."""

    @classmethod
    def of(cls, rows: Sequence[RunRow]) -> "Basis":
        """Return the basis of these runs. One that was not timed shows no technique's speed."""
        seen: set[str] = set()
        for row in rows:
            if row.timed:
                seen.update(hardware_of(row.problem), techniques_of(row.problem, row.recipe))
        return cls(len(rows), frozenset(seen))


@dataclass(frozen=True)
class Correction:
    """A correction says which runs stand behind one estimate, and what error they leave."""

    basis: Basis
    speed_error: float
    speed_factor: float

    @property
    def runs(self) -> int:
        """The number of earlier runs."""
        return self.basis.runs

    def uncertainty(
        self,
        problem: Problem,
        recipe: Recipe,
        of_prior: Uncertainty,
        evidence: Evidence | None = None,
    ) -> Uncertainty:
        """Return how far the corrected speed can be trusted.

        A technique that neither the published runs nor these have is as unsure as it was. Runs
        widen the prior's interval only if they move the speed out of it.
        """
        evidence = evidence or shipped_evidence()
        unseen = unseen_in(problem, recipe, evidence.seen | self.basis.seen)
        unseen_error = evidence.unseen_technique_error * math.sqrt(len(unseen.techniques))
        error = math.hypot(self.speed_error, unseen_error)
        low, high = of_prior.interval(1)
        if low <= self.speed_factor <= high:
            error = min(error, of_prior.error)
        return Uncertainty(error, (*unseen.hardware, *unseen.techniques))


def correction_of(estimates: PriorEstimates, row: int) -> Correction | None:
    """Return the correction of one row, or None if the estimates are the prior's own."""
    if not isinstance(estimates, CorrectedEstimates):
        return None
    return Correction(
        estimates.basis, float(estimates.speed_error[row]), float(estimates.speed_factor[row])
    )


def corrected_account(
    problem: Problem, recipe: Recipe, prediction: Prediction, lessons: Sequence[Lesson]
) -> Account:
    """Return an account of the recipe that adds up to its corrected prediction.

    A cause that was learned, such as a slow network, shows in its own parts. The rest is spread.
    """
    for lesson in lessons:
        problem = lesson.applied_to(problem)
    account = account_of(problem, recipe)
    time_factor = prediction.step_time_s / sum(account.time_s.values())
    memory_factor = prediction.peak_bytes / account.fullest.peak_bytes
    stages = [_with_peak(stage, memory_factor * stage.peak_bytes) for stage in account.stages]
    return Account(
        stages=[
            replace(stage, micro_batch_s=time_factor * stage.micro_batch_s) for stage in stages
        ],
        time_s={name: time_factor * part_s for name, part_s in account.time_s.items()},
    )


def _with_peak(stage: StageAccount, peak_bytes: float) -> StageAccount:
    """Return the stage with this peak. Its state stays as counted, if the peak has room for it."""
    kept = {name: stage.memory_bytes[name] for name in COUNTED_MEMORY}
    if sum(kept.values()) >= min(peak_bytes, stage.peak_bytes):
        kept = {}
    kept_bytes = sum(kept.values())
    factor = (peak_bytes - kept_bytes) / (stage.peak_bytes - kept_bytes)
    scaled = {name: factor * size_bytes for name, size_bytes in stage.memory_bytes.items()}
    return replace(stage, memory_bytes=scaled | kept)
