"""Compare a mixed cluster with each of its pools alone, on the same job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.planning.ranking import Estimator
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.request import Request


@dataclass(frozen=True, kw_only=True)
class PoolAlone:
    """The fastest recipe that safely fits on one pool, beside that of the whole cluster."""

    pool: str
    best: Estimate | None
    """It is None if no recipe that was asked for is legal and safely fits."""
    together: Estimate | None
    """The same on all the pools."""
    is_placed: bool = False
    """Whether the user has put the stages on pools, which a command for one pool must undo."""

    @property
    def speedup(self) -> float | None:
        """How many times as fast the pool is alone as all the pools are together."""
        if self.best is None or self.together is None:
            return None
        return self.together.prediction.step_time_s / self.best.prediction.step_time_s

    @property
    def is_better(self) -> bool:
        """Whether the job ends no later without the other pools, or safely fits only so."""
        return self.best is not None and (self.speedup is None or self.speedup >= 1)

    @property
    def is_too_close_to_call(self) -> bool:
        """Whether the intervals of the two step times overlap."""
        if self.best is None or self.together is None:
            return False
        (low, high), (other_low, other_high) = (
            estimate.uncertainty.interval(estimate.prediction.step_time_s)
            for estimate in (self.best, self.together)
        )
        return low <= other_high and other_low <= high

    @property
    def settings(self) -> list[str]:
        """The overrides that turn the command into one for this pool, with the same job."""
        if self.best is None:
            return []
        batch = self.best.problem.job.global_batch
        settings = [f"cluster.only_pool={self.pool}", f"job.global_batch={batch}"]
        if self.is_placed:
            settings.append("recipe.stage_devices=null")
        return settings

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `pools_alone` in the plan's document."""
        return {
            "pool": self.pool,
            "best": self.best.to_json() if self.best else None,
            "speedup": self.speedup,
            "is_better": self.is_better,
            "too_close_to_call": self.is_too_close_to_call,
            "settings": self.settings,
        }


def pools_alone(
    request: Request, estimator: Estimator, together: Estimate | None
) -> list[PoolAlone]:
    """Return what each pool does alone, the fastest first. A cluster of one kind has no pools."""
    compared = [
        PoolAlone(
            pool=name,
            best=_safest_on(name, request, estimator),
            together=together,
            is_placed=any(request.axes["stage_devices"] or ()),
        )
        for name in request.problem.cluster.pool_names
    ]
    return sorted(compared, key=lambda alone: -alone.best.tokens_per_s if alone.best else 0)


def better_alone(compared: Sequence[PoolAlone]) -> PoolAlone | None:
    """Return the fastest pool that does better alone than the whole cluster, if one does."""
    return next((alone for alone in compared if alone.is_better), None)


def _safest_on(name: str, request: Request, estimator: Estimator) -> Estimate | None:
    pool = request.problem.cluster.pool(name)
    if pool.name == pool.device:
        pool = replace(pool, name=None)
    problem = replace(request.problem, cluster=pool)
    try:
        ranking = Ranker.for_plan(request).rank(
            problem, request.axes | {"stage_devices": ()}, SAFE, estimator
        )
    except BadInput:
        return None
    rows = ranking.fastest_first(SAFE)
    return Estimate.of(ranking, rows[0]) if len(rows) else None
