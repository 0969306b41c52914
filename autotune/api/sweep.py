"""The main job: search with real trials, keep the record, and name the winner."""

from contextlib import ExitStack

from autotune.api.calibrate import with_quick_calibration
from autotune.api.driver import Driver
from autotune.api.dry_run import first_commands
from autotune.api.ladder import choose_ladder
from autotune.api.observer import Observer
from autotune.api.preflight import count_fitting, find_candidates
from autotune.inputs.history import RUN_TABLE
from autotune.results.folder import REPORT, Folder, folder_path, open_folder
from autotune.results.mirror import Mirror
from autotune.results.provenance import Provenance
from autotune.results.report.sweep import sweep_page
from autotune.schema.outcome import standing
from autotune.schema.request import Request
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.units import counted
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidates
from autotune.search.clock import Clock
from autotune.search.finals import Finals
from autotune.search.study import Study, open_study


def sweep(request: Request, observer: Observer | None = None) -> SweepResult:
    """Run a sweep, or resume it. An interrupt ends it early, with the trials so far."""
    observer, clock, own_table = observer or Observer(), Clock(request), folder_path(request) / RUN_TABLE
    candidates = find_candidates(request, observer, own_table)
    ladder = choose_ladder(request, candidates)  # what cannot run here is refused before anything is written
    if request.trainer.is_command:
        observer.status(f"Searching {', '.join(candidates.varied) or 'nothing: there is one recipe'}.")
        first_commands(request, candidates)
    with open_folder(request) as folder:
        for note in folder.notes:
            observer.note(note)
        may_calibrate = ladder.whole and not request.trainer.is_command and not folder.study_path.exists()
        if may_calibrate and (rated := with_quick_calibration(request, observer)):
            request, candidates = rated, find_candidates(rated, Observer(), own_table)
            folder.write_config(request)
        fitting = count_fitting(request, candidates)
        observer.status(f"{counted(len(candidates), 'legal recipe')}, {fitting:,} predicted to fit.")
        return _search(request, candidates, folder, clock, observer)


def _search(request: Request, candidates: Candidates, folder: Folder, clock: Clock, observer: Observer) -> SweepResult:
    sampler = build_sampler(candidates.belief, request.search, only_traces=request.trainer.kind == "trace")
    with open_study(folder.study_path, sampler, request) as study:
        if study.trials:
            observer.status(f"Resuming {folder.path}, which has {counted(len(standing(study.trials)), 'trial')}.")
        mirror = Mirror(request, folder, observer.note)
        provenance = Provenance(folder.path, request, study.trials)
        stop_reason: StopReason = "error"
        try:
            # Ray is stopped only after the results are saved: if it was signalled too, it may end this process.
            with ExitStack() as workers:
                try:
                    driver = Driver(
                        request, candidates, sampler, study, clock, mirror, observer, workers, folder.path, provenance
                    )
                    reason = driver.search()
                    driver.run_finals()
                    stop_reason = reason
                    for caution in provenance.cautions():
                        observer.note(caution)
                except KeyboardInterrupt:
                    stop_reason = "interrupted"
                    observer.status("Interrupted. Saving the trials so far.")
                finally:
                    result = _saved(request, folder, study, stop_reason)
                    _write_report(result, observer)
                    mirror.log_result(result)
        except KeyboardInterrupt:  # while saving or tidying up, perhaps after an error that the same stop had caused
            result = _saved(request, folder, study, "interrupted")
    return result


def _saved(request: Request, folder: Folder, study: Study, stop_reason: StopReason) -> SweepResult:
    result = SweepResult(
        out=folder.path,
        request=request,
        trials=tuple(sorted(study.trials, key=lambda trial: trial.number)),
        stop_reason=stop_reason,
        verdict=Finals(request, study.trials, study.repeats).verdict(),
        repeats=tuple(study.repeats),
        retried=tuple(trial for trial in study.attempts if trial not in study.trials),
    )
    folder.write_result(result)
    return result


def _write_report(result: SweepResult, observer: Observer) -> None:
    try:
        if result.trials:
            sweep_page(result).write(result.out / REPORT)
    except Exception as error:  # whatever the cause, the verdict must still reach the user
        observer.note(f"The report was not written: {error}")
