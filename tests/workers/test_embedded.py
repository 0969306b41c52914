"""Real faults in the real trainer, on the embedded Ray instance."""

import ipaddress
from dataclasses import replace

import psutil
import pytest

from autotune.inputs.request import load_request
from autotune.schema.run import Checkpoint
from autotune.workers.start import warm_pool
from support import trainers
from support.problems import make_problem, make_run


@pytest.fixture(scope="module")
def pool():
    with warm_pool(load_request(["trainer.entry=support.trainers.faulty"]), gangs=1) as pool:
        yield pool


def train(pool, timeout_s=120, checkpoint=None, **problem):
    pool.submit(7, make_run(make_problem(**problem), zero=3, micro_batch=2), timeout_s, checkpoint)
    *steps, (number, outcome) = pool.updates()
    assert number == 7
    assert tuple(step for _, step in steps) == outcome.steps
    return outcome


def actor_pids():
    children = psutil.Process().children(recursive=True)
    return {child.pid for child in children if child.status() != psutil.STATUS_ZOMBIE and "RankActor" in child.name()}


def test_actors_stay_warm_through_trials_and_ooms(pool):
    first, pids = train(pool), actor_pids()
    assert train(pool, memory_bytes=100_000).status == "oom"
    second = train(pool)
    assert [step.loss for step in first.steps] == [step.loss for step in second.steps] != []
    assert len(pids) == 2
    assert actor_pids() == pids


def test_all_ranks_stop_or_go_on_at_a_checkpoint_and_stay_warm(pool):
    whole, pids = train(pool), actor_pids()
    pruned = train(pool, checkpoint=Checkpoint(3, lambda steps: len(steps) == 3))
    spared = train(pool, checkpoint=Checkpoint(3, lambda steps: False))
    assert (pruned.status, len(pruned.steps), spared.status) == ("pruned", 3, "ok")
    assert [step.loss for step in spared.steps] == [step.loss for step in whole.steps]
    assert actor_pids() == pids


def test_every_socket_is_on_loopback_and_the_metadata_prober_is_not_running(pool):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    listening = [
        link.laddr.ip for process in processes for link in process.net_connections() if link.status == "LISTEN"
    ]
    assert len(listening) > 2
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert not [process for process in processes if any(word.endswith("dashboard.py") for word in process.cmdline())]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (trainers.OOM_ALONE, "oom", "over the limit of 1.00 GiB"),
        (trainers.RAISES, "failed", "ValueError: a planted bug"),
        (trainers.DIES, "failed", "Rank 1 was lost"),
        (trainers.HANGS, "timeout", "Not finished after 3 s"),
    ],
)
def test_a_fault_on_one_rank_is_that_trials_outcome_and_the_next_trial_runs(pool, fault, status, message):
    outcome = train(pool, seed=fault, timeout_s=3 if fault == trainers.HANGS else 120)
    assert (outcome.status, outcome.figures) == (status, None)
    assert message in outcome.message
    if fault != trainers.HANGS:  # whether that looks like a stall depends on how long the first step took
        assert outcome.of_machine == (fault == trainers.DIES)
    assert train(pool).status == "ok"
    assert len(actor_pids()) == 2


def test_a_trial_that_keeps_stepping_still_has_a_deadline(pool):
    pool.submit(7, make_run(steps=100_000), timeout_s=3)
    *_, (_, outcome) = pool.updates()
    assert outcome.status == "timeout"


def test_a_hang_after_the_last_step_does_not_lose_the_trial(pool, monkeypatch):
    monkeypatch.setattr("autotune.workers.flight.TEARDOWN_GRACE_S", 1)
    assert train(pool, seed=trainers.HANGS_IN_TEARDOWN).status == "ok"
    assert train(pool).status == "ok"


def test_a_run_of_one_device_whose_rank_is_lost_runs_again(pool, tmp_path):
    runs = [replace(make_run(make_problem(devices=1), micro_batch=size), text=str(tmp_path)) for size in (1, 2)]
    outcomes = pool.side_by_side(runs, "support.trainers.troubled_once", timeout_s=300)
    assert [outcome.status for outcome in outcomes] == ["ok", "ok"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["1-0", "2-0", "2-1"]


def test_an_actor_that_died_while_idle_is_not_the_next_recipes_fault(pool):
    psutil.Process(min(actor_pids())).kill()
    assert train(pool).status == "ok"
