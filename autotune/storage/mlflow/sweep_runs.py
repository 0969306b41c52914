"""In MLflow, a sweep is a parent run with a child run for each trial."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.inputs.config.saved_config import to_config
from autotune.schema.excerpts import excerpt_of
from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial
from autotune.schema.units import MIB
from autotune.storage.folder import Folder
from autotune.storage.learned import learned_files
from autotune.storage.mlflow.tracking import EXPERIMENT, Tracking
from autotune.storage.mlflow.trial_values import (
    DESCRIPTION_TAG,
    MetricPoint,
    measured_metrics,
    points_at,
    trial_metrics,
    trial_params,
    trial_tags,
)
from autotune.storage.mlflow.verdict_values import (
    FINAL_METRICS,
    RANK_METRIC,
    ROLE_TAG,
    SINGLE_RUN_METRIC,
    in_rank_order,
    run_name,
    single_run_points,
    sweep_description,
    verdict_metrics,
    verdict_tags,
)

SWEEP_TAG = "autotune.sweep_id"
TRIAL_TAG = "autotune.trial"
RUN_STATUS = {"ok": "FINISHED", "pruned": "KILLED", "timeout": "KILLED"}
PARAM_SECTIONS = ("model", "job", "cluster", "framework", "recipe", "baseline")
MAX_LOG_FILES = 8
MAX_LOG_BYTES = MIB


class SweepRuns:
    """These are one sweep's runs. They are found by their tags, so none is ever logged twice."""

    def __init__(self, tracking: Tracking, request: Request, folder: Folder) -> None:
        self._request = request
        self._folder = folder
        self._client = tracking.client()
        self._experiment_id = self._find_or_create_experiment(tracking.artifact_folder)

        # A trial is known by its number, as its tag spells it.
        self._run_ids: dict[str, str] = {}
        self._logged: set[str] = set()
        parent_id = None
        for run in self._stored_runs():
            number = run.data.tags.get(TRIAL_TAG)
            if number is None:
                parent_id = run.info.run_id
                continue
            self._run_ids[number] = run.info.run_id
            if run.info.status != "RUNNING":
                self._logged.add(number)
        self._parent_id = parent_id or self._create_run(folder.path.resolve().name, time.time(), {})
        self._client.update_run(self._parent_id, "RUNNING")

    def log_trials(self, trials: Sequence[Trial]) -> None:
        """Log each of the trials that has no complete run yet."""
        for trial in trials:
            if str(trial.number) not in self._logged:
                self._log_trial(trial)
                self._logged.add(str(trial.number))

    def log_result(self, result: SweepResult) -> None:
        """Log the verdict in every run, the settings and files in the parent run, and end that."""
        params = self._new_parent_params()
        # MLflow shows a metric's value at its highest step, and of those the one logged last.
        step = len(result.trials)
        self._log_verdict(result, step)
        tags = {
            "stop_reason": result.stop_reason,
            ROLE_TAG: "sweep",
            DESCRIPTION_TAG: sweep_description(result),
        }
        metrics: dict[str, float | None] = {
            "trials": float(len(result.trials)),
            "device_s": sum(result.device_s.values()),
        }
        if result.verdict is not None:
            tags["best"] = result.label(result.verdict.best.trial)
            tags["verdict"] = result.verdict.kind
            metrics |= measured_metrics(result.verdict.best.trial.outcome)
        if result.baseline and result.speedup:
            tags["baseline"] = result.label(result.baseline)
            metrics["speedup"] = result.speedup
        self._log(self._parent_id, params, tags, points_at(step, metrics), time.time())
        for path in self._folder.result_files:
            self._client.log_artifact(self._parent_id, str(path))
        for path in learned_files(self._folder.path):
            subfolder = path.parent.relative_to(self._folder.path)
            self._client.log_artifact(self._parent_id, str(path), subfolder.as_posix())
        self._client.set_terminated(self._parent_id, _sweep_status(result))

    def _new_parent_params(self) -> dict[str, Any]:
        """Return the settings that the parent run lacks.

        MLflow refuses to change a param, and a resumed sweep may differ in a label or a path.
        """
        config = to_config(self._request)
        stored = self._client.get_run(self._parent_id).data.params
        return {
            f"{section}.{key}": value
            for section in PARAM_SECTIONS
            for key, value in config[section].items()
            if f"{section}.{key}" not in stored and key != "profile"  # too long for a parameter
        }

    def _log_verdict(self, result: SweepResult, step: int) -> None:
        """Bring each trial's run up to this verdict, whatever an earlier verdict made of it."""
        stored = {run.data.tags.get(TRIAL_TAG): run for run in self._stored_runs()}
        for rank, trial in enumerate(in_rank_order(result), start=1):
            self._update_trial(stored[str(trial.number)], result, trial, rank, step)

    def _update_trial(
        self, run: Any, result: SweepResult, trial: Trial, rank: int, step: int
    ) -> None:
        """Write whatever differs from what the trial's run already has."""
        run_id = run.info.run_id
        metrics = verdict_metrics(result, trial) | {RANK_METRIC: rank}
        # A metric cannot be deleted, so a pooled figure that no longer holds becomes NaN.
        for name in set(FINAL_METRICS) - metrics.keys():
            if not math.isnan(run.data.metrics.get(name, math.nan)):
                metrics[name] = math.nan
        points = points_at(step, _differing(metrics, run.data.metrics))
        points += self._new_single_runs(run_id, single_run_points(result, trial))
        tags = _differing(verdict_tags(result, trial), run.data.tags)
        if points or any(tags.values()):
            self._log(run_id, {}, tags, points, time.time())
        for tag, value in tags.items():
            if value is None:
                self._client.delete_tag(run_id, tag)

        name = run_name(self._request, trial, result.place_of(trial))
        if name != run.info.run_name:
            self._client.update_run(run_id, name=name)
        if _run_status(trial) != run.info.status:  # a pruned trial has since run to its end
            self._client.set_terminated(run_id, _run_status(trial), _ms(trial.finished_at_s))

    def _new_single_runs(self, run_id: str, points: Sequence[MetricPoint]) -> list[MetricPoint]:
        if not points:
            return []
        steps = {point.step for point in self._client.get_metric_history(run_id, SINGLE_RUN_METRIC)}
        return [point for point in points if point.step not in steps]

    def _log_trial(self, trial: Trial) -> None:
        run_id = self._run_of(trial)
        params = trial_params(self._request, trial)
        tags = trial_tags(self._request, trial)
        self._log(run_id, params, tags, trial_metrics(trial), trial.finished_at_s)
        outcome = trial.outcome
        if outcome.log:
            self._log_output(run_id, self._folder.path / outcome.log)
        if outcome.traceback:
            self._client.log_text(run_id, outcome.traceback, "traceback.txt")
        self._client.set_terminated(run_id, _run_status(trial), _ms(trial.finished_at_s))

    def _log_output(self, run_id: str, log: Path) -> None:
        """Log an excerpt of a command's log file, or of the first ranks' files in a folder.

        The sweep's folder has them whole.
        """
        files = sorted(log.iterdir())[:MAX_LOG_FILES] if log.is_dir() else [log]
        for file in files:
            if file.is_file():
                self._client.log_text(run_id, excerpt_of(file, MAX_LOG_BYTES), file.name)

    def _find_or_create_experiment(self, artifact_folder: Path | None) -> str:
        experiment = self._client.get_experiment_by_name(EXPERIMENT)
        if experiment:
            return str(experiment.experiment_id)
        artifact_uri = artifact_folder.as_uri() if artifact_folder else None
        return self._client.create_experiment(EXPERIMENT, artifact_uri)

    def _stored_runs(self) -> Iterator[Any]:
        query = f"tags.`{SWEEP_TAG}` = '{self._folder.sweep_id}'"
        token = None
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _run_of(self, trial: Trial) -> str:
        """Return the id of the trial's run, which is created if it is missing."""
        number = str(trial.number)
        if number not in self._run_ids:
            name = run_name(self._request, trial)
            tags = {"mlflow.parentRunId": self._parent_id, TRIAL_TAG: number}
            self._run_ids[number] = self._create_run(name, trial.started_at_s, tags)
        return self._run_ids[number]

    def _create_run(self, name: str, started_at_s: float, tags: dict[str, str]) -> str:
        tags = tags | {SWEEP_TAG: self._folder.sweep_id}
        run = self._client.create_run(self._experiment_id, _ms(started_at_s), tags, name)
        return str(run.info.run_id)

    def _log(
        self,
        run_id: str,
        params: Mapping[str, Any],
        tags: Mapping[str, str | None],
        points: Sequence[MetricPoint],
        at_s: float,
    ) -> None:
        """Log all of these in one request. An empty tag is left out."""
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            metrics=[Metric(name, value, _ms(at_s), step) for name, value, step in points],
            params=[Param(name, _param_text(value)) for name, value in params.items()],
            tags=[RunTag(name, value) for name, value in tags.items() if value],
        )


def _differing(wanted: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in wanted.items() if value != stored.get(name)}


def _run_status(trial: Trial) -> str:
    return RUN_STATUS.get(trial.outcome.status, "FAILED")


def _sweep_status(result: SweepResult) -> str:
    if result.stop_reason == "interrupted":
        return "KILLED"
    return "FINISHED" if result.best else "FAILED"


def _param_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _ms(time_s: float) -> int:
    return round(time_s * 1000)
