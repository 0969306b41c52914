"""A dry run shows how a sweep would begin, and how long it should take. It runs nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import optuna

from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.sweep_files import RUN_TABLE
from autotune.schema.tabular import Tabular
from autotune.schema.template import Command
from autotune.schema.units import GIB
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidate, Candidates
from autotune.storage.folder import STUDY, folder_path
from autotune.tuning.mixed_clusters import check_trials_on_pools
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.selection import requested_runner
from autotune.tuning.scheduler import NextTrial, next_trial
from autotune.tuning.spending import Spending, full_runs_s, is_stated, on_full_runs, on_slices
from autotune.tuning.time_budget import max_finalists, repeats_per_finalist
from autotune.tuning.trial_cost import trial_cost

FIRST_TRIALS = 3


@dataclass(frozen=True, kw_only=True)
class DryRun(Tabular):
    """This is what a sweep that has not begun would do."""

    _display_module = "autotune.display.notebook.preparation"

    first: list[tuple[Candidate, Command | None]]
    """The first trials, with their commands. All but the very first may change with the results."""
    searched: list[str]
    """The fields in which the recipes differ."""
    recipes: int
    trials: int
    """The most trials that it would run."""
    repeats: int
    """The number of confirmation runs."""
    start_s: float
    """The seconds that each run is assumed to take beside its steps."""
    minutes: float | None
    """The time for full trials, run one at a time. That of traces and slices is not known."""
    spending: Spending | None = None
    """The GPU-hours, if its runs hold GPUs."""

    def to_json(self) -> dict[str, Any]:
        """Return what `sweep --dry-run --json` prints."""
        first = [
            {
                "recipe": candidate.recipe.to_json(),
                "command": str(command) if command else None,
                "tokens_per_s_per_device": candidate.prediction.tokens_per_s_per_device,
                "step_time_s": candidate.prediction.step_time_s,
                "peak_gib": candidate.prediction.peak_bytes / GIB,
                "time_evidence": "predicted",
                "memory_evidence": "predicted",
            }
            for candidate, command in self.first
        ]
        plain = {name: value for name, value in vars(self).items() if name != "spending"}
        return plain | {
            "first": first,
            "gpu_hours": self.spending.expected if self.spending else None,
            "most_gpu_hours": self.spending.most if self.spending else None,
        }


def dry_run(request: Request, observer: Observer | None = None) -> DryRun:
    """Return what the sweep would do from its start, whatever devices are at hand."""
    check_trials_on_pools(request)
    observer = observer or Observer()
    folder = folder_path(request)
    candidates = find_candidates(request, observer, folder / RUN_TABLE)
    if (folder / STUDY).exists():
        observer.note(
            f"{folder} has begun, and would resume unless something that its trials rest on has "
            "changed. This shows it from the start."
        )
    runner = requested_runner(request)
    first = [
        (candidate, runner.command_for(request, number, candidate.recipe))
        for number, candidate in enumerate(first_trials(request, candidates))
    ]
    trials = min(request.search.trials, len(candidates))
    repeats = repeats_per_finalist(request) * min(trials, max_finalists(request))

    chosen = [candidate for candidate, _ in first]
    total_s = full_runs_s(request, chosen, trials + repeats)
    total_s = min(total_s, request.search.time_s or total_s)
    spend = on_full_runs if runner.fidelity == "full" else on_slices
    spending = spend(request, chosen, trials + repeats).within(request.search.gpu_hours)
    return DryRun(
        first=first,
        searched=candidates.varied,
        recipes=len(candidates),
        trials=trials,
        repeats=repeats,
        start_s=runner.startup.expected_on(request.problem.cluster),
        minutes=total_s / 60 if runner.fidelity == "full" else None,
        spending=spending if is_stated(request) else None,
    )


def first_trials(request: Request, candidates: Candidates) -> Iterator[Candidate]:
    """Yield the sweep's first choices, as they are if each trial goes as predicted."""
    sampler = build_sampler(candidates.surrogate, request.search)
    sampler.cost = trial_cost(request)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for number in range(min(FIRST_TRIALS, request.search.trials)):
        state = sampler.search_state(study)
        is_last = number + 1 == request.search.trials
        choice = next_trial(candidates, sampler, state, request.search, is_last=is_last)
        if not isinstance(choice, NextTrial):
            return
        yield choice.candidate
        sampler.ask(study, choice.candidate.row)
