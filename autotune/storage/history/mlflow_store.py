"""Read the runs in an MLflow store, and leave the store as it is.

MLflow's client creates a database that is missing, and migrates one of an earlier release. So a
database is read with plain SQL, from tables that every release has.
"""

import ast
import json
import os
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sqlalchemy import Connection, NullPool, create_engine, make_url, text

from autotune.schema.errors import BadInput, suggest
from autotune.storage.mlflow.tracking import (
    EMBEDDED_STORE,
    Tracking,
    configure_mlflow,
    without_credentials,
)

# Without MLFLOW_TRACKING_URI, sweeps write to the first of these, and MLflow itself to the others.
DEFAULT_STORES = (EMBEDDED_STORE, Path("mlflow.db"), Path("mlruns"))
CONNECT_TIMEOUT_S = 10

Clock = list[tuple[float, float]]
"""The steps at which a metric was logged, each with the time in seconds."""


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """This is one run in MLflow, with the last value of each metric."""

    id: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    metrics: Mapping[str, float]
    clock_of: Callable[[str], Clock]
    """It fetches a metric's history, for as long as the store is open."""


def param_value(text: str) -> Any:
    """Return the value that MLflow stored as this text."""
    if text in ("true", "false"):
        return text == "true"
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))  # as a config file would have it
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


class _NoExperiment(BadInput):
    """The store does not have the experiment."""


def runs_of_experiment(name: str) -> Iterator[StoredRun]:
    """Yield the experiment's runs, from the store in MLFLOW_TRACKING_URI or else a default one."""
    tracking = Tracking.from_environment()
    if not tracking.embedded:
        yield from _runs_at(tracking, name)
        return
    error: BadInput | None = None
    for path in filter(Path.exists, DEFAULT_STORES):
        try:
            yield from runs_in(path, name)
            return
        except _NoExperiment as missing:
            error = error or missing
    raise error or BadInput(
        "There is no MLflow store here. Set MLFLOW_TRACKING_URI, or name an mlflow.db or an "
        "mlruns folder."
    )


def runs_in(path: Path, experiment: str | None = None) -> Iterator[StoredRun]:
    """Yield the runs in an SQLite file or an mlruns folder: those of one experiment, or all."""
    if not path.exists():
        raise BadInput(f"The MLflow store {path} does not exist.")
    with _reporting_errors(str(path)):
        if path.is_dir():
            yield from _runs_in_folder(path, experiment)
        else:
            read_only = partial(sqlite3.connect, f"{path.resolve().as_uri()}?mode=ro", uri=True)
            yield from _runs_in_database("sqlite://", experiment, creator=read_only)


def _runs_at(tracking: Tracking, experiment: str) -> Iterator[StoredRun]:
    with _reporting_errors("at MLFLOW_TRACKING_URI"):
        parts = urlsplit(tracking.uri)
        if tracking.is_server:
            yield from _runs_by_client(tracking.uri, experiment)
        elif parts.scheme in ("", "file"):
            yield from runs_in(Path(url2pathname(parts.path)), experiment)
        elif parts.scheme == "sqlite":
            yield from runs_in(Path(make_url(tracking.uri).database or ""), experiment)
        else:
            has_timeout = parts.scheme.startswith(("postgresql", "mysql"))
            options = {"connect_timeout": CONNECT_TIMEOUT_S} if has_timeout else {}
            yield from _runs_in_database(tracking.uri, experiment, connect_args=options)


@contextmanager
def _reporting_errors(store: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # each driver and each transport has errors of its own
        reason = without_credentials(str(error)).strip().partition("\n")[0].rstrip(".")
        raise BadInput(
            f"The MLflow store {store} cannot be read: {reason}. "
            "Check that it is there and running, or leave it out of search.history."
        ) from error


def _chosen(ids_by_name: Mapping[str, Any], experiment: str | None) -> list[Any]:
    """Return the id of the experiment with this name or id, or with no name the ids of all."""
    if experiment is None:
        return list(ids_by_name.values())
    by_name_or_id = {str(own_id): own_id for own_id in ids_by_name.values()} | dict(ids_by_name)
    if experiment not in by_name_or_id:
        suggestion = suggest(experiment, list(ids_by_name))
        raise _NoExperiment(f"MLflow has no experiment called {experiment}. {suggestion}")
    return [by_name_or_id[experiment]]


def _runs_in_database(uri: str, experiment: str | None, **options: Any) -> Iterator[StoredRun]:
    with create_engine(uri, poolclass=NullPool, **options).connect() as database:
        query = "SELECT name, experiment_id FROM experiments WHERE lifecycle_stage = 'active'"
        ids_by_name = {row.name: row.experiment_id for row in database.execute(text(query))}
        for experiment_id in _chosen(ids_by_name, experiment):
            params, tags, metrics = (
                _values_by_run(database, table, experiment_id)
                for table in ("params", "tags", "latest_metrics")
            )
            for run_id in sorted(params):
                yield StoredRun(
                    id=run_id,
                    params=params[run_id],
                    tags=tags[run_id],
                    metrics=metrics[run_id],
                    clock_of=partial(_clock_in_database, database, run_id),
                )


def _values_by_run(database: Connection, table: str, experiment_id: int) -> dict[str, Any]:
    query = (
        f"SELECT own.run_uuid, own.key, own.value FROM {table} own "
        "JOIN runs ON runs.run_uuid = own.run_uuid "
        "WHERE runs.experiment_id = :id AND runs.lifecycle_stage = 'active'"
    )
    values: dict[str, Any] = defaultdict(dict)
    for run_id, key, value in database.execute(text(query), {"id": experiment_id}):
        values[run_id][key] = value
    return values


def _clock_in_database(database: Connection, run_id: str, metric: str) -> Clock:
    query = "SELECT m.step, m.timestamp FROM metrics m WHERE m.run_uuid = :id AND m.key = :metric"
    points = database.execute(text(query), {"id": run_id, "metric": metric})
    return sorted((step, time_ms / 1000) for step, time_ms in points)


def _runs_in_folder(path: Path, experiment: str | None) -> Iterator[StoredRun]:
    # The client adds folders to a store's root, so it gets a root of links to the experiments.
    allowed = mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true")
    with tempfile.TemporaryDirectory() as root, allowed:
        for meta in path.resolve().glob("*/meta.yaml"):
            Path(root, meta.parent.name).symlink_to(meta.parent)
        yield from _runs_by_client(Path(root).as_uri(), experiment)


def _runs_by_client(uri: str, experiment: str | None) -> Iterator[StoredRun]:
    configure_mlflow()
    from mlflow import MlflowClient

    client = MlflowClient(uri)

    def clock_of(run_id: str, metric: str) -> Clock:
        with _reporting_errors("that holds it"):
            points = client.get_metric_history(run_id, metric)
        return sorted((point.step, point.timestamp / 1000) for point in points)

    ids_by_name = {found.name: found.experiment_id for found in _paged(client.search_experiments)}
    for experiment_id in _chosen(ids_by_name, experiment):
        for run in _paged(partial(client.search_runs, [experiment_id])):
            yield StoredRun(
                id=run.info.run_id,
                params=run.data.params,
                tags=run.data.tags,
                metrics=run.data.metrics,
                clock_of=partial(clock_of, run.info.run_id),
            )


def _paged(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
