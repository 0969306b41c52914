"""Trials that are traces and slices. It takes the pool's place, with one trial for each device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from autotune.inputs.machine.gpus import gpu_called
from autotune.priors.proxied import Proxied
from autotune.rules.proxies import slices_of, untraceable
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome, Prediction
from autotune.schema.readings import Slice, Trace
from autotune.schema.request import Request
from autotune.schema.run import Failure, Report, Run, Started
from autotune.tuning.fidelity import FidelityPlan, other_kind_of_device

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@dataclass
class _Pending:
    number: int
    run: Run
    known: Proxied
    timeout_s: float
    remarks: list[str] = field(default_factory=list)
    failure: Failure | None = None
    device_s: float = 0


class Screening:
    def __init__(
        self,
        request: Request,
        fidelity: FidelityPlan,
        pool: "Pool",
        observer: Observer,
        cut: Callable[[float], float] = float,
    ) -> None:
        """`cut` shortens a timeout to the time that the sweep has left."""
        self._request, self._ladder, self._pool, self._observer, self._cut = (
            request,
            fidelity,
            pool,
            observer,
            cut,
        )
        self._waiting: list[_Pending] = []
        self._finished: deque[tuple[int, Outcome]] = deque()
        self._slices: dict[Run, Report] = {}
        self._noted: set[str] = set()

    @property
    def has_idle_workers(self) -> bool:
        return not self._finished and len(self._waiting) < min(
            self._pool.idle_devices, self._ladder.wave
        )

    def submit(self, number: int, run: Run, prediction: Prediction, timeout_s: float) -> None:
        problem = self._request.problem_of(run.problem.model)
        problem = replace(problem, framework=self._request.stand_in or problem.framework)
        known = Proxied(problem=problem, recipe=run.recipe, prediction=prediction)
        self._waiting.append(_Pending(number, run, known, timeout_s))

    def next_outcome(self) -> tuple[int, Outcome]:
        """All that wait are run together, first their traces and then the slices of those that fit."""
        if not self._finished:
            trials, self._waiting = self._waiting, []
            self._trace(trials)
            if self._ladder.first == "slice":
                self._slice(
                    [
                        each
                        for each in trials
                        if not each.known.trace or each.known.outcome().figures
                    ]
                )
            self._finished.extend((each.number, self._outcome(each)) for each in trials)
        return self._finished.popleft()

    def again(self, run: Run, first: Outcome, prediction: Prediction, timeout_s: float) -> Outcome:
        """A finalist's slices, timed anew."""
        self.submit(0, run, prediction, timeout_s)
        trial = self._waiting.pop()
        trial.known = replace(trial.known, trace=first.trace)
        for each in _slice_runs(run):
            self._slices.pop(each, None)
        self._slice([trial])
        return replace(self._outcome(trial), trace=None)

    def _trace(self, trials: Sequence[_Pending]) -> None:
        reasons = [untraceable(each.run.problem, each.run.recipe) for each in trials]
        due = [each for each, reason in zip(trials, reasons, strict=True) if not reason]
        for each, reason in zip(trials, reasons, strict=True):
            if reason:
                self._remark(each, f"A trace cannot follow {reason}.")
        reports = self._reports([each.run for each in due], self._request.trainer.trace_entry, due)
        for each, report in zip(due, reports, strict=True):
            each.device_s += report.device_s * (
                self._ladder.first != "trace"
            )  # there, the workers hold no device
            each.known = replace(each.known, trace=report.first(Trace))
            if each.known.trace is None and (
                report.failure.status == "timeout" or self._request.search.must_pass
            ):
                each.failure = report.failure
            elif each.known.trace is None:
                self._remark(
                    each, f"The trace of {each.run.recipe.label} failed: {report.failure.message}"
                )

    def _slice(self, trials: Sequence[_Pending]) -> None:
        trials = [each for each in trials if not each.failure]
        payers = {
            run: each
            for each in reversed(trials)
            for run in _slice_runs(each.run)
            if run not in self._slices
        }
        reports = self._reports(
            list(payers), self._request.trainer.slice_entry, list(payers.values())
        )
        for (run, payer), report in zip(payers.items(), reports, strict=True):
            self._check_device(report.first(Started))
            self._slices[run] = report
            payer.device_s += report.device_s
        for each in trials:
            self._take_slices(each, [self._slices[run] for run in _slice_runs(each.run)])
        self._slices = {run: report for run, report in self._slices.items() if report.first(Slice)}

    def _take_slices(self, trial: _Pending, reports: Sequence[Report]) -> None:
        failure = next((report.failure for report in reports if not report.first(Slice)), None)
        if failure is None:
            slices = [each for report in reports if (each := report.first(Slice))]
            trial.known = replace(trial.known, slices=slices, started=reports[0].first(Started))
        elif failure.status == "oom" and (
            trial.known.trace or trial.run.recipe.pp > 1 or len(reports) > 1
        ):
            # It may hold more than the job does: both ends of the model, or more layers that are not recomputed.
            self._remark(
                trial,
                f"The slice of {trial.run.recipe.label} did not fit, so its time is predicted.",
            )
        else:
            trial.failure = failure

    def _reports(self, runs: Sequence[Run], entry: str, trials: Sequence[_Pending]) -> list[Report]:
        waves = -(-len(runs) // self._pool.idle_devices)
        timeout_s = waves * max((each.timeout_s for each in trials), default=0)
        return self._pool.reports_side_by_side(runs, entry, self._cut(timeout_s))

    def _check_device(self, started: Started | None) -> None:
        """Where the whole job runs too, its devices are the cluster's by any name."""
        cluster = self._request.problem.cluster
        if started is None or cluster.platform == "cpu" or self._ladder.whole:
            return
        gpu = gpu_called(started.device_name)
        if not gpu.is_device(cluster.device):
            raise other_kind_of_device(cluster, f"a worker has {gpu.device}")

    def _remark(self, trial: _Pending, remark: str) -> None:
        trial.remarks.append(remark)
        if remark not in self._noted:
            self._noted.add(remark)
            self._observer.note(remark)

    def _outcome(self, trial: _Pending) -> Outcome:
        if failure := trial.failure:
            evidence = "projected" if failure.status == "oom" else None
            outcome = Outcome(**asdict(failure), trace=trial.known.trace, needed_evidence=evidence)  # type: ignore[arg-type]
        else:
            outcome = trial.known.outcome()
        message = " ".join(filter(None, [outcome.message, *trial.remarks]))
        return replace(
            outcome, message=message, trainer=self._ladder.first, device_s=trial.device_s
        )


def _slice_runs(run: Run) -> Iterator[Run]:
    return (replace(run, recipe=each) for each in slices_of(run.problem, run.recipe))
