"""The user's command while it runs: its log and its deadline, until they add up to an outcome."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from autotune.priors.account import account_of
from autotune.priors.rates import achieved_rates
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.run import Checkpoint, Event, Failure, Run, Started, Step
from autotune.schema.template import Command
from autotune.workers.command import keeper
from autotune.workers.command.endings import Ending
from autotune.workers.command.steps import LoggedSteps
from autotune.workers.retries import has_stalled

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
LONGEST_LINE = 2**14  # bytes; a longer one is read in parts
MOST_LINES_AT_ONCE = 10_000  # so that a command which prints without end still meets its deadline
OOM_GRACE_S = 60  # for the script to recover or to exit; ranks that wait in a collective never will


class Job:
    def __init__(
        self,
        command: Command,
        log: Path,
        run: Run,
        pattern: str | None,
        timeout_s: float,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._run, self._timeout_s, self._checkpoint = run, timeout_s, checkpoint
        self._logged, self._ending = LoggedSteps(run, pattern), self._new_ending()
        self._steps: list[Step] = []
        self._unfinished_line = b""
        self._pruned = self._stopped = False
        self._start_s = self._quiet_s = time.monotonic()  # the second is the last time without an OOM in view
        self._stepped_s = self._start_s
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, *command.words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={"PYTHONUNBUFFERED": "1", **os.environ, **command.environment},
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        self._log = log.open("rb")

    @property
    def is_over(self) -> bool:
        now_s = time.monotonic()
        late = now_s > min(self._start_s + self._timeout_s, self._quiet_s + OOM_GRACE_S)
        return self._has_all_steps or self._pruned or late or self._keeper.poll() is not None

    @property
    def _has_all_steps(self) -> bool:
        return bool(self._steps) and self._steps[-1].number == self._run.steps

    def receive(self) -> list[Step]:
        """The steps that are new."""
        known = len(self._steps)
        self._read_lines()
        if not self._ending.oom:
            self._quiet_s = time.monotonic()
        if (checkpoint := self._checkpoint) and sum(not step.warmup for step in self._steps) >= (
            checkpoint.step - self._run.warmup_steps
        ):
            self._checkpoint, self._pruned = None, not self._has_all_steps and checkpoint.should_stop(self._steps)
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
        with self._log:
            while self._read_lines():
                pass
            self._read(self._unfinished_line)
        peak_flops_per_s = achieved_rates(cluster).peak_flops_per_s(recipe.precision)
        events: list[Event] = [Started(device_name=cluster.device, peak_flops_per_s=peak_flops_per_s), *self._steps]
        events += filter(None, [self._failure(exit_status)])
        outcome = Outcome.from_events(self._run, events, pruned=self._pruned and not self._has_all_steps, enough=True)
        outcome = replace(outcome, device_s=cluster.devices * (time.monotonic() - self._start_s))
        return self._with_the_peak(outcome, problem)

    def _failure(self, exit_status: int | None) -> Failure | None:
        job, logged = self._run.problem.job, self._logged
        if logged.global_batch not in (None, job.global_batch):
            message = f"Its log has a global batch of {logged.global_batch}, and job.global_batch={job.global_batch}."
            return Failure(status="failed", message=message)
        if logged.diverged:
            return Failure(status="rejected", message="The loss is not finite.")
        has_a_time = any(not step.warmup for step in self._steps)
        if self._has_all_steps or self._pruned or (exit_status == 0 and has_a_time and not self._ending.oom):
            return None
        stalled = has_stalled(self._steps, self._start_s + self._timeout_s - self._stepped_s)
        return self._ending.failure(exit_status, self._timeout_s, len(self._steps), stalled=stalled)

    def _with_the_peak(self, outcome: Outcome, problem: Problem) -> Outcome:
        """The peak is reserved memory. What the log lacks of it is the prior's."""
        figures, allocated_bytes = outcome.figures, self._logged.allocated_bytes
        if figures is None or self._logged.reserved_bytes or (allocated_bytes and problem.cluster.platform == "cpu"):
            return outcome
        stage = account_of(problem, self._run.recipe).fullest
        if allocated_bytes:
            peak_bytes = allocated_bytes + round(stage.memory_bytes["reserve"])
            return replace(outcome, figures=replace(figures, peak_bytes=peak_bytes, memory_evidence="projected"))
        return replace(
            outcome, figures=replace(figures, peak_bytes=round(stage.peak_bytes), memory_evidence="predicted")
        )

    def _read_lines(self) -> bool:
        """Whether there may be more."""
        for _ in range(MOST_LINES_AT_ONCE):
            line = self._unfinished_line + self._log.readline(LONGEST_LINE)
            # A progress bar ends its lines with a carriage return.
            *lines, self._unfinished_line = re.split(rb"\r\n?|\n", line)
            for each in lines:
                self._read(each)
            if len(self._unfinished_line) >= LONGEST_LINE:
                self._read(self._unfinished_line)
                self._unfinished_line = b""
            elif not lines:
                return False
        return True

    def _read(self, raw: bytes) -> None:
        line, known = COLOUR.sub("", raw.decode(errors="replace")), len(self._steps)
        if self._logged.read(line):
            self._steps = self._logged.steps
        if len(self._steps) > known:
            self._ending, self._stepped_s = self._new_ending(), time.monotonic()
        self._ending.read(line)

    def _new_ending(self) -> Ending:
        return Ending(on_a_cpu=self._run.problem.cluster.platform == "cpu")
