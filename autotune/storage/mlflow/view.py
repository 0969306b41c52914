"""A saved view of MLflow's runs table shows one sweep's trials, with the fastest first."""

import json
from typing import TYPE_CHECKING, Any

from autotune.storage.mlflow.sweep_runs import ROLE_TAG, SWEEP_TAG, TRIAL_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

# The experiment's tag that the UI's own Share button writes.
VIEW_TAG = "mlflow.sharedViewState.{}"
ID_DIGITS = 8  # so that the search box has room for more
METRICS = ("tokens_per_s_per_device", "peak_gib", "mfu")
TAGS = ("status", ROLE_TAG, "time_evidence")


def save_view(client: "MlflowClient", experiment_id: str, sweep_id: str | None) -> str | None:
    """Save a view of a sweep, and return its key, or None if there is no trial.

    Without a `sweep_id`, the view is of the sweep with the latest trial.
    """
    of_sweep = f"= '{sweep_id}'" if sweep_id else "LIKE '%'"
    query = f"tags.`{SWEEP_TAG}` {of_sweep} AND tags.`{TRIAL_TAG}` LIKE '%'"
    latest = client.search_runs([experiment_id], query, max_results=1)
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
    key = f"autotune-{sweep_id}"
    client.set_experiment_tag(experiment_id, VIEW_TAG.format(key), json.dumps(view))
    return key
