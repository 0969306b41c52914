"""The user's command while it runs: its log and its deadline, until they add up to an outcome."""

import os
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autotune.priors.account import account_of
from autotune.priors.rates import achieved_rates
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.run import Event, Failure, PruningPoint, Run, Started, Step
from autotune.schema.template import Command
from autotune.tuning.runners.command import endings, supervisor
from autotune.tuning.runners.command.log_file import LogFile
from autotune.tuning.runners.command.steps import LoggedSteps
from autotune.tuning.runners.hangs import hang_after, has_stalled, longest_silence_s
from autotune.tuning.runners.output import Output

OOM_GRACE_S = 60  # for the script to recover or to exit; ranks that wait in a collective never will
PAUSE_IN_INTERVALS = (
    3  # a script may log only every so many steps, or do more between them than it times
)
PRINTING_PATIENCE = (
    5  # one that still prints may be evaluating or saving, and gets so many times as long
)


class RunningCommand:
    def __init__(
        self,
        command: Command,
        log: Path,
        run: Run,
        logged: LoggedSteps,
        timeout_s: float,
        hang_s: float,
        checkpoint: PruningPoint | None,
    ) -> None:
        self._run, self._logged, self._checkpoint = run, logged, checkpoint
        self._timeout_s, self._hang_s = timeout_s, hang_s
        self._output = (
            Output()
        )  # since the last step: an error that the script has trained on from was not its end
        self._steps: list[Step] = []
        self._pruned = self._stopped = False
        self._hang: Failure | None = None
        self._start_s = time.monotonic()
        self._stepped_s = self._printed_s = self._start_s
        self._without_oom_s = self._start_s  # the last time without an OOM in view
        self._interval_s = 0.0  # between its last two steps, by our clock
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                supervisor.supervised(command.words),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={"PYTHONUNBUFFERED": "1", **os.environ, **command.environment},
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        self._log = LogFile(log)

    @property
    def is_over(self) -> bool:
        late = time.monotonic() > min(
            self._start_s + self._timeout_s, self._without_oom_s + OOM_GRACE_S
        )
        return (
            self._has_all_steps
            or self._pruned
            or late
            or bool(self._hang)
            or self._keeper.poll() is not None
        )

    @property
    def _has_all_steps(self) -> bool:
        return bool(self._steps) and self._steps[-1].number == self._run.steps

    @property
    def _oom(self) -> Failure | None:
        return endings.out_of_memory(
            self._output, on_a_cpu=self._run.problem.cluster.platform == "cpu"
        )

    def receive(self) -> list[Step]:
        """Return the steps that are new."""
        known = len(self._steps)
        self._read(self._log.read())
        if not self._oom:
            self._without_oom_s = time.monotonic()
        self._notice_a_hang()
        checkpoint = self._checkpoint
        if (
            checkpoint
            and sum(not step.warmup for step in self._steps)
            >= checkpoint.step - self._run.warmup_steps
        ):
            self._checkpoint, self._pruned = (
                None,
                not self._has_all_steps and checkpoint.should_stop(self._steps),
            )
        return self._steps[known:]

    def stop(self) -> int | None:
        """Returns the exit status, if it had ended by itself."""
        if self._stopped:
            return None
        status = self._keeper.communicate()[0]
        self._stopped = True
        return int(status) if status else self._keeper.returncode or None

    def land(self, problem: Problem) -> Outcome:
        """`problem` has the framework's profile, which the run lacks."""
        exit_status, cluster, recipe = self.stop(), problem.cluster, self._run.recipe
        with closing(self._log):
            self._read(self._log.read(is_complete=True))
            while self._log.has_more:
                self._read(self._log.read(is_complete=True))
        peak_flops_per_s = achieved_rates(cluster).peak_flops_per_s(recipe.precision)
        events: list[Event] = [
            Started(device_name=cluster.device, peak_flops_per_s=peak_flops_per_s),
            *self._steps,
        ]
        events += filter(None, [self._failure(exit_status)])
        outcome = Outcome.from_events(
            self._run,
            events,
            pruned=self._pruned and not self._has_all_steps,
            allow_missing_steps=True,
        )
        outcome = replace(outcome, device_s=cluster.devices * (time.monotonic() - self._start_s))
        return self._with_the_peak(outcome, problem)

    def _notice_a_hang(self) -> None:
        least_s = max(self._hang_s, PAUSE_IN_INTERVALS * self._interval_s)
        limit_s = longest_silence_s(self._run, self._steps, least_s)
        now_s = time.monotonic()
        if now_s > min(self._printed_s + limit_s, self._stepped_s + PRINTING_PATIENCE * limit_s):
            self._hang = hang_after(self._steps, now_s - self._stepped_s)

    def _failure(self, exit_status: int | None) -> Failure | None:
        """No exit status means that we stopped it."""
        job, logged = self._run.problem.job, self._logged
        if logged.global_batch not in (None, job.global_batch):
            message = f"Its log has a global batch of {logged.global_batch}, and job.global_batch={job.global_batch}."
            return Failure(status="failed", message=message)
        if logged.divergence:
            return Failure(status="rejected", message=logged.divergence)
        if self._has_all_steps or self._pruned:
            return None
        if self._oom:
            return self._oom
        if exit_status == 0 and any(not step.warmup for step in self._steps):
            return None
        if exit_status is not None:
            return endings.exited(self._output, exit_status, len(self._steps))
        if self._hang:
            return replace(self._hang, traceback=self._output.tail)
        stalled = has_stalled(self._steps, self._start_s + self._timeout_s - self._stepped_s)
        return endings.past_the_deadline(
            self._output, self._timeout_s, len(self._steps), stalled=stalled
        )

    def _with_the_peak(self, outcome: Outcome, problem: Problem) -> Outcome:
        """The peak is reserved memory. What the log lacks of it is the prior's."""
        figures, allocated_bytes = outcome.figures, self._logged.allocated_bytes
        if (
            figures is None
            or self._logged.reserved_bytes
            or (allocated_bytes and problem.cluster.platform == "cpu")
        ):
            return outcome
        stage = account_of(problem, self._run.recipe).fullest
        if allocated_bytes:
            peak_bytes = allocated_bytes + round(stage.memory_bytes["reserve"])
            return replace(
                outcome,
                figures=replace(figures, peak_bytes=peak_bytes, memory_evidence="projected"),
            )
        return replace(
            outcome,
            figures=replace(
                figures, peak_bytes=round(stage.peak_bytes), memory_evidence="predicted"
            ),
        )

    def _read(self, text: str) -> None:
        if not text:
            return
        self._printed_s = time.monotonic()
        after_last_step = self._logged.read(text)
        self._steps = self._logged.steps
        if after_last_step is not None:
            self._interval_s = self._printed_s - self._stepped_s
            self._stepped_s = self._printed_s
            self._output, text = Output(), after_last_step
        self._output.read(text)
