"""What a sweep would begin with, and how long it should take. Nothing is run or written."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import optuna

from autotune.inputs.tables.history import RUN_TABLE
from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.template import Command
from autotune.schema.units import GIB
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidate, Candidates
from autotune.storage.folder import STUDY, folder_path
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.command.pool import check_program
from autotune.tuning.runners.command.trial_command import trial_command
from autotune.tuning.runners.trial_folders import new_folder
from autotune.tuning.scheduler import Next, next_up

FIRST_TRIALS = 3
# Of a run, beside its steps. Assumed. A command starts its processes anew, and the built-in trainer's stay warm.
START_S, START_ON_A_CPU_S = 60, 15
WARM_START_S, WARM_START_ON_A_CPU_S = 20, 2


@dataclass(frozen=True, kw_only=True)
class DryRun:
    first: list[
        tuple[Candidate, Command | None]
    ]  # all but the first may change with what the trials show
    searched: list[str]
    recipes: int
    trials: int  # at most
    repeats: int  # in the finals
    start_s: float
    minutes: float | None  # of proxies it is not known

    def to_json(self) -> dict[str, Any]:
        first = [
            {
                "recipe": candidate.recipe.to_json(),
                "command": command and str(command),
                "tokens_per_s_per_device": candidate.prediction.tokens_per_s_per_device,
                "step_time_s": candidate.prediction.step_time_s,
                "peak_gib": candidate.prediction.peak_bytes / GIB,
                "time_evidence": "predicted",
                "memory_evidence": "predicted",
            }
            for candidate, command in self.first
        ]
        return vars(self) | {"first": first}


def dry_run(request: Request, observer: Observer | None = None) -> DryRun:
    """The minutes are of full trials, one at a time, in a sweep that has not begun."""
    observer, folder = observer or Observer(), folder_path(request)
    candidates = find_candidates(request, observer, folder / RUN_TABLE)
    if (folder / STUDY).exists():
        observer.note(
            f"{folder} has begun, and would resume unless something that its trials rest on has changed. "
            "This shows it from the start."
        )
    first, search = first_commands(request, candidates, here=False), request.search
    trials = min(search.trials, len(candidates))
    repeats = (
        search.repeats
        * min(trials, search.finalists + bool(request.baseline))
        * (request.trainer.kind != "trace")
    )
    start_s = _start_s(request)
    runs_s = [
        start_s + request.trainer.steps * candidate.prediction.step_time_s for candidate, _ in first
    ]
    total_s = sum(runs_s) + (trials - len(runs_s) + repeats) * runs_s[-1]
    return DryRun(
        first=first,
        searched=candidates.varied,
        recipes=len(candidates),
        trials=trials,
        repeats=repeats,
        start_s=start_s,
        minutes=None if request.trainer.is_proxy else min(total_s, search.time_s or total_s) / 60,
    )


def _start_s(request: Request) -> float:
    on_a_cpu = request.problem.cluster.platform == "cpu"
    if request.trainer.is_command:
        return START_ON_A_CPU_S if on_a_cpu else START_S
    return WARM_START_ON_A_CPU_S if on_a_cpu else WARM_START_S


def first_commands(
    request: Request, candidates: Candidates, *, here: bool = True
) -> list[tuple[Candidate, Command | None]]:
    """Raises BadInput if one cannot be made or, `here`, started."""
    chosen = islice(_unanswered(request, candidates), min(FIRST_TRIALS, request.search.trials))
    if not request.trainer.is_command:
        return [(candidate, None) for candidate in chosen]
    sweep_folder = folder_path(request)
    first: list[tuple[Candidate, Command | None]] = []
    for number, candidate in enumerate(chosen):
        folder = new_folder(sweep_folder, number)
        command, _ = trial_command(request, candidate.recipe, folder)
        if here and not command.words[0].startswith(
            str(folder.absolute())
        ):  # that one is yet to be written
            check_program(command)
        first.append((candidate, command))
    return first


def _unanswered(request: Request, candidates: Candidates) -> Iterator[Candidate]:
    """The sweep's own choices, while each trial is still expected to go as predicted."""
    sampler = build_sampler(candidates.belief, request.search)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    while isinstance(
        step := next_up(candidates, sampler, sampler.situation(study), request.search), Next
    ):
        yield step.candidate
        sampler.ask(study, step.candidate.row)
