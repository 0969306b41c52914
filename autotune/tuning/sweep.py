"""The main job: search with real trials, keep the record, and name the winner."""

from collections.abc import Callable
from contextlib import ExitStack

from autotune.inputs.tables.history import RUN_TABLE
from autotune.schema.observer import Observer
from autotune.schema.outcome import current_trials
from autotune.schema.request import Request
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.units import counted
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidates
from autotune.search.study import Study, open_study
from autotune.storage.folder import Folder, folder_path, open_folder
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.provenance import Provenance
from autotune.tuning.calibrate import with_quick_calibration
from autotune.tuning.confirmation.finalists import Confirmation
from autotune.tuning.dry_run import first_commands
from autotune.tuning.fidelity import choose_fidelity
from autotune.tuning.loop import SweepLoop
from autotune.tuning.preflight import count_fitting, find_candidates
from autotune.tuning.time_budget import TimeBudget

ReportWriter = Callable[[SweepResult], None]


def sweep(
    request: Request, observer: Observer | None = None, write_report: ReportWriter | None = None
) -> SweepResult:
    """Run a sweep, or resume it. An interrupt ends it early, with the trials so far."""
    observer, clock, own_table = (
        observer or Observer(),
        TimeBudget(request),
        folder_path(request) / RUN_TABLE,
    )
    candidates = find_candidates(request, observer, own_table)
    fidelity = choose_fidelity(
        request, candidates
    )  # what cannot run here is refused before anything is written
    if request.trainer.is_command:
        observer.status(
            f"Searching {', '.join(candidates.varied) or 'nothing: there is one recipe'}."
        )
        first_commands(request, candidates)
    with open_folder(request) as folder:
        for note in folder.notes:
            observer.note(note)
        may_calibrate = (
            fidelity.whole and not request.trainer.is_command and not folder.study_path.exists()
        )
        if may_calibrate and (rated := with_quick_calibration(request, observer)):
            request, candidates = rated, find_candidates(rated, Observer(), own_table)
            folder.write_config(request)
        fitting = count_fitting(request, candidates)
        observer.status(
            f"{counted(len(candidates), 'legal recipe')}, {fitting:,} predicted to fit."
        )
        return _search(request, candidates, folder, clock, observer, write_report)


def _search(
    request: Request,
    candidates: Candidates,
    folder: Folder,
    clock: TimeBudget,
    observer: Observer,
    write_report: ReportWriter | None,
) -> SweepResult:
    sampler = build_sampler(
        candidates.belief, request.search, only_traces=request.trainer.kind == "trace"
    )
    with open_study(folder.study_path, sampler, request) as study:
        if study.trials:
            observer.status(
                f"Resuming {folder.path}, which has {counted(len(current_trials(study.trials)), 'trial')}."
            )
        mirror = Mirror(request, folder, observer.note)
        provenance = Provenance(folder.path, request, study.trials)
        stop_reason: StopReason = "error"
        try:
            # Ray is stopped only after the results are saved: if it was signalled too, it may end this process.
            with ExitStack() as workers:
                try:
                    driver = SweepLoop(
                        request,
                        candidates,
                        sampler,
                        study,
                        clock,
                        mirror,
                        observer,
                        workers,
                        folder.path,
                        provenance,
                    )
                    reason = driver.search()
                    driver.run_confirmation()
                    stop_reason = reason
                    for caution in provenance.cautions():
                        observer.note(caution)
                except KeyboardInterrupt:
                    stop_reason = "interrupted"
                    observer.status("Interrupted. Saving the trials so far.")
                finally:
                    result = _saved(request, folder, study, stop_reason)
                    _write_report(result, observer, write_report)
                    mirror.log_result(result)
        except (
            KeyboardInterrupt
        ):  # while saving or tidying up, perhaps after an error that the same stop had caused
            result = _saved(request, folder, study, "interrupted")
    return result


def _saved(request: Request, folder: Folder, study: Study, stop_reason: StopReason) -> SweepResult:
    result = SweepResult(
        out=folder.path,
        request=request,
        trials=tuple(sorted(study.trials, key=lambda trial: trial.number)),
        stop_reason=stop_reason,
        verdict=Confirmation(request, study.trials, study.repeats).verdict(),
        repeats=tuple(study.repeats),
        retried=tuple(trial for trial in study.attempts if trial not in study.trials),
    )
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
