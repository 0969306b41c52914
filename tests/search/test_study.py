"""A sweep's trials are ordered and recorded through a real Optuna study on SQLite."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import optuna
import pytest

from autotune.schema.errors import AutotuneError
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.result import Repeat
from autotune.search.alternatives import build_sampler
from autotune.search.study import Study, open_study
from autotune.tuning.preflight import find_candidates
from autotune.tuning.scheduler import NextTrial, next_trial
from support.outcomes import measured
from support.requests import request_of

SWEEP = (
    "model=tiny cluster=cpu cluster.memory=96MiB job.seq_len=64 recipe.precision=fp32 "
    "search.tolerance=0"
)


@dataclass
class Sweep:
    """This stands in for the loop. Each trial gives just what was predicted."""

    study: Study
    next_trial: callable

    def start(self):
        candidate = self.next_trial().candidate
        return self.study.ask(candidate), candidate

    def finish(self, number, candidate):
        outcome = measured(1.0, peak_bytes=candidate.prediction.peak_bytes)
        figures = replace(
            outcome.figures, tokens_per_s_per_device=candidate.prediction.tokens_per_s_per_device
        )
        self.study.tell(number, replace(outcome, figures=figures))

    def run(self, oom=lambda recipe: False):
        while self.study.trials_left and isinstance(self.next_trial(), NextTrial):
            number, candidate = self.start()
            if oom(candidate.recipe):
                self.study.tell(number, Outcome(status="oom"))
            else:
                self.finish(number, candidate)
        return [trial.recipe for trial in self.study.trials]


@contextmanager
def sweep_in(folder, words=""):
    request = request_of(f"{SWEEP} {words}")
    candidates = find_candidates(request, Observer())
    sampler = build_sampler(candidates.surrogate, request.search)
    with open_study(folder / "study.db", sampler, request) as study:
        yield Sweep(
            study, lambda: next_trial(candidates, sampler, study.search_state(), request.search)
        )


@pytest.mark.parametrize("of_host", [False, True])
def test_only_a_devices_oom_makes_other_recipes_less_likely_to_fit(here, of_host):
    with sweep_in(here) as sweep:
        before = sweep.study.search_state().forecast.fit_probability
        number, candidate = sweep.start()
        sweep.study.tell(number, Outcome(status="oom", of_host=of_host))
        after = sweep.study.search_state().forecast.fit_probability
        assert (after.sum() == pytest.approx(before.sum())) == of_host
        assert sweep.next_trial().candidate.recipe != candidate.recipe


@pytest.mark.heavy
def test_the_baseline_follows_the_favourite_and_nothing_that_cannot_fit_is_tried(here):
    with sweep_in(here, "search.trials=500") as sweep:
        order = sweep.run()
        assert sweep.next_trial() == "exhausted"
        assert len(sweep.study.search_state().untried)
    favourite, baseline = (trial.prediction for trial in sweep.study.trials[:2])
    assert order[1] == Recipe()
    assert favourite.step_time_s < baseline.step_time_s
    assert len(set(order)) == len(order) > 50
    assert min(trial.prediction.fit_probability for trial in sweep.study.trials) >= 0.1


@pytest.mark.heavy
def test_it_stops_by_itself_with_the_best_of_all(here, tmp_path):
    def best_speed(study):
        return max(trial.outcome.figures.tokens_per_s_per_device for trial in study.trials)

    with sweep_in(here, "search.trials=500 search.tolerance=0.2 search.headroom=0") as early:
        early.run()
        assert early.next_trial() == "converged"
    whole_grid = "search.trials=500 search.sampler=grid search.min_fit_probability=0.5"
    with sweep_in(tmp_path, whole_grid) as whole:
        whole.run()
    assert len(early.study.trials) < len(whole.study.trials) / 4
    assert best_speed(early.study) >= best_speed(whole.study) / 1.2


def test_the_users_recipe_comes_first_even_off_the_axes_and_predicted_not_to_fit(here):
    with sweep_in(here, "recipe.zero=3 baseline=micro_batch=8,zero=0 search.trials=2") as sweep:
        first, second = sweep.run()
    assert (first, second.zero) == (Recipe(micro_batch=8), 3)
    assert sweep.study.trials[0].prediction.fit_probability < 0.5


def test_after_the_simplest_overflows_the_next_simplest_is_the_baseline(here):
    with sweep_in(here, "search.trials=4") as sweep:
        order = sweep.run(oom=lambda recipe: recipe == Recipe())
    assert order[1:3] == [Recipe(), Recipe(zero=1)]
    assert [trial.outcome.status for trial in sweep.study.trials] == ["ok", "oom", "ok", "ok"]


def with_figures(outcome, **figures):
    return replace(outcome, figures=replace(outcome.figures, **figures))


OK = measured(1.0, 1.0, peak_bytes=2**26)
NO_PEAK = with_figures(OK, memory_evidence="predicted")
TRACED = replace(with_figures(OK, time_evidence="predicted"), trainer="trace")


@pytest.mark.parametrize(
    ("outcome", "fitted", "has_speed", "peak_bytes"),
    [
        (OK, True, True, 2**26),
        (NO_PEAK, True, True, None),
        (replace(NO_PEAK, status="pruned"), True, True, None),
        (TRACED, True, False, 2**26),
        (with_figures(TRACED, memory_evidence="predicted"), None, False, None),
        (Outcome(status="oom"), False, False, None),
        (Outcome(status="oom", needed_bytes=2**27, needed_evidence="traced"), False, False, 2**27),
        (Outcome(status="oom", needed_bytes=2**27, needed_evidence="predicted"), None, False, None),
        (Outcome(status="oom", of_host=True), None, False, None),
        (Outcome(status="timeout", steps=OK.steps), True, False, None),
        (Outcome(status="timeout", steps=OK.steps[:1]), None, False, None),
        (Outcome(status="rejected", steps=OK.steps), True, False, None),
        (Outcome(status="failed", steps=OK.steps), None, False, None),
    ],
)
def test_the_sampler_hears_all_that_an_outcome_shows(here, outcome, fitted, has_speed, peak_bytes):
    with sweep_in(here) as sweep:
        number, candidate = sweep.start()
        sweep.study.tell(number, outcome)
        state = sweep.study.search_state()
    [seen] = state.observations
    assert (seen.fitted, bool(seen.speed), seen.peak_bytes) == (fitted, has_speed, peak_bytes)
    assert candidate.row not in state.untried


def test_running_trials_are_not_asked_again_and_count_against_the_budget(here):
    with sweep_in(here, "search.trials=3") as sweep:
        assert len({sweep.start()[1].recipe for _ in range(3)}) == 3
        assert not sweep.study.trials_left


def test_resuming_keeps_finished_trials_and_repeats_only_the_interrupted_one(here, tmp_path):
    repeat = Repeat(number=1, finalists=(0, 1), outcome=measured(2.0))
    with sweep_in(here, "search.trials=2") as first:
        first.run()
        first.study.add_repeat(repeat)
    with sweep_in(here) as second:
        assert (second.study.trials, second.study.repeats) == (first.study.trials, [repeat])
        second.start()
    with sweep_in(here) as resumed, sweep_in(tmp_path) as unbroken:
        assert resumed.run() == unbroken.run()


def test_a_trial_recorded_just_before_a_crash_is_kept_and_closed(tmp_path, monkeypatch):
    with sweep_in(tmp_path, "search.trials=1") as sweep, monkeypatch.context() as patch:
        patch.setattr(Study, "_close", lambda *_: None)
        sweep.run()
    with sweep_in(tmp_path, "search.trials=1") as sweep:
        assert not sweep.study.trials_left
    stored = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/study.db")
    assert stored.best_value == sweep.study.trials[0].outcome.figures.tokens_per_s_per_device


@pytest.mark.parametrize(
    ("slower", "pruned"),
    [((2, 2), True), ((2,), False), ((1.2, 1.2), False), ((9, 1), False)],
    ids=str,
)
def test_only_a_trial_whose_every_step_is_clearly_slow_is_pruned(here, slower, pruned):
    with sweep_in(here) as sweep:
        number, best = sweep.start()
        sweep.finish(number, best)
        steps = measured(*(factor * best.prediction.step_time_s for factor in slower)).steps
        assert sweep.study.should_prune(sweep.start()[0], steps) == pruned


def test_a_damaged_study_is_an_error_and_is_left_alone(here):
    (here / "study.db").write_text("not a database " * 100)
    with pytest.raises(AutotuneError, match=r"study\.db cannot be used"), sweep_in(here):
        pass
    assert (here / "study.db").read_text() == "not a database " * 100


def test_the_simplest_candidate_is_the_least_complex_recipe():
    request = request_of(f"{SWEEP} recipe.precision=bf16,fp32")
    candidates = find_candidates(request, Observer())
    forecast = candidates.surrogate.forecast()
    rows = list(range(len(candidates)))
    order = []
    while rows:
        row = candidates.simplest(rows)
        rows.remove(row)
        order.append(candidates.at(row, forecast).recipe)
    assert order == sorted(order, key=request.problem.complexity)
