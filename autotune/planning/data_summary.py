"""Say what `job.dataset` means for the job."""

from collections.abc import Sequence
from typing import Any

from autotune.planning.cluster_plan import ClusterPlan


class DataSummary:
    def to_json(self) -> dict[str, Any]:
        return {}


def summarise_data(clusters: Sequence[ClusterPlan]) -> DataSummary | None:
    return None
