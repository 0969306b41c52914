"""A hooked command takes its steps from its ranks' reports, and is stopped at the first breach."""

import time
from dataclasses import replace
from pathlib import Path

from autotune.inputs.logs.steps import LoggedSteps
from autotune.schema.outcome import Outcome
from autotune.schema.problem import Problem
from autotune.schema.run import Failure, PruningPoint, Run, Step
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.command.running_command import RunningCommand
from autotune.tuning.runners.hook.checks import Expectation
from autotune.tuning.runners.hook.figures import outcome_of, steps_of
from autotune.tuning.runners.hook.reports import RunReports

SEARCH_EVERY_S = 0.5  # for a process that has torch and no hook
REPORT_DELAY_S = 15  # A network file system may show another node's file this late.
CANNOT_BE_HOOKED = "It cannot be hooked:"
WAYS_TO_HOOK = (
    "The hook needs PYTHONPATH and PYTHON_AUTOTUNE_TRIAL to reach each rank, "
    "no python -I, -E or -S, and the sweep's folder on every node. "
    "In a script, write PYTHONPATH=$PYTHONPATH:MORE. "
    "Or use trainer.command, which reads the log instead."
)
TORCH_WITHOUT_HOOK = f"{CANNOT_BE_HOOKED} one of its Pythons has torch, and no hook. {WAYS_TO_HOOK}"


class HookedCommand(RunningCommand):
    """Until a rank reports, this is a running command like any other, and reads the log."""

    def __init__(
        self,
        process: Process,
        log: Path,
        run: Run,
        logged: LoggedSteps,
        timeout_s: float,
        hang_s: float,
        pruning_point: PruningPoint | None,
        *,
        expected: Expectation | None,
        needs_hook: bool,
    ) -> None:
        """The first run is `expected` to be nothing in particular."""
        super().__init__(process, log, run, logged, timeout_s, hang_s, pruning_point)
        self.reports = RunReports(log.parent)
        self._expected = expected
        self._needs_hook = needs_hook
        self._breach = ""
        self._next_search_s = time.monotonic()
        self._all_reported_s = time.monotonic()

    @property
    def is_over(self) -> bool:
        return bool(self._breach) or super().is_over

    @property
    def _has_all_steps(self) -> bool:
        if self.reports.setup or self._needs_hook:
            return self.reports.end is not None
        return super()._has_all_steps

    def receive(self) -> list[Step]:
        steps = super().receive()
        breach = self._expected.breach(self.reports) if self._expected else ""
        self._breach = self._breach or self.reports.error or breach or self._why_not_hooked()
        return steps

    def end(self) -> Failure | None:
        """Stop the command, and return why it did not reach its end, if it did not."""
        return self._failure(self._stop_and_read())

    def collect(self, problem: Problem) -> Outcome:
        if self.reports.setup is None and not self._needs_hook:
            return super().collect(problem)
        assert self._expected is not None, "the first run is ended, and not collected"
        failure = self.end()
        outcome = outcome_of(self._run, self.reports, self._expected, failure)
        return replace(outcome, device_s=problem.cluster.devices * self.elapsed_s)

    def _read(self, text: str) -> None:
        self.reports.read()
        if self.reports.setup is None:
            super()._read(text)
            return
        self._take_steps(steps_of(self._run, self.reports.steps), text)

    def _check_for_hang(self) -> None:
        # The step on the worst batch may take any multiple of an ordinary one's time.
        if len(self._steps) < self._run.steps:
            super()._check_for_hang()

    def _pass_pruning_point(self) -> None:
        # A run that is cut short would not have met the worst batch.
        if self.reports.setup is None:
            super()._pass_pruning_point()

    def _why_not_hooked(self) -> str:
        """Return why the run cannot be watched, if that is certain by now, or else ""."""
        now_s = time.monotonic()
        trains_unseen = self._needs_hook and self.reports.setup is None and bool(self._steps)
        silent_ranks = self.reports.silent_ranks
        if not (trains_unseen or silent_ranks):
            self._all_reported_s = now_s
        elif now_s > self._all_reported_s + max(REPORT_DELAY_S, self._lag_s):
            who = f"rank {silent_ranks[0]}" if silent_ranks else "its process"
            return f"{CANNOT_BE_HOOKED} it trains, but {who} reports nothing. {WAYS_TO_HOOK}"
        if not self._needs_hook or self.reports.setup or now_s < self._next_search_s:
            return ""
        self._next_search_s = now_s + SEARCH_EVERY_S
        if all(map(self.reports.has_hook, self._process.pids_with_torch())):
            return ""
        return TORCH_WITHOUT_HOOK

    def _failure(self, exit_status: int | None) -> Failure | None:
        if self._breach:
            return Failure(status="failed", message=self._breach, traceback=self._output.tail)
        if self.reports.setup is None and not self._needs_hook:
            return super()._failure(exit_status)
        if self._has_all_steps:
            return None
        if exit_status != 0 or self._oom:
            return self._unfinished(exit_status, advice="")
        if self.reports.setup is None:
            message = f"{CANNOT_BE_HOOKED} it ended, and no torch model had trained. {WAYS_TO_HOOK}"
        else:
            message = (
                f"It ended after {len(self._steps)} optimizer steps. "
                f"Let it run trainer.steps={self._run.steps}, or lower that."
            )
        return Failure(status="failed", message=message, traceback=self._output.tail)
