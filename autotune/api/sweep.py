"""The main job: search with real trials, keep the record, and name the winner."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from autotune.api.gate import Gate
from autotune.api.observer import Observer
from autotune.api.preflight import count_fitting, deadline_s, find_candidates, gang_limit
from autotune.inputs.history import RUN_TABLE
from autotune.results.folder import Folder, folder_path, open_folder
from autotune.results.mirror import Mirror
from autotune.schema.gate import choice_label
from autotune.schema.outcome import Outcome, Trial, with_the_same_peak
from autotune.schema.request import Request
from autotune.schema.result import Repeat, StopReason, SweepResult, figures_of
from autotune.schema.run import Checkpoint, Run
from autotune.schema.units import counted
from autotune.search.agenda import Next, next_up
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidate, Candidates
from autotune.search.clock import Clock
from autotune.search.finals import Finals
from autotune.search.pruner import STEPS_TO_JUDGE
from autotune.search.sampler import BeliefSampler
from autotune.search.study import Study, open_study
from autotune.workers.start import warm_pool

if TYPE_CHECKING:
    from autotune.workers.pool import Pool


def sweep(request: Request, observer: Observer | None = None) -> SweepResult:
    """Run a sweep, or resume it. An interrupt ends it early, with the trials so far."""
    observer, clock = observer or Observer(), Clock(request)
    candidates = find_candidates(request, observer, folder_path(request) / RUN_TABLE)
    fitting = count_fitting(request, candidates)
    gangs = min(gang_limit(request), fitting)
    if candidates.offload and not request.search.concurrency:
        gangs = min(1, gangs)  # each trial is promised the whole host
    observer.status(f"{counted(len(candidates), 'legal recipe')}, {fitting:,} predicted to fit.")

    sampler = build_sampler(candidates.belief, request.search)
    with open_folder(request) as folder, open_study(folder.study_path, sampler, request) as study:
        if study.trials:
            observer.status(f"Resuming {folder.path}, which has {counted(len(study.trials), 'trial')}.")
        mirror = Mirror(request, folder, observer.note)
        stop_reason: StopReason = "error"
        try:
            # Ray is stopped only after the results are saved: if it was signalled too, it may end this process.
            with ExitStack() as workers:
                try:
                    driver = _Driver(request, candidates, sampler, study, clock, mirror, observer, workers, gangs)
                    reason = driver.run_trials()
                    driver.run_finals()
                    stop_reason = reason
                except KeyboardInterrupt:
                    stop_reason = "interrupted"
                    observer.status("Interrupted. Saving the trials so far.")
                finally:
                    result = _saved(request, folder, study, stop_reason)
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
    )
    folder.write_result(result)
    return result


@dataclass
class _Driver:
    request: Request
    candidates: Candidates
    sampler: BeliefSampler
    study: Study
    clock: Clock
    mirror: Mirror
    observer: Observer
    workers: ExitStack
    gangs: int

    @cached_property
    def pool(self) -> "Pool":
        """Started at its first use, since a finished sweep needs none."""
        self.observer.status("Starting the workers.")
        self.mirror.log_trials(self.study.trials)  # MLflow is slow to open, so do it before anything is being timed
        return self.workers.enter_context(warm_pool(self.request, max(1, min(self.gangs, self.study.trials_left))))

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.request, self.study.trials, self.observer)

    def run_trials(self) -> StopReason:
        for trial in self.study.trials:
            if trial.gate and trial.gate.faults:
                self.sampler.rule_out(self.candidates.rows_that_learn_as(trial.model, trial.recipe))
        running: dict[int, Candidate] = {}
        while True:
            step = self._next()
            # The gate keeps the driver busy, so it waits for the trials that need the driver.
            if isinstance(step, Next) and self.pool.has_idle_gang and not (running and self._awaits_gate(step)):
                if refusal := self._refusal(step):
                    self._refuse(step.candidate, refusal)
                else:
                    running[self._start(step)] = step.candidate
            elif running:
                number, outcome = self._wait()
                self._record(number, running.pop(number), outcome)
            else:
                assert not isinstance(step, Next)
                return step

    def run_finals(self) -> None:
        """One run at a time and on one gang, so that all finalists meet the same conditions."""
        announced: tuple[int, ...] = ()
        while (finals := self._finals()) and (due := finals.rest_of_round()):
            if not self.clock.has_room_for_round(due, self.study.trials):
                self.observer.note(
                    "search.time_s leaves no time for the rest of the finals. Resume with more to run them."
                )
                return
            pool = self.pool
            if finals.numbers != announced:
                announced = finals.numbers
                self.observer.status(f"Measuring {counted(len(announced), 'finalist')} again.")
            if not self._repeat(pool, due[0], finals.numbers):
                return

    def _finals(self) -> Finals:
        return Finals(self.request, self.study.trials, self.study.repeats)

    def _next(self) -> Next | StopReason:
        if not self.study.trials_left:
            return "trials"
        step = next_up(self.candidates, self.sampler, self.study.situation(), self.request.search)
        if not isinstance(step, Next) or not self.request.search.time_s:
            return step
        model, recipe = step.candidate.problem.model, step.candidate.recipe
        has_room = partial(
            self.clock.has_room_for_trial,
            *(step.candidate.prediction.step_time_s, self.study.trials, self._finals().finalists),
        )
        if not has_room():
            return "time"
        if not self._awaits_gate(step) or has_room(after_s=self.gate.expected_s(model, recipe)):
            return step
        if step.is_baseline:
            return "time"
        self.observer.note(
            f"Left out: {choice_label(recipe)}, since search.time_s leaves no time for its quality gate."
        )
        self.sampler.rule_out(self.candidates.rows_that_learn_as(model, recipe))
        return self._next()

    def _awaits_gate(self, step: Next) -> bool:
        return self.gate.is_due(step.candidate.problem.model, step.candidate.recipe)

    def _refusal(self, step: Next) -> Outcome | None:
        model, recipe = step.candidate.problem.model, step.candidate.recipe
        if self._awaits_gate(step) and (failure := self.gate.run(model, recipe, self.pool, self._deadline_s(math.inf))):
            return failure
        result = self.gate.result_for(model, recipe)
        return Outcome(status="rejected", message=result.reason) if result and result.faults else None

    def _refuse(self, candidate: Candidate, outcome: Outcome) -> None:
        """One trial stands in the record for every layout of the choice."""
        self._record(self._ask(candidate)[0], candidate, outcome)
        self.sampler.rule_out(self.candidates.rows_that_learn_as(candidate.problem.model, candidate.recipe))

    def _ask(self, candidate: Candidate) -> tuple[int, Run]:
        number, model = self.study.ask(candidate), candidate.problem.model
        run = self.request.run(candidate.recipe, model)
        self.observer.trial_started(number, self.request.label(model, run.recipe), run, candidate.prediction)
        return number, run

    def _start(self, step: Next) -> int:
        request, candidate = self.request, step.candidate
        number, run = self._ask(candidate)
        judged_at = run.warmup_steps + STEPS_TO_JUDGE
        prunable = request.search.prunes and not (step.is_baseline or step.for_its_numerics) and judged_at < run.steps
        checkpoint = Checkpoint(judged_at, partial(self.study.should_prune, number)) if prunable else None
        timeout_s = deadline_s(request, candidate.prediction, run.recipe)
        self.pool.submit(number, run, self._deadline_s(timeout_s), checkpoint)
        return number

    def _record(self, number: int, candidate: Candidate, outcome: Outcome) -> None:
        outcome = with_the_same_peak(
            outcome, candidate.problem, candidate.recipe, self.study.trials, self.request.problem_of
        )
        if self._ran_out_of_time(outcome):
            self.study.drop(number)
            outcome = replace(outcome, message="search.time_s is over, so this trial does not count.")
        else:
            self.study.tell(number, outcome, self.gate.result_for(candidate.problem.model, candidate.recipe))
        self.observer.trial_finished(number, outcome)
        self.mirror.log_trials(self.study.trials)

    def _repeat(self, pool: "Pool", trial: Trial, finalists: tuple[int, ...]) -> bool:
        """False if the time ran out."""
        request, run = self.request, self.request.run(trial.recipe, trial.model)
        step_time_s = max(figures_of(trial).step_time_s, trial.prediction.step_time_s)
        timeout_s = deadline_s(request, replace(trial.prediction, step_time_s=step_time_s), trial.recipe)
        self.observer.trial_started(trial.number, request.label(trial.model, trial.recipe), run, None)
        pool.submit(trial.number, run, self._deadline_s(timeout_s))
        outcome = with_the_same_peak(self._wait()[1], run.problem, trial.recipe, self.study.trials, request.problem_of)
        self.observer.trial_finished(trial.number, outcome)
        if self._ran_out_of_time(outcome):
            return False
        self.study.add_repeat(Repeat(number=trial.number, finalists=finalists, outcome=outcome))
        return True

    def _wait(self) -> tuple[int, Outcome]:
        for number, update in self.pool.updates():
            if isinstance(update, Outcome):
                return number, update
            self.observer.step_finished(number, update)
        raise AssertionError("a trial's updates end with its outcome")

    def _deadline_s(self, timeout_s: float) -> float:
        """The time budget cuts a run off only once there is an answer."""
        return min(timeout_s, self.clock.left_s) if self._has_answer() else timeout_s

    def _ran_out_of_time(self, outcome: Outcome) -> bool:
        return self._has_answer() and outcome.status == "timeout" and self.clock.left_s <= 0

    def _has_answer(self) -> bool:
        return any(trial.outcome.status == "ok" for trial in self.study.trials)
