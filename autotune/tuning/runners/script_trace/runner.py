"""This runner traces the command after `--`: one rank of each stage that may be the fullest."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Self

from autotune.inputs.files import exists
from autotune.priors.proxied import Proxied
from autotune.priors.proxies.memory import workspaces_by_stage
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.readings import WORKSPACES, StageTrace, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.template import Command
from autotune.search.candidates import Candidate, Candidates
from autotune.storage.folder import folder_path
from autotune.tuning.runners.protocol import (
    Runner,
    RunnerContext,
    StartupTimes,
    Submission,
    Updates,
)
from autotune.tuning.runners.script_trace.launches import (
    script_of,
    stage_launch,
    trainer_command,
    trial_command,
)
from autotune.tuning.runners.script_trace.process import LOG, TracingProcess, Untraced
from autotune.tuning.runners.trial_folders import new_folder


class ScriptTraceRunner(Runner):
    """Its trials run one at a time on this machine. Memory is traced, and time is predicted."""

    fidelity = "trace"
    startup = StartupTimes(expected_s=30, expected_on_a_cpu_s=30, allowed_s=900)
    _context: RunnerContext
    _process: TracingProcess

    def __init__(self, request: Request) -> None:
        self._request = request
        self._script = script_of(trainer_command(request))
        self._waiting: Submission | None = None
        self._noted: set[str] = set()

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        return cls(request)

    @classmethod
    def command_for(cls, request: Request, number: int, recipe: Recipe) -> Command:
        command, _ = trial_command(request, recipe, new_folder(folder_path(request), number))
        script, launch = script_of(command), stage_launch(request, recipe, command, 0)
        program = ["-m", script.program] if script.is_module else [script.program]
        return Command((*script.python, *program, *launch.arguments), dict(launch.environment))

    def check(self, first_trials: Iterable[Candidate], observer: Observer) -> None:
        program = self._script.program
        if not self._script.is_module and not exists(Path(program)):
            raise BadInput(
                f"trainer=trace runs your own {program}, which is not in {Path.cwd()}. "
                "Run autotune where your command works, or give the script's path."
            )
        for candidate in first_trials:  # This raises BadInput if the command cannot run one.
            trial_command(self._request, candidate.recipe, Path())

    def start(self, context: RunnerContext) -> None:
        self._context = context
        process = TracingProcess(self._script, self._request.problem.cluster)
        self._process = context.exit_stack.enter_context(closing(process))
        context.observer.status(
            f"Tracing {self._script.program} on a fake GPU, in {shlex.join(self._script.python)}."
        )
        process.start()

    @property
    def has_idle_workers(self) -> bool:
        return self._waiting is None

    def submit(self, submission: Submission) -> None:
        self._waiting = submission

    def updates(self) -> Updates:
        submission, self._waiting = self._waiting, None
        if submission:
            folder = new_folder(self._context.folder, submission.number)
            log = (folder / LOG).relative_to(self._context.folder)
            outcome = self._outcome(submission, folder)
            yield submission.number, replace(outcome, trainer="trace", rank_logs=str(log))

    def _outcome(self, submission: Submission, folder: Path) -> Outcome:
        request, recipe = self._request, submission.run.recipe
        command, files = trial_command(request, recipe, folder)
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)

        readings = Proxied(problem=request.problem, recipe=recipe, prediction=submission.prediction)
        deadline_s = monotonic() + submission.timeout_s
        stages, stand_ins = [], list[str]()
        for stage, workspace_bytes in workspaces_by_stage(request.problem, recipe).items():
            if recipe.pp > 1:
                self._context.observer.status(f"trial {submission.number}: tracing stage {stage}")
            launch = stage_launch(request, recipe, command, stage)
            traced = self._process.trace(launch, deadline_s - monotonic(), folder / LOG)
            if isinstance(traced, Untraced):
                return self._untraced(readings, traced, stage)
            memory_bytes = traced.at_peak | {WORKSPACES: workspace_bytes}
            stages.append(StageTrace(stage=stage, memory_bytes=memory_bytes, collectives=()))
            stand_ins += traced.stand_ins
        outcome = replace(readings, trace=Trace(stages=tuple(stages))).outcome()
        return self._with_remark(outcome, _stand_in_remark(stand_ins))

    def _untraced(self, readings: Proxied, untraced: Untraced, stage: int) -> Outcome:
        if untraced.status == "unfollowed":
            remark = f"A trace cannot follow {untraced.reason}. So its memory stays predicted."
            return self._with_remark(readings.outcome(), remark)
        where = f" of stage {stage}" if readings.recipe.pp > 1 else ""
        return Outcome(status=untraced.status, message=f"The trace{where} {untraced.reason}.")

    def _with_remark(self, outcome: Outcome, remark: str) -> Outcome:
        """Add the remark to the outcome's message, and show it to the user the first time."""
        if remark and remark not in self._noted:
            self._noted.add(remark)
            self._context.observer.note(remark)
        return replace(outcome, message=f"{outcome.message} {remark}".strip())


def _stand_in_remark(stand_ins: Sequence[str]) -> str:
    return f"The trace uses {'; '.join(dict.fromkeys(stand_ins))}." if stand_ins else ""
