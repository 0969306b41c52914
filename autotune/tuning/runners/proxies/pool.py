"""The proxy pool runs traces and slices in batches, with one trial on each device of Ray's pool."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from autotune.frameworks.vocabulary import recipe_in_words, uses_tool_keys
from autotune.inputs.machine.gpus import gpu_called
from autotune.priors.proxied import Proxied
from autotune.rules.proxies import slices_of, untraceable
from autotune.schema.outcome import Evidence, Fidelity, Outcome
from autotune.schema.readings import Slice, Trace
from autotune.schema.request import Request
from autotune.schema.run import Failure, Run, RunReport, Started
from autotune.tuning.runners.devices import wrong_device_error
from autotune.tuning.runners.protocol import Submission

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@dataclass
class _ProxyTrial:
    """This is what has been learned so far of one submission."""

    submission: Submission
    readings: Proxied
    remarks: list[str] = field(default_factory=list)
    failure: Failure | None = None
    device_s: float = 0

    @property
    def run(self) -> Run:
        return self.submission.run

    @property
    def is_repeat(self) -> bool:
        return self.submission.first_outcome is not None

    @property
    def slice_runs(self) -> list[Run]:
        recipes = slices_of(self.run.problem, self.run.recipe)
        return [replace(self.run, recipe=recipe) for recipe in recipes]

    @property
    def needs_slices(self) -> bool:
        """Whether it is worth timing. It is not if it has failed, or its trace does not fit."""
        if self.failure:
            return False
        return self.is_repeat or not self.readings.trace or bool(self.readings.outcome().figures)


class ProxyPool:
    """The pool runs all waiting trials together: their traces, and the slices of those that fit."""

    def __init__(
        self,
        request: Request,
        pool: "Pool",
        *,
        fidelity: Fidelity,
        max_trials: int,
        checks_device: bool,
        note: Callable[[str], None],
        limit_timeout: Callable[[float], float] = float,
    ) -> None:
        """Make a pool that runs at most `max_trials` at once, up to the level `fidelity`.

        With `checks_device`, a slice on another kind of GPU than the cluster's is an error.
        `limit_timeout` shortens a timeout to the time that the sweep has left.
        """
        self._request = request
        self._pool = pool
        self._fidelity = fidelity
        self._max_trials = max_trials
        self._checks_device = checks_device
        self._note = note
        self._limit_timeout = limit_timeout
        self._waiting: list[_ProxyTrial] = []
        self._finished: deque[tuple[int, Outcome]] = deque()
        self._slice_reports: dict[
            Run, RunReport
        ] = {}  # recipes that have a slice in common share it
        self._noted: set[str] = set()

    @property
    def has_idle_workers(self) -> bool:
        """Whether a trial can join the next batch. None can while outcomes wait to be read."""
        capacity = min(self._pool.idle_devices, self._max_trials)
        return not self._finished and len(self._waiting) < capacity

    def submit(self, submission: Submission) -> None:
        """Add a trial to the next batch. A confirmation run keeps its trace, and is timed anew."""
        problem = self._request.problem_of(submission.run.problem.model)
        readings = Proxied(
            problem=replace(problem, framework=self._request.stand_in or problem.framework),
            recipe=submission.run.recipe,
            prediction=submission.prediction,
        )
        trial = _ProxyTrial(submission, readings)
        if submission.first_outcome is not None:
            trial.readings = replace(readings, trace=submission.first_outcome.trace)
            for run in trial.slice_runs:
                self._slice_reports.pop(run, None)
        self._waiting.append(trial)

    def updates(self) -> Iterator[tuple[int, Outcome]]:
        """Yield the next outcome with its trial's number, after running a batch if need be."""
        if self._waiting and not self._finished:
            self._run_batch()
        if self._finished:
            yield self._finished.popleft()

    def _run_batch(self) -> None:
        trials = self._waiting
        self._waiting = []
        self._trace([trial for trial in trials if not trial.is_repeat])
        if self._fidelity == "slice":
            self._slice([trial for trial in trials if trial.needs_slices])
        self._finished.extend((trial.submission.number, self._outcome(trial)) for trial in trials)

    def _trace(self, trials: Sequence[_ProxyTrial]) -> None:
        traceable: list[tuple[Run, _ProxyTrial]] = []
        for trial in trials:
            if obstacle := untraceable(trial.run.problem, trial.run.recipe):
                self._remark(trial, f"A trace cannot follow {obstacle}.")
            else:
                traceable.append((trial.run, trial))
        reports = self._run_all(traceable, self._request.trainer.trace_entry)
        for (_, trial), report in zip(traceable, reports, strict=True):
            self._take_trace(trial, report)

    def _take_trace(self, trial: _ProxyTrial, report: RunReport) -> None:
        if self._request.trainer.capabilities.times_steps:  # workers that only trace hold no device
            trial.device_s += report.device_s
        trial.readings = replace(trial.readings, trace=report.first(Trace))
        if trial.readings.trace is not None:
            return
        if report.failure.status == "timeout" or self._request.search.must_pass:
            trial.failure = report.failure
        else:
            label = _name_of(trial.run)
            self._remark(trial, f"The trace of {label} failed: {report.failure.message}")

    def _slice(self, trials: Sequence[_ProxyTrial]) -> None:
        # A shared slice runs once, and its device time goes to the first trial that needs it.
        payers: dict[Run, _ProxyTrial] = {}
        for trial in reversed(trials):
            payers |= {run: trial for run in trial.slice_runs if run not in self._slice_reports}
        reports = self._run_all(list(payers.items()), self._request.trainer.slice_entry)
        for (run, payer), report in zip(payers.items(), reports, strict=True):
            self._check_device(report.first(Started))
            self._slice_reports[run] = report
            payer.device_s += report.device_s
        for trial in trials:
            self._take_slices(trial, [self._slice_reports[run] for run in trial.slice_runs])
        # A slice that failed runs again for the next trial that needs it.
        self._slice_reports = {
            run: report for run, report in self._slice_reports.items() if report.first(Slice)
        }

    def _take_slices(self, trial: _ProxyTrial, reports: Sequence[RunReport]) -> None:
        failure = next((report.failure for report in reports if not report.first(Slice)), None)
        if failure is None:
            slices = list(filter(None, (report.first(Slice) for report in reports)))
            started = reports[0].first(Started)
            trial.readings = replace(trial.readings, slices=slices, started=started)
            return
        # A slice may hold more than the job does: both ends of the model, or more layers that are
        # not recomputed.
        job_may_fit = trial.readings.trace or trial.run.recipe.pp > 1 or len(reports) > 1
        if failure.status == "oom" and job_may_fit:
            label = _name_of(trial.run)
            self._remark(trial, f"The slice of {label} did not fit, so its time is predicted.")
        else:
            trial.failure = failure

    def _run_all(self, runs: Sequence[tuple[Run, _ProxyTrial]], entry: str) -> list[RunReport]:
        """Return the report of each run. A run is paired with the trial that sets its timeout."""
        rounds = math.ceil(len(runs) / self._pool.idle_devices)
        longest_s = max((trial.submission.timeout_s for _, trial in runs), default=0)
        timeout_s = self._limit_timeout(rounds * longest_s)
        return self._pool.reports_side_by_side([run for run, _ in runs], entry, timeout_s)

    def _check_device(self, started: Started | None) -> None:
        """Raise BadInput if a slice ran on another kind of GPU than the cluster's."""
        cluster = self._request.problem.cluster
        if started is None or cluster.platform == "cpu" or not self._checks_device:
            return
        gpu = gpu_called(started.device_name)
        if not gpu.is_device(cluster.device):
            raise wrong_device_error(cluster, f"a worker has {gpu.device}")

    def _remark(self, trial: _ProxyTrial, remark: str) -> None:
        """Add the remark to the trial's message, and show it to the user the first time."""
        trial.remarks.append(remark)
        if remark not in self._noted:
            self._noted.add(remark)
            self._note(remark)

    def _outcome(self, trial: _ProxyTrial) -> Outcome:
        if trial.failure:
            evidence: Evidence | None = "projected" if trial.failure.status == "oom" else None
            outcome = Outcome(
                **asdict(trial.failure), trace=trial.readings.trace, needed_evidence=evidence
            )
        else:
            outcome = trial.readings.outcome()
        if trial.is_repeat:  # its trace is already stored with its trial
            outcome = replace(outcome, trace=None)
        message = " ".join(filter(None, [outcome.message, *trial.remarks]))
        return replace(outcome, message=message, trainer=self._fidelity, device_s=trial.device_s)


def _name_of(run: Run) -> str:
    if uses_tool_keys(run.problem):
        return recipe_in_words(run.problem, run.recipe)
    return run.recipe.label
