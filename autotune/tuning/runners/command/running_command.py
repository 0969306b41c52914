"""A running command follows its log and watches its deadline, until it has an outcome."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autotune.inputs.logs.log_file import LogFile
from autotune.inputs.logs.output import ProcessOutput
from autotune.inputs.logs.steps import LoggedSteps
from autotune.priors.account import account_of
from autotune.priors.rates import achieved_rates
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.run import Event, Failure, PruningPoint, Run, Started, Step
from autotune.tuning.runners.command import failures
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.hangs import hang_failure, has_stalled, longest_silence_s

OOM_GRACE_S = 60
"""The time to recover or to exit after an OOM. Ranks that wait in a collective never will."""
PAUSE_IN_INTERVALS = 3
"""A silence of up to this many of the intervals between logged steps is never a hang.

A script may log only every so many steps, or do more between them than it times.
"""
PRINTING_PATIENCE = 5
"""A script that still prints may be evaluating or saving, and gets this many times as long."""


class RunningCommand:
    """A running command is one run of the user's command, as the driver sees it."""

    def __init__(
        self,
        process: Process,
        log: Path,
        run: Run,
        logged: LoggedSteps,
        timeout_s: float,
        hang_s: float,
        pruning_point: PruningPoint | None,
    ) -> None:
        """Follow a process that has just been started, with its output appended to `log`."""
        self._process = process
        self._run = run
        self._logged = logged
        self._pruning_point = pruning_point
        self._timeout_s = timeout_s
        self._hang_s = hang_s
        self._lag_s = 0.0

        self._steps: list[Step] = []
        # An error after which the script took another step was not its end, so this holds only
        # the output since the last step.
        self._output = ProcessOutput()
        self._hang: Failure | None = None
        self._is_pruned = False

        # These times are by the driver's clock, and not by the log's.
        self._start_s = time.monotonic()
        self._deadline_s = self._start_s + timeout_s
        self._last_step_s = self._start_s
        self._last_output_s = self._start_s
        self._last_without_oom_s = self._start_s
        self._step_interval_s = 0.0

        self._log = LogFile(log)

    @property
    def is_over(self) -> bool:
        """Return whether the command has ended, or should be stopped."""
        is_late = time.monotonic() > min(self._deadline_s, self._last_without_oom_s + OOM_GRACE_S)
        return (
            self._has_all_steps
            or self._is_pruned
            or is_late
            or self._hang is not None
            or self._process.has_exited()
        )

    @property
    def elapsed_s(self) -> float:
        """Return the time since the command was started."""
        return time.monotonic() - self._start_s

    @property
    def _has_all_steps(self) -> bool:
        return bool(self._steps) and self._steps[-1].number == self._run.steps

    @property
    def _timed_steps(self) -> int:
        return sum(not step.warmup for step in self._steps)

    @property
    def _oom(self) -> Failure | None:
        on_a_cpu = self._run.problem.cluster.platform == "cpu"
        return failures.oom_failure(self._output, on_a_cpu=on_a_cpu)

    def allow_for(self, running_s: float, lag_s: float) -> None:
        """Allow for a job that has run for so long already, and whose files show `lag_s` late."""
        self._start_s -= running_s
        self._deadline_s -= running_s
        self._lag_s = lag_s

    def receive(self) -> list[Step]:
        """Read more of the log, and return the steps that are new."""
        known_steps = len(self._steps)
        self._read(self._log.read())
        if not self._oom:
            self._last_without_oom_s = time.monotonic()
        self._check_for_hang()
        self._pass_pruning_point()
        return self._steps[known_steps:]

    def stop(self) -> None:
        """End the command's whole process tree."""
        self._process.stop()

    def collect(self, problem: Problem) -> Outcome:
        """Stop the command, read the rest of its log and return its outcome.

        `problem` has the framework's profile, which the run's own problem lacks.
        """
        exit_status = self._stop_and_read()
        cluster = problem.cluster
        peak_flops_per_s = achieved_rates(cluster).peak_flops_per_s(self._run.recipe.precision)
        started = Started(device_name=cluster.device, peak_flops_per_s=peak_flops_per_s)
        events: list[Event] = [started, *self._steps]
        failure = self._failure(exit_status)
        if failure:
            events.append(failure)
        pruned = self._is_pruned and not self._has_all_steps
        outcome = Outcome.from_events(self._run, events, pruned=pruned, allow_missing_steps=True)
        outcome = replace(outcome, device_s=cluster.devices * self.elapsed_s)
        return self._with_peak_memory(outcome, problem)

    def _stop_and_read(self) -> int | None:
        """Stop the command and read the rest of its log. Return its own exit status, if any."""
        exit_status = self._process.stop()
        with closing(self._log):
            self._read(self._log.read(is_complete=True))
            while self._log.has_more:
                self._read(self._log.read(is_complete=True))
        return exit_status

    def _read(self, text: str) -> None:
        if not text:
            return
        self._last_output_s = time.monotonic()
        after_last_step = self._logged.read(text)
        self._steps = self._logged.steps
        if after_last_step is not None:
            self._begin_next_step()
            text = after_last_step
        self._output.read(text)

    def _take_steps(self, steps: list[Step], text: str) -> None:
        """Take the steps so far, which were reported in another way, and the log's next lines."""
        if text:
            self._last_output_s = time.monotonic()
        if len(steps) > len(self._steps):
            self._last_output_s = time.monotonic()
            self._begin_next_step()
        self._steps = steps
        self._output.read(text)

    def _begin_next_step(self) -> None:
        self._step_interval_s = self._last_output_s - self._last_step_s
        self._last_step_s = self._last_output_s
        self._output = ProcessOutput()

    def _check_for_hang(self) -> None:
        min_silence_s = max(self._hang_s, PAUSE_IN_INTERVALS * self._step_interval_s)
        limit_s = longest_silence_s(self._run, self._steps, min_silence_s) + self._lag_s
        now_s = time.monotonic()
        is_silent = now_s > self._last_output_s + limit_s
        only_prints = now_s > self._last_step_s + PRINTING_PATIENCE * limit_s
        if is_silent or only_prints:
            self._hang = hang_failure(self._steps, now_s - self._last_step_s)

    def _pass_pruning_point(self) -> None:
        """Decide whether to prune the run, once it has as many timed steps as the point needs."""
        pruning_point = self._pruning_point
        if pruning_point is None or self._timed_steps < pruning_point.step - self._run.warmup_steps:
            return
        self._is_pruned = not self._has_all_steps and pruning_point.should_stop(self._steps)
        self._pruning_point = None

    def _failure(self, exit_status: int | None) -> Failure | None:
        """Return why the run failed, or None if it did not. With no exit status, we stopped it."""
        global_batch = self._run.problem.job.global_batch
        if self._logged.global_batch not in (None, global_batch):
            message = (
                f"Its log has a global batch of {self._logged.global_batch}, "
                f"and job.global_batch={global_batch}."
            )
            return Failure(status="failed", message=message)
        if self._logged.divergence:
            return Failure(status="rejected", message=self._logged.divergence)
        if self._has_all_steps or self._is_pruned:
            return None
        if exit_status == 0 and self._timed_steps and not self._oom:
            return None
        return self._unfinished(exit_status, advice=failures.NO_STEP_READ)

    def _unfinished(self, exit_status: int | None, advice: str) -> Failure:
        """Return why the run has too few steps. `advice` is for a time-out before the first."""
        if self._oom:
            return self._oom
        if exit_status is not None:
            return failures.exit_failure(self._output, exit_status, len(self._steps))
        if self._hang:
            return replace(self._hang, traceback=self._output.tail)
        stalled = has_stalled(self._steps, self._deadline_s - self._last_step_s)
        return failures.timeout_failure(
            self._output, self._timeout_s, len(self._steps), advice, stalled=stalled
        )

    def _with_peak_memory(self, outcome: Outcome, problem: Problem) -> Outcome:
        """Return the outcome with reserved memory as its peak, estimating what the log lacks."""
        if outcome.figures is None or self._logged.reserved_bytes:
            return outcome
        allocated_bytes = self._logged.allocated_bytes
        if allocated_bytes and problem.cluster.platform == "cpu":
            return outcome
        stage = account_of(problem, self._run.recipe).fullest
        if allocated_bytes:
            peak_bytes = allocated_bytes + round(stage.memory_bytes["reserve"])
            figures = replace(outcome.figures, peak_bytes=peak_bytes, memory_evidence="projected")
        else:
            peak_bytes = round(stage.peak_bytes)
            figures = replace(outcome.figures, peak_bytes=peak_bytes, memory_evidence="predicted")
        return replace(outcome, figures=figures)
