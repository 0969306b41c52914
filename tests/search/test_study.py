"""The order of trials, through a real Optuna study on SQLite."""

import optuna
import pytest

from autotune.schema.errors import AutotuneError
from autotune.schema.outcome import Outcome, Prediction
from autotune.schema.recipe import Recipe
from autotune.search.sampler import PriorSampler
from autotune.search.study import Study, open_study
from support.outcomes import measured
from support.problems import make_problem


def predicted(speed, peak_bytes, fit_probability=1.0):
    return Prediction(
        step_time_s=1 / speed, tokens_per_s_per_device=speed, peak_bytes=peak_bytes, fit_probability=fit_probability
    )


PREDICTIONS = {
    Recipe(): predicted(50, 120, 0.1),
    Recipe(zero=1): predicted(10, 80),
    Recipe(zero=1, micro_batch=2): predicted(32, 95, 0.6),
    Recipe(zero=2): predicted(5, 60),
    Recipe(zero=2, micro_batch=2): predicted(30, 70),
    Recipe(zero=3, micro_batch=4): predicted(20, 65),
}
ORDER = ["mb1 zero1 fp32", "mb2 zero2 fp32", "mb4 zero3 fp32", "mb2 zero1 fp32", "mb1 zero2 fp32"]


def study_in(folder, trials=10, min_fit_probability=0.5):
    return open_study(folder / "study.db", PriorSampler(make_problem(), PREDICTIONS, min_fit_probability), trials)


def run_to_the_end(study, oom=()):
    while study.wants_a_trial:
        number, recipe = study.ask()
        study.tell(number, PREDICTIONS[recipe], Outcome(status="oom") if recipe in oom else measured(1.0, 2.0))
    return [trial.recipe.label for trial in study.trials]


def test_the_baseline_comes_first_then_speed_weighed_by_fit_and_never_what_does_not_fit(here):
    with study_in(here) as study:
        assert run_to_the_end(study) == ORDER


def test_what_does_not_fit_is_tried_only_when_asked(here):
    with study_in(here, min_fit_probability=0) as study:
        assert sorted(run_to_the_end(study)) == sorted([*ORDER, "mb1 fp32"])


def test_after_an_oom_the_next_plainest_is_the_baseline_and_larger_recipes_are_dropped(here):
    with study_in(here) as study:
        order = run_to_the_end(study, oom=[Recipe(zero=1)])
    assert order == ["mb1 zero1 fp32", "mb1 zero2 fp32", "mb2 zero2 fp32", "mb4 zero3 fp32"]


def test_trials_in_flight_are_not_asked_again_and_count_against_the_budget(here):
    with study_in(here, trials=3) as study:
        assert [study.ask()[1].label for _ in range(3)] == ORDER[:3]
        assert not study.wants_a_trial


def test_resuming_keeps_finished_trials_and_repeats_only_the_interrupted_one(here):
    with study_in(here, trials=2) as study:
        run_to_the_end(study)
        finished = list(study.trials)
    with study_in(here) as study:
        assert study.trials == finished
        study.ask()
    with study_in(here) as study:
        assert run_to_the_end(study) == ORDER


def test_a_trial_recorded_just_before_a_crash_is_kept_and_closed(tmp_path, monkeypatch):
    with study_in(tmp_path, trials=1) as study, monkeypatch.context() as patch:
        patch.setattr(Study, "_close", lambda *_: None)
        run_to_the_end(study)
    with study_in(tmp_path, trials=1) as study:
        assert not study.wants_a_trial
    stored = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/study.db")
    assert stored.best_value == study.trials[0].outcome.figures.tokens_per_s_per_device


def test_a_damaged_study_is_an_error_and_is_left_alone(here):
    (here / "study.db").write_text("not a database " * 100)
    with pytest.raises(AutotuneError, match=r"study\.db cannot be used"), study_in(here):
        pass
    assert (here / "study.db").read_text() == "not a database " * 100
