"""A resumed sweep first takes over the trials whose jobs a killed driver left in a queue."""

from autotune.search.candidates import Candidate
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import pass_quality_gate, submit_trial
from autotune.tuning.runners.slurm.records import Subject, subjects_left_behind


def take_over_trials(sweep: SweepState) -> dict[int, Candidate]:
    """Open a trial for each such job, and return their candidates by their new numbers.

    The job of a retry or of a confirmation run is taken over once that run is due again.
    """
    if not sweep.request.launcher.is_queued:
        return {}
    subjects = subjects_left_behind(sweep.folder, sweep.stored_logs)
    found = [_untried_candidate(sweep, subject) for subject in subjects]
    by_row = {candidate.row: candidate for candidate in found if candidate}
    # A gate's verdict is stored with its trial, so it was lost too. It runs while no trial does.
    passed = [candidate for candidate in by_row.values() if pass_quality_gate(sweep, candidate)]
    return {
        submit_trial(sweep, sweep.runners.search, candidate, may_prune=False): candidate
        for candidate in passed
    }


def _untried_candidate(sweep: SweepState, subject: Subject) -> Candidate | None:
    if subject.recipe is None:
        return None
    state = sweep.search_state()
    for problem in sweep.request.problems:
        if sweep.request.shape_label(problem.model) == subject.model:
            for row in sweep.candidates.rows_with(problem.model, subject.recipe):
                if row in state.untried:
                    return sweep.candidates.at(int(row), state.forecast)
    return None
