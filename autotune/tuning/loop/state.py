"""The sweep's state is what all phases of the loop share."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.schema.model import Model
from autotune.schema.observer import Observer
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.trial import Trial, current_trials
from autotune.schema.units import rounded
from autotune.search.candidates import Candidate, Candidates
from autotune.search.sampler import BeliefSampler, SearchState
from autotune.search.study import Study
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.provenance import Provenance
from autotune.tuning.confirmation.finalists import Confirmation
from autotune.tuning.dry_run import first_trials
from autotune.tuning.gpu_budget import GpuBudget, stored_outcomes
from autotune.tuning.preflight import count_fitting
from autotune.tuning.quality_gate import Gate
from autotune.tuning.runners.protocol import Runner, RunnerContext
from autotune.tuning.runners.retries import Retrier
from autotune.tuning.runners.selection import Runners, choose_runners
from autotune.tuning.scheduler import fail_alike
from autotune.tuning.spending import is_stated, on_full_runs, on_slices
from autotune.tuning.time_budget import Budget, TimeBudget, max_finalists, repeats_per_finalist
from autotune.tuning.trial_cost import trial_cost


@dataclass(kw_only=True)
class SweepState:
    """This is one sweep in progress: its search, its records, its runners and its time."""

    request: Request
    candidates: Candidates
    sampler: BeliefSampler
    study: Study
    budget: TimeBudget
    folder: Path
    mirror: Mirror
    provenance: Provenance
    observer: Observer
    exit_stack: ExitStack
    """It stops the runners' workers."""

    def __post_init__(self) -> None:
        self.gate = Gate(self.request, self.study.trials, self.observer)
        self.gpu_budget = GpuBudget(self.request, self.folder, self.study, self._run_devices)
        self._started: dict[Runner, Retrier] = {}
        self.forget_failures()

    @cached_property
    def runners(self) -> Runners:
        """The runners are chosen at their first use, since choosing may join a Ray cluster."""
        return choose_runners(self.request, self.candidates, self.exit_stack)

    def started(self, runner: Runner) -> Retrier:
        """Start the runner if it has not been, and return the retrier to submit its runs to."""
        if runner in self._started:
            return self._started[runner]
        if self.runners.reason and not self._started:
            self.observer.status(self.runners.reason)
        if not self._started:
            self._state_gpu_hours()
        if self.request.launcher.is_queued:
            self.provenance.record_ahead()
        # MLflow is slow to open, so that is done before anything is being timed.
        self.mirror.log_trials(self.study.trials)
        fitting = count_fitting(self.request, self.candidates)
        context = RunnerContext(
            folder=self.folder,
            observer=self.observer,
            exit_stack=self.exit_stack,
            max_concurrency=min(fitting, self.study.trials_left),
            earlier_outcomes=[trial.outcome for trial in self.study.trials],
            limit_timeout=self.limit_timeout,
            device_s_left=self.gpu_budget.device_s_left,
            waited=self.budget.leave_out,
            stored_logs=self.stored_logs,
        )
        runner.start(context)
        self._started[runner] = Retrier(
            runner, self.limit_timeout, self.observer.note, self.gpu_budget.device_s_left
        )
        return self._started[runner]

    def end_runs(self) -> None:
        """Cancel whatever is still in a queue, and count the time of the runs that did not end."""
        for runner in self._started:
            runner.cancel()
        if not self.request.launcher.is_queued:  # Only the queue knows when a job began to run.
            self.gpu_budget.count_interrupted()

    @property
    def stored_logs(self) -> list[str]:
        """The logs of all the runs that are stored, within the sweep's folder."""
        return [outcome.log for outcome in stored_outcomes(self.study) if outcome.log]

    def budget_without(self, has_time: Callable[[Budget], bool]) -> Budget | None:
        """Return the first budget that has no time for something, or None if both have."""
        budgets = (self.budget, self.gpu_budget)
        return next((budget for budget in budgets if not has_time(budget)), None)

    def limit_timeout(self, timeout_s: float) -> float:
        """Return the timeout, cut to the GPU budget, and to the time budget once a trial is ok."""
        timeout_s = min(timeout_s, self.gpu_budget.left_s)
        if any(trial.outcome.status == "ok" for trial in self.study.trials):
            return min(timeout_s, self.budget.left_s)
        return timeout_s

    @property
    def is_out_of_time(self) -> bool:
        """Whether a budget leaves a run no time at all."""
        return self.limit_timeout(math.inf) <= 0

    @property
    def is_failing(self) -> bool:
        """Whether the latest trials all failed with one error, so that the search should stop."""
        if self.request.search.must_pass:
            return False
        return fail_alike(self.study.attempts, since=self._forgotten_attempts)

    def forget_failures(self) -> None:
        """Leave the attempts so far out of `is_failing`."""
        self._forgotten_attempts = len(self.study.attempts)

    def search_state(self) -> SearchState:
        """Return what the sampler makes of the trials so far, at the cost that those have shown."""
        self.sampler.cost = trial_cost(self.request, self.study.trials)
        return self.study.search_state()

    def candidate_of(self, trial: Trial) -> Candidate | None:
        """Return a stored trial's recipe with its latest prediction, if it is still a candidate."""
        rows = self.candidates.rows_with(trial.model, trial.recipe.values)
        if not len(rows):
            return None
        return self.candidates.at(int(rows[0]), self.study.search_state().forecast)

    def rule_out(self, model: Model, recipe: Recipe) -> None:
        """Keep the sampler from every recipe that has the same lossy choices as this one."""
        if self.request.gate.train_rejected and self.request.cases:
            return  # Each case is to have its trial.
        self.sampler.rule_out(self.candidates.rows_that_learn_as(model, recipe))

    def confirmation(self) -> Confirmation:
        """Return the finalists and their standings, as the runs so far decide them."""
        return Confirmation(self.request, self.study.trials, self.study.repeats)

    def _run_devices(self) -> int:
        """Return the devices that one run holds. A slice has one, and a trace none."""
        if self.runners.full:
            return self.request.problem.cluster.devices
        return 1 if self.runners.search.fidelity == "slice" else 0

    def _state_gpu_hours(self) -> None:
        """Tell the user what the rest of the sweep should cost, and what it can at most."""
        request, study = self.request, self.study
        first = list(first_trials(request, self.candidates)) if is_stated(request) else []
        if not first:
            return
        all_trials = min(request.search.trials, len(self.candidates))
        trials = max(0, all_trials - len(current_trials(study.trials)))
        if request.setup and not study.trials:
            trials -= 1  # The first run is the baseline's trial.
        finalists = min(all_trials, max_finalists(request))
        repeats = max(0, finalists * repeats_per_finalist(request) - len(study.repeats))
        if self.runners.search is self.runners.full:
            ahead = on_full_runs(request, first, max(1, trials + repeats), study.trials)
        elif self.runners.full:
            in_full = on_full_runs(request, first, finalists + repeats, study.trials)
            ahead = on_slices(request, first, trials) + in_full
        else:
            ahead = on_slices(request, first, trials + repeats)
        ahead = ahead.within(self.gpu_budget.device_s_left() / 3600)
        spent = self.gpu_budget.spent_device_s / 3600
        so_far = f" {rounded(spent)} spent so far. Still to come:" if spent else ""
        self.observer.status(f"GPU-hours:{so_far} {ahead.describe(request)}.")
