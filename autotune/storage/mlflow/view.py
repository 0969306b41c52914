"""A saved view of MLflow's runs table: one sweep's trials, the fastest first, with the columns that matter."""

import json
from typing import TYPE_CHECKING, Any

from autotune.storage.mlflow.mirror import ROLE_TAG, SWEEP_TAG, TRIAL_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

VIEW_TAG = "mlflow.sharedViewState.{}"  # of an experiment, as the UI's own Share button writes it
ID_DIGITS = 8  # so that the search box has room for more
METRICS = ("tokens_per_s_per_device", "peak_gib", "mfu")
TAGS = ("status", ROLE_TAG, "time_evidence")


def save_view(client: "MlflowClient", experiment_id: str, sweep_id: str | None) -> str | None:
    """Of that sweep, or else of the one with the latest trial. Returns its key, or None if there is no trial."""
    trials = f"tags.`{SWEEP_TAG}` = '{sweep_id}'" if sweep_id else f"tags.`{SWEEP_TAG}` LIKE '%'"
    latest = client.search_runs(
        [experiment_id], f"{trials} AND tags.`{TRIAL_TAG}` LIKE '%'", max_results=1
    )
    if not latest:
        return None
    sweep_id = latest[0].data.tags[SWEEP_TAG]
    columns = [*(f"metrics.`{name}`" for name in METRICS), *(f"tags.`{name}`" for name in TAGS)]
    view: dict[str, Any] = {
        "searchFilter": f"tags.{SWEEP_TAG} LIKE '{sweep_id[:ID_DIGITS]}%'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": {columns[0]: 220},
    }
    client.set_experiment_tag(
        experiment_id, VIEW_TAG.format(key := f"autotune-{sweep_id}"), json.dumps(view)
    )
    return key
