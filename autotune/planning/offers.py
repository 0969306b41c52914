"""Rank the rows of `plan.prices`."""

from collections.abc import Sequence
from typing import Any

from autotune.planning.cluster_plan import ClusterPlan


class RankedOffers:
    def to_json(self) -> dict[str, Any]:
        return {}


def rank_offers(clusters: Sequence[ClusterPlan]) -> RankedOffers | None:
    return None
