"""A saved view of MLflow's runs table shows one sweep's trials, the winner and its ties first."""

import json
from typing import TYPE_CHECKING, Any

from autotune.storage.mlflow.sweep_runs import SWEEP_TAG, TRIAL_TAG
from autotune.storage.mlflow.verdict_values import PLACE_TAG, RANK_METRIC

if TYPE_CHECKING:
    from mlflow import MlflowClient

# The experiment's tag that the UI's own Share button writes.
VIEW_TAG = "mlflow.sharedViewState.{}"
ID_DIGITS = 8  # so that the search box has room for more
RANK = f"metrics.`{RANK_METRIC}`"
SPEED = "metrics.`tokens_per_s_per_device`"
COLUMN_WIDTHS = {
    RANK: 80,
    f"tags.`{PLACE_TAG}`": 110,
    "tags.`status`": 75,
    SPEED: 190,
    "metrics.`peak_gib`": 100,
    "metrics.`final_interval_low`": 150,
    "metrics.`final_interval_high`": 155,
    "metrics.`repeats`": 90,
    "metrics.`mfu`": 110,
    "tags.`time_evidence`": 130,
}
NAME_WIDTH = {"attributes.`Run Name`": 310}  # so that the end of the winner's name shows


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
    # A sweep has no ranks until it first stops, nor has one that an earlier release logged.
    ranked = f"tags.`{SWEEP_TAG}` = '{sweep_id}' AND {RANK} > 0"
    has_ranks = bool(client.search_runs([experiment_id], ranked, max_results=1))
    view: dict[str, Any] = {
        "searchFilter": f"tags.{SWEEP_TAG} LIKE '{sweep_id[:ID_DIGITS]}%'",
        "orderByKey": RANK if has_ranks else SPEED,
        "orderByAsc": has_ranks,
        "selectedColumns": list(COLUMN_WIDTHS),
        "columnOrder": [*NAME_WIDTH, *COLUMN_WIDTHS],
        "columnWidths": COLUMN_WIDTHS | NAME_WIDTH,
    }
    key = f"autotune-{sweep_id}"
    client.set_experiment_tag(experiment_id, VIEW_TAG.format(key), json.dumps(view))
    return key
