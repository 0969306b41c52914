"""The real trainer meets faults that Ray has no part in.

Lost and hung ranks need real Ray, and are in test_embedded.py.
"""

from dataclasses import replace

import pytest

from autotune.inputs.config.request import load_request
from autotune.tuning.runners.ray.start import warm_pool
from support import trainers
from support.pools import train
from support.problems import make_problem, make_run


@pytest.fixture
def pool(fake_ray):
    request = load_request(["cluster=cpu", "trainer.entry=support.trainers.faulty"])
    with warm_pool(request, worker_groups=1) as pool:
        yield pool


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (trainers.OOM_ALONE, "oom", "over the limit of 1.00 GiB"),
        (trainers.RAISES, "failed", "ValueError: a planted bug"),
    ],
)
def test_an_error_on_one_rank_is_that_trials_outcome_and_the_next_trial_runs(
    pool, fake_ray, fault, status, message
):
    outcome = train(pool, seed=fault)
    assert (outcome.status, outcome.figures, outcome.of_machine) == (status, None, False)
    assert message in outcome.message
    assert train(pool).status == "ok"
    assert sum(actor.is_alive() for actor in fake_ray.actors) == 2


def test_a_trial_that_keeps_stepping_still_has_a_deadline(pool):
    pool.submit(7, make_run(steps=100_000), timeout_s=3)
    *_, (_, outcome) = pool.updates()
    assert outcome.status == "timeout"


def test_a_hang_after_the_last_step_does_not_lose_the_trial(pool, monkeypatch):
    monkeypatch.setattr("autotune.tuning.runners.ray.running_trial.TEARDOWN_GRACE_S", 1)
    assert train(pool, seed=trainers.HANGS_IN_TEARDOWN).status == "ok"
    assert train(pool).status == "ok"


def test_a_run_of_one_device_whose_rank_is_lost_runs_again(pool, tmp_path):
    runs = [
        replace(make_run(make_problem(devices=1), micro_batch=size), text=str(tmp_path))
        for size in (1, 2)
    ]
    outcomes = pool.side_by_side(runs, "support.trainers.troubled_once", timeout_s=300)
    assert [outcome.status for outcome in outcomes] == ["ok", "ok"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["1-0", "2-0", "2-1"]
