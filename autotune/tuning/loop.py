"""A sweep's loop: screen or try recipes, give the best of the screened a full trial, and run the finals."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.priors.stand_in import carried_over
from autotune.schema.gate import choice_label
from autotune.schema.model import Model
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome, Trial, current_trials, with_the_same_peak_flops
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.result import Repeat, StopReason, figures_of
from autotune.schema.run import PruningPoint, Run
from autotune.schema.units import counted
from autotune.search.candidates import Candidate, Candidates
from autotune.search.pruner import STEPS_TO_JUDGE
from autotune.search.sampler import BeliefSampler
from autotune.search.study import Study
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.provenance import Provenance
from autotune.tuning.confirmation.finalists import Confirmation
from autotune.tuning.fidelity import FidelityPlan, choose_fidelity
from autotune.tuning.preflight import count_fitting, deadline_s
from autotune.tuning.promotion import next_promotion
from autotune.tuning.quality_gate import Gate
from autotune.tuning.resume import retries_on_resume, with_a_hidden_nan
from autotune.tuning.runners.command.pool import CommandPool
from autotune.tuning.runners.ray.start import joined, warm_pool
from autotune.tuning.runners.retries import Retrying
from autotune.tuning.runners.screening import Screening
from autotune.tuning.scheduler import Next, fail_alike, next_up
from autotune.tuning.time_budget import TimeBudget

if TYPE_CHECKING:
    from autotune.tuning.runners.ray.pool import Pool


@dataclass
class SweepLoop:
    request: Request
    candidates: Candidates
    sampler: BeliefSampler
    study: Study
    clock: TimeBudget
    mirror: Mirror
    observer: Observer
    workers: ExitStack
    out: Path
    provenance: Provenance

    def __post_init__(self) -> None:
        self._attempts_before = len(self.study.attempts)
        self._retries = retries_on_resume(
            self.study.trials, self.study.repeats, self.request.trainer.timeout_s
        )

    @cached_property
    def fidelity(self) -> FidelityPlan:
        """A Ray cluster shows what it has only once it is joined."""
        request = self.request
        asks_ray = request.ray.address is not None and request.trainer.kind == "auto"
        return choose_fidelity(
            request,
            self.candidates,
            self.workers.enter_context(joined(request)) if asks_ray else None,
        )

    @cached_property
    def pool(self) -> "Pool":
        """Started at its first use, since a finished sweep needs none."""
        request, fidelity = self.request, self.fidelity
        worker_groups = min(
            fidelity.worker_groups, count_fitting(request, self.candidates), self.study.trials_left
        )
        if self.candidates.offload and fidelity.first == "full" and not request.search.concurrency:
            worker_groups = 1  # each trial is promised the whole host
        if fidelity.reason:
            self.observer.status(fidelity.reason)
        self.observer.status("Starting the workers.")
        self.mirror.log_trials(
            self.study.trials
        )  # MLflow is slow to open, so do it before anything is being timed
        return self.workers.enter_context(
            warm_pool(
                request, max(1, worker_groups), fidelity.worker_group, self.observer.note, self.out
            )
        )

    @cached_property
    def full_trials(self) -> Retrying:
        if not self.request.trainer.is_command:
            return Retrying(self.pool, self._deadline_s, self.observer.note)
        self.mirror.log_trials(self.study.trials)
        earlier = [trial.outcome for trial in self.study.trials]
        commands = self.workers.enter_context(
            closing(CommandPool(self.request, self.out, self.observer.note, earlier))
        )
        return Retrying(commands, self._deadline_s, self.observer.note)

    @cached_property
    def screening(self) -> Screening:
        return Screening(self.request, self.fidelity, self.pool, self.observer, self._deadline_s)

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.request, self.study.trials, self.observer)

    def search(self) -> StopReason:
        """What full trials teach may make another recipe worth screening."""
        for trial in self.study.trials:
            if trial.gate and trial.gate.faults:
                self.sampler.rule_out(self.candidates.rows_that_learn_as(trial.model, trial.recipe))
        self._retry(self._retries.first)
        # Retries that fail again must not keep new recipes from running.
        self._attempts_before = len(self.study.attempts)
        while True:
            reason = self._run_trials()
            if self._promote():
                continue
            if reason == "failing" or not self._retry(
                self._retries.last or with_a_hidden_nan(self.study.trials)
            ):
                return reason

    def _retry(self, due: list[Trial]) -> bool:
        """Run stored trials again, outside search.trials, and return whether any ran. They are taken off the list."""
        before = len(self.study.attempts)
        while due and not self._is_failing():
            trial = due.pop(0)
            rows = self.candidates.rows_with(trial.model, trial.recipe.values)
            in_full = trial.outcome.trainer == "full" or self.fidelity.first == "full"
            if (
                not len(rows)
                or trial not in current_trials(self.study.trials)
                or (in_full and not self.fidelity.whole)
            ):
                continue
            if self._has_answer() and self.clock.left_s <= 0:
                break
            candidate = self.candidates.at(int(rows[0]), self.study.situation().forecast)
            step = Next(candidate, is_baseline=trial.recipe == self.request.baseline)
            self.observer.status(f"The recipe of trial {trial.number} runs again.")
            if refusal := self._refusal(step):
                self._refuse(candidate, refusal)
            elif in_full:
                self._run_in_full(candidate)
            else:
                number = self._start(step)
                self._record(number, candidate, self.screening.next_outcome()[1])
        return len(self.study.attempts) > before

    def _is_failing(self) -> bool:
        return not self.request.search.must_pass and fail_alike(
            self.study.attempts, self._attempts_before
        )

    def _run_trials(self) -> StopReason:
        running: dict[int, Candidate] = {}
        while True:
            step = self._next()
            # The gate keeps the driver busy, so it waits for the trials that need the driver.
            if (
                isinstance(step, Next)
                and self._has_idle_workers()
                and not (running and self._awaits_gate(step))
            ):
                if refusal := self._refusal(step):
                    self._refuse(step.candidate, refusal)
                else:
                    running[self._start(step)] = step.candidate
            elif running:
                number, outcome = (
                    self._wait() if self.fidelity.first == "full" else self.screening.next_outcome()
                )
                self._record(number, running.pop(number), outcome)
            else:
                assert not isinstance(step, Next)
                return step

    def _has_idle_workers(self) -> bool:
        return (
            self.full_trials if self.fidelity.first == "full" else self.screening
        ).has_idle_workers

    def _promote(self) -> bool:
        """Whether any recipe got a full trial."""
        before, passed_over = len(self.study.attempts), list[Trial]()
        while not self.request.trainer.is_proxy and (
            trial := next_promotion(
                self.request, [each for each in self.study.trials if each not in passed_over]
            )
        ):
            rows = self.candidates.rows_with(trial.model, trial.recipe.values)
            if not len(rows) or self.gate.is_due(
                trial.model, trial.recipe
            ):  # no longer legal, or never judged
                passed_over.append(trial)
                continue
            if not self.fidelity.whole:
                break
            candidate = self.candidates.at(int(rows[0]), self.study.situation().forecast)
            if not self.clock.has_room_in_full(candidate.prediction.step_time_s, self.study.trials):
                self.observer.note(
                    "search.time_s leaves no time for the full trials that are due. Resume with more."
                )
                break
            self.observer.status(f"The recipe of trial {trial.number} gets a full trial.")
            self._run_in_full(candidate)
        return len(self.study.attempts) > before

    def _run_in_full(self, candidate: Candidate) -> None:
        pool = self.full_trials  # the workers start before the trial's clock does
        number, run = self._ask(candidate)
        pool.submit(
            number,
            run,
            self._deadline_s(deadline_s(self.request, candidate.prediction, run.recipe)),
        )
        self._record(number, candidate, self._wait()[1])

    def run_confirmation(self) -> None:
        """One run at a time and on one gang, so that all finalists meet the same conditions."""
        announced: tuple[int, ...] = ()
        while (finals := self._finals()) and (due := finals.rest_of_round()):
            if not self.clock.has_room_for_round(due, self.study.trials):
                self.observer.note(
                    "search.time_s leaves no time for the rest of the finals. Resume with more to run them."
                )
                return
            if (
                due[0].outcome.trainer == "full"
            ) != self.fidelity.whole:  # they would have to run on other devices
                return
            pool = self.full_trials
            if finals.numbers != announced:
                announced = finals.numbers
                self.observer.status(f"Measuring {counted(len(announced), 'finalist')} again.")
            if not self._repeat(pool, due[0], finals.numbers):
                return

    def _finals(self) -> Confirmation:
        return Confirmation(self.request, self.study.trials, self.study.repeats)

    def _next(self) -> Next | StopReason:
        if not self.study.trials_left:
            return "trials"
        if self._is_failing():
            return "failing"
        step = next_up(self.candidates, self.sampler, self.study.situation(), self.request.search)
        if not isinstance(step, Next) or not self.request.search.time_s:
            return step
        model, recipe = step.candidate.problem.model, step.candidate.recipe
        has_room = partial(
            self.clock.has_room_for_proxy, self.study.trials, then_in_full=self.fidelity.whole
        )
        if self.fidelity.first == "full":
            step_time_s, finalists = step.candidate.prediction.step_time_s, self._finals().finalists
            has_room = partial(
                self.clock.has_room_for_trial, step_time_s, self.study.trials, finalists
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
        if self._awaits_gate(step) and (
            failure := self.gate.run(model, recipe, self.pool, self._deadline_s(math.inf))
        ):
            return failure
        result = self.gate.result_for(model, recipe)
        return (
            Outcome(status="rejected", message=result.reason) if result and result.faults else None
        )

    def _refuse(self, candidate: Candidate, outcome: Outcome) -> None:
        """One trial stands in the record for every layout of the choice."""
        self._record(
            self._ask(candidate)[0], candidate, replace(outcome, trainer=self.fidelity.first)
        )
        self.sampler.rule_out(
            self.candidates.rows_that_learn_as(candidate.problem.model, candidate.recipe)
        )

    def _ask(self, candidate: Candidate) -> tuple[int, Run]:
        number, model = self.study.ask(candidate), candidate.problem.model
        run = self.request.run(candidate.recipe, model)
        self.observer.trial_started(
            number, self.request.label(model, run.recipe), run, candidate.prediction
        )
        return number, run

    def _start(self, step: Next) -> int:
        request, candidate = self.request, step.candidate
        number, run = self._ask(candidate)
        timeout_s = self._deadline_s(deadline_s(request, candidate.prediction, run.recipe))
        if self.fidelity.first != "full":
            self.screening.submit(number, run, candidate.prediction, timeout_s)
            return number
        judged_at = run.warmup_steps + STEPS_TO_JUDGE
        # A stand-in's steps do not compare with the best, which has been carried over.
        is_spared = step.is_baseline or step.for_its_numerics or request.stand_in
        prunable = request.search.prunes and not is_spared and judged_at < run.steps
        checkpoint = (
            PruningPoint(judged_at, partial(self.study.should_prune, number)) if prunable else None
        )
        self.full_trials.submit(number, run, timeout_s, checkpoint)
        return number

    def _record(self, number: int, candidate: Candidate, outcome: Outcome) -> None:
        outcome = self._comparable(
            self.gate.bill(outcome), candidate.problem.model, candidate.recipe
        )
        if self._ran_out_of_time(outcome):
            self.study.drop(number)
            outcome = replace(
                outcome, message="search.time_s is over, so this trial does not count."
            )
        else:
            self.provenance.record(candidate.recipe, outcome)
            self.study.tell(
                number, outcome, self.gate.result_for(candidate.problem.model, candidate.recipe)
            )
        self.observer.trial_finished(number, outcome)
        self.mirror.log_trials(self.study.trials)

    def _repeat(self, pool: Retrying, trial: Trial, finalists: tuple[int, ...]) -> bool:
        """False if the time ran out."""
        request, run = self.request, self.request.run(trial.recipe, trial.model)
        step_time_s = max(figures_of(trial).step_time_s, trial.prediction.step_time_s)
        timeout_s = self._deadline_s(
            deadline_s(request, replace(trial.prediction, step_time_s=step_time_s), run.recipe)
        )
        self.observer.trial_started(
            trial.number, request.label(trial.model, trial.recipe), run, None
        )
        if trial.outcome.trainer == "full":
            pool.submit(trial.number, run, timeout_s)
            outcome = self._wait()[1]
        else:
            outcome = self.screening.again(run, trial.outcome, trial.prediction, timeout_s)
        outcome = self._comparable(outcome, trial.model, trial.recipe)
        self.observer.trial_finished(trial.number, outcome)
        if self._ran_out_of_time(outcome):
            return False
        self.provenance.record(trial.recipe, outcome)
        self.study.add_repeat(Repeat(number=trial.number, finalists=finalists, outcome=outcome))
        return True

    def _comparable(self, outcome: Outcome, model: Model, recipe: Recipe) -> Outcome:
        request, problem = self.request, self.request.problem_of(model)
        if request.stand_in:
            outcome = carried_over(outcome, problem, recipe, request.stand_in)
        return with_the_same_peak_flops(
            outcome, problem, recipe, self.study.trials, request.problem_of
        )

    def _wait(self) -> tuple[int, Outcome]:
        for number, update in self.full_trials.updates():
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
