"""A sweep searches with real trials, keeps their record, and names the winner."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.sweep_files import RUN_TABLE
from autotune.schema.trial import current_trials
from autotune.schema.units import counted
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidates
from autotune.search.study import open_study
from autotune.storage.folder import Folder, folder_path, open_folder
from autotune.storage.location import as_resumed
from autotune.storage.lost_time import lost_device_s
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.provenance import Provenance
from autotune.tuning.calibrate import with_quick_calibration
from autotune.tuning.dry_run import first_trials
from autotune.tuning.hand_back import hand_back
from autotune.tuning.handout.recording import record_waiting_logs, trials_out
from autotune.tuning.learning import sweep_lessons
from autotune.tuning.loop.run import run_loop
from autotune.tuning.loop.state import SweepState
from autotune.tuning.preflight import count_fitting, find_candidates
from autotune.tuning.runners.selection import choose_runners
from autotune.tuning.time_budget import TimeBudget

ReportWriter = Callable[[SweepResult], None]


def sweep(
    request: Request,
    observer: Observer | None = None,
    write_report: ReportWriter | None = None,
    started_s: float | None = None,
) -> SweepResult:
    """Run a sweep, or resume it. An interrupt ends it early, with the trials so far.

    `started_s` is when its time budget began, by `time.monotonic`, if that was before this call.
    """
    observer = observer or Observer()
    request = as_resumed(request)
    budget = TimeBudget(request, started_s)
    own_table = folder_path(request) / RUN_TABLE
    candidates = find_candidates(request, observer, own_table)

    # What cannot run here is refused before anything is written.
    runners = choose_runners(request, candidates)
    runners.search.check(first_trials(request, candidates), observer)

    with open_folder(request) as folder:
        for note in folder.notes:
            observer.note(note)
        if runners.full and runners.full.can_calibrate and not folder.study_path.exists():
            calibrated = with_quick_calibration(request, observer)
            if calibrated:
                request = calibrated
                candidates = find_candidates(request, Observer(), own_table)
                folder.write_config(request)
        legal = counted(len(candidates), "legal recipe")
        observer.status(f"{legal}, {count_fitting(request, candidates):,} predicted to fit.")

        with opened_state(request, candidates, folder, observer, budget) as state:
            if state.study.trials:
                stored = counted(len(current_trials(state.study.trials)), "trial")
                observer.status(f"Resuming {folder.path}, which has {stored}.")
            return _run_and_save(state, folder, write_report)


@contextmanager
def opened_state(
    request: Request, candidates: Candidates, folder: Folder, observer: Observer, budget: TimeBudget
) -> Iterator[SweepState]:
    """Open the study in a locked folder, and yield the sweep's state. No runner is started."""
    sampler = build_sampler(candidates.surrogate, request.search)
    with open_study(folder.study_path, sampler, request) as study:
        yield SweepState(
            request=request,
            candidates=candidates,
            sampler=sampler,
            study=study,
            budget=budget,
            folder=folder.path,
            mirror=Mirror(request, folder, observer.note),
            provenance=Provenance(folder.path, request, study.trials),
            observer=observer,
            exit_stack=ExitStack(),
        )


def _run_and_save(
    state: SweepState, folder: Folder, write_report: ReportWriter | None
) -> SweepResult:
    """Run the loop, and save its result however it ends."""
    stop_reason: StopReason = "error"
    try:
        # Ray stops only after the result is saved: if it was signalled too, it may end the process.
        with state.exit_stack:
            try:
                record_waiting_logs(state)
                if numbers := ", ".join(map(str, trials_out(state))):
                    state.observer.note(
                        f"Handed out by `ask`, and not told: trial {numbers}. This sweep takes "
                        "their recipes as untried, and they can still be told."
                    )
                stop_reason = run_loop(state)
                record_waiting_logs(state)
                for caution in state.provenance.cautions():
                    state.observer.note(caution)
            except KeyboardInterrupt:
                stop_reason = "interrupted"
                state.observer.status("Interrupted. Saving the trials so far.")
            finally:
                result = conclude(state, folder, stop_reason, write_report)
    except KeyboardInterrupt:
        # It came while saving or tidying up, perhaps after an error that the same signal caused.
        result = save_result(state, folder, "interrupted")
    return result


def conclude(
    state: SweepState, folder: Folder, stop_reason: StopReason, write_report: ReportWriter | None
) -> SweepResult:
    """Save the result, write its report and log it to MLflow, and return it."""
    result = save_result(state, folder, stop_reason)
    _write_report(result, state.observer, write_report)
    state.mirror.log_result(result)
    return result


def save_result(state: SweepState, folder: Folder, stop_reason: StopReason) -> SweepResult:
    """Write the result of the trials so far to the folder, and return it."""
    study = state.study
    result = SweepResult(
        out=folder.path,
        request=state.request,
        trials=tuple(sorted(study.trials, key=lambda trial: trial.number)),
        stop_reason=stop_reason,
        verdict=state.confirmation().verdict(),
        repeats=tuple(study.repeats),
        retried=tuple(trial for trial in study.attempts if trial not in study.trials),
        probes=tuple(study.probes),
        lost_device_s=lost_device_s(folder.path),
    )
    result = replace(result, tuned=hand_back(result, state.candidates, state.observer))
    if stop_reason != "error":  # The error may be the surrogate's, and the result must be saved.
        observations = study.search_state().observations
        result = replace(result, lessons=sweep_lessons(result, state.candidates, observations))
    folder.write_result(result)
    return result


def _write_report(
    result: SweepResult, observer: Observer, write_report: ReportWriter | None
) -> None:
    try:
        if write_report and result.trials:
            write_report(result)
    except Exception as error:  # whatever the cause, the verdict must still reach the user
        observer.note(f"The report was not written: {error}")
