"""Mirror a sweep into MLflow: a parent run for the sweep, and a child run for each trial.

The study is the record. The mirror may fail at any moment, and fills in what is missing when it next can.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.inputs.config.request import to_config
from autotune.schema.excerpts import excerpt_of
from autotune.schema.outcome import Outcome, Trial
from autotune.schema.request import Request
from autotune.schema.result import SweepResult, Verdict, figures_of
from autotune.schema.units import GIB, MIB
from autotune.storage.folder import Folder
from autotune.storage.mlflow.tracking import EXPERIMENT, Tracking, without_credentials

SWEEP_TAG = "autotune.sweep_id"
TRIAL_TAG = "autotune.trial"
ROLE_TAG = "role"
RUN_STATUS = {"ok": "FINISHED", "pruned": "KILLED", "timeout": "KILLED"}
MOST_LOG_FILES = 8
MOST_LOG_BYTES = MIB


class Mirror:
    def __init__(self, request: Request, folder: Folder, warn: Callable[[str], None]) -> None:
        self._request, self._folder, self._warn = request, folder, warn
        self._tracking = Tracking.from_environment()
        self._runs: SweepRuns | None = None
        self.failed = False

    def log_trials(self, trials: Sequence[Trial]) -> None:
        """Log those that are not there yet. After a failure, nothing is tried until the result."""
        if not self.failed:
            with self._tolerating_failure():
                self._open().log_trials(trials)

    def log_result(self, result: SweepResult) -> None:
        if (
            self.failed and result.stop_reason == "interrupted"
        ):  # a server that never answers must not delay a stop
            return
        with self._tolerating_failure():
            runs = self._open()
            runs.log_trials([*result.retried, *result.trials])
            runs.log_result(result)
            self.failed = False

    def _open(self) -> "SweepRuns":
        self._runs = self._runs or SweepRuns(self._tracking, self._request, self._folder)
        return self._runs

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the store, its driver or the network raises
            if not self.failed:
                reason = " ".join(
                    without_credentials(
                        f"at {self._tracking.uri} failed: {_first_cause(error)}"
                    ).split()
                )
                self._warn(
                    f"MLflow {reason[:300]}\nThe sweep goes on. The same command again fills in the missing runs."
                )
            self.failed, self._runs = True, None


class SweepRuns:
    """One sweep's runs in the store. They are found by their tags, so none is ever logged twice."""

    def __init__(self, tracking: Tracking, request: Request, folder: Folder) -> None:
        self._request, self._folder = request, folder
        self._client = tracking.client()
        if experiment := self._client.get_experiment_by_name(EXPERIMENT):
            self._experiment_id = experiment.experiment_id
        else:
            artifacts = tracking.artifact_folder
            self._experiment_id = self._client.create_experiment(
                EXPERIMENT, artifacts.as_uri() if artifacts else None
            )

        self._run_ids: dict[str | None, str] = {}  # by trial number; the parent has none
        self._logged: set[str | None] = set()
        self._with_a_role: set[str] = set()
        for run in self._stored_runs():
            if ROLE_TAG in run.data.tags and TRIAL_TAG in run.data.tags:
                self._with_a_role.add(run.data.tags[TRIAL_TAG])
            self._run_ids[run.data.tags.get(TRIAL_TAG)] = run.info.run_id
            if run.info.status != "RUNNING":
                self._logged.add(run.data.tags.get(TRIAL_TAG))
        if None not in self._run_ids:
            self._create(None, folder.path.resolve().name, time.time(), {})
        self._parent_id = self._run_ids[None]
        self._client.update_run(self._parent_id, "RUNNING")

    def log_trials(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if str(trial.number) not in self._logged:
                self._log_trial(trial)
                self._logged.add(str(trial.number))

    def log_result(self, result: SweepResult) -> None:
        config = to_config(self._request)
        # MLflow refuses to change a param, and a resumed sweep may differ in a label or a path.
        stored = self._client.get_run(self._parent_id).data.params
        params = {
            f"{section}.{key}": value
            for section in ("model", "job", "cluster", "recipe", "baseline")
            for key, value in config[section].items()
            if f"{section}.{key}" not in stored
        }
        tags: dict[str, str] = {"stop_reason": result.stop_reason, ROLE_TAG: "sweep"}
        metrics = {"trials": float(len(result.trials)), "device_s": sum(result.device_s.values())}
        if result.verdict is not None:
            self._log_finals(result.verdict, len(result.trials))
            tags |= {
                "best": result.label(result.verdict.best.trial),
                "verdict": result.verdict.kind,
            }
            metrics |= _measured(result.verdict.best.trial)
        if result.baseline and result.speedup:
            tags["baseline"], metrics["speedup"] = result.label(result.baseline), result.speedup
        self._log(
            self._parent_id,
            params,
            tags,
            [(key, value, len(result.trials)) for key, value in metrics.items()],
            time.time(),
        )
        for path in self._folder.result_files:
            self._client.log_artifact(self._parent_id, str(path))
        status = (
            "KILLED"
            if result.stop_reason == "interrupted"
            else "FINISHED"
            if result.best
            else "FAILED"
        )
        self._client.set_terminated(self._parent_id, status)

    def _log_finals(self, verdict: Verdict, step: int) -> None:
        """A resumed sweep may have other finalists, so a role that has passed is cleared."""
        finalists = {str(each.trial.number): each for each in verdict.finalists}
        for number in self._with_a_role - finalists.keys():
            self._client.delete_tag(self._run_ids[number], ROLE_TAG)
        self._with_a_role = set(finalists)
        for number, each in finalists.items():
            speed = figures_of(each.trial).tokens_per_s_per_device
            names = "final_tokens_per_s_per_device", "final_interval_low", "final_interval_high"
            figures = zip(names, (speed, *each.interval), strict=True) if each.interval else ()
            tags = {ROLE_TAG: "winner" if each is verdict.best else "finalist"}
            self._log(
                self._run_ids[number],
                {},
                tags,
                [(key, value, step) for key, value in figures],
                time.time(),
            )

    def _log_trial(self, trial: Trial) -> None:
        problem, recipe, outcome, prediction = (
            self._request.problem,
            trial.recipe,
            trial.outcome,
            trial.prediction,
        )
        if str(trial.number) not in self._run_ids:
            name = f"{trial.number:02} {self._request.label(trial.model, recipe)}"
            self._create(
                str(trial.number), name, trial.started_at_s, {"mlflow.parentRunId": self._parent_id}
            )
        run_id = self._run_ids[str(trial.number)]
        params = {
            **recipe.values,
            "dp": problem.dp(recipe),
            "accumulation_steps": problem.accumulation_steps(recipe),
        }
        params |= replace(problem, model=trial.model).routing_json
        params |= {
            f"model.{name}": value for name, value in self._request.shape_of(trial.model).items()
        }
        tags = {
            "status": outcome.status,
            "device_name": outcome.device_name,
            "time_evidence": outcome.figures and outcome.figures.time_evidence,
            "memory_evidence": outcome.memory_evidence,
            "trainer": outcome.trainer_name,
            "emulated": str(problem.emulates(recipe)).lower(),
            "gate": trial.gate and trial.gate.verdict,
            "mlflow.note.content": outcome.message[:2000],
        }
        figures = {
            "predicted_tokens_per_s_per_device": prediction.tokens_per_s_per_device,
            "predicted_step_time_s": prediction.step_time_s,
            "predicted_peak_gib": prediction.peak_bytes / GIB,
            "fit_probability": prediction.fit_probability,
            **_measured(trial),
            **_of_proxies(outcome),
            **({} if outcome.device_s is None else {"device_s": outcome.device_s}),
        }
        metrics = [(key, value, 0) for key, value in figures.items()]
        if gate := trial.gate:
            metrics += [
                (f"gate_{key}", value, 0)
                for key, value in gate.numbers.items()
                if value is not None
            ]
            for key, curve in (
                ("gate_curve", gate.losses),
                ("gate_reference_curve", gate.reference_losses[0]),
            ):
                metrics += [(key, loss, number) for number, loss in enumerate(curve, start=1)]
        for step in outcome.steps:
            timed = "warmup_time_s" if step.warmup else "time_s"
            of_step = {"loss": step.loss, "grad_norm": step.grad_norm, timed: step.time_s}
            metrics += [
                (key, value, step.number) for key, value in of_step.items() if value is not None
            ]
        self._log(run_id, params, tags, metrics, trial.finished_at_s)
        if outcome.log:
            self._log_output(run_id, self._folder.path / outcome.log)
        if outcome.traceback:
            self._client.log_text(run_id, outcome.traceback, "traceback.txt")
        self._client.set_terminated(
            run_id, RUN_STATUS.get(outcome.status, "FAILED"), _ms(trial.finished_at_s)
        )

    def _log_output(self, run_id: str, log: Path) -> None:
        """Log a command's log file, or the first of the ranks' files in a folder. The sweep's folder has them whole."""
        files = sorted(log.iterdir())[:MOST_LOG_FILES] if log.is_dir() else [log]
        for file in files:
            if file.is_file():
                self._client.log_text(run_id, excerpt_of(file, MOST_LOG_BYTES), file.name)

    def _stored_runs(self) -> Iterator[Any]:
        query, token = f"tags.`{SWEEP_TAG}` = '{self._folder.sweep_id}'", None
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(
        self, trial: str | None, name: str, started_at_s: float, tags: dict[str, str]
    ) -> None:
        tags = tags | {SWEEP_TAG: self._folder.sweep_id} | ({TRIAL_TAG: trial} if trial else {})
        self._run_ids[trial] = self._client.create_run(
            self._experiment_id, _ms(started_at_s), tags, name
        ).info.run_id

    def _log(
        self,
        run_id: str,
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
        metrics: Sequence[tuple[str, float, int]],
        at_s: float,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            metrics=[Metric(key, value, _ms(at_s), step) for key, value, step in metrics],
            params=[
                Param(key, str(value).lower() if isinstance(value, bool) else str(value))
                for key, value in params.items()
            ],
            tags=[RunTag(key, value) for key, value in tags.items() if value],
        )


def _first_cause(error: BaseException) -> BaseException:
    """MLflow wraps "timed out" in several hundred characters."""
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return _first_cause(cause) if cause else error


def _measured(trial: Trial) -> dict[str, float]:
    if (figures := trial.outcome.figures) is None:
        return {}
    spread = (
        {}
        if figures.step_time_spread_s is None
        else {"step_time_spread_s": figures.step_time_spread_s}
    )
    return {
        "tokens_per_s_per_device": figures.tokens_per_s_per_device,
        "step_time_s": figures.step_time_s,
        "mfu": figures.mfu,
        "peak_gib": figures.peak_bytes / GIB,
        **spread,
    }


def _of_proxies(outcome: Outcome) -> dict[str, float]:
    traced_bytes = outcome.trace.fullest.memory_bytes if outcome.trace else {}
    sizes_bytes = {
        "needed": outcome.needed_bytes,
        **{f"traced_{name}": size for name, size in traced_bytes.items()},
    }
    return {f"{name}_gib": size / GIB for name, size in sizes_bytes.items() if size}


def _ms(time_s: float) -> int:
    return round(time_s * 1000)
