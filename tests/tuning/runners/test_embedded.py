"""The real trainer meets real faults, on a Ray instance of our own."""

import ipaddress

import psutil
import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.run import PruningPoint
from autotune.tuning.runners.ray.start import warm_pool
from support import trainers
from support.pools import train


@pytest.fixture(scope="module")
def pool():
    request = load_request(["trainer.entry=support.trainers.faulty"])
    with warm_pool(request, worker_groups=1) as pool:
        yield pool


def actor_pids():
    children = psutil.Process().children(recursive=True)
    return {
        child.pid
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and "RankActor" in child.name()
    }


@pytest.mark.heavy
def test_actors_stay_warm_through_trials_and_ooms(pool):
    first, pids = train(pool), actor_pids()
    assert train(pool, memory_bytes=100_000).status == "oom"
    second = train(pool)
    assert [step.loss for step in first.steps] == [step.loss for step in second.steps] != []
    assert len(pids) == 2
    assert actor_pids() == pids


def test_all_ranks_stop_or_go_on_at_a_pruning_point_and_stay_warm(pool):
    whole, pids = train(pool), actor_pids()
    pruned = train(pool, pruning_point=PruningPoint(3, lambda steps: len(steps) == 3))
    spared = train(pool, pruning_point=PruningPoint(3, lambda steps: False))
    assert (pruned.status, len(pruned.steps), spared.status) == ("pruned", 3, "ok")
    assert [step.loss for step in spared.steps] == [step.loss for step in whole.steps]
    assert actor_pids() == pids


def test_every_socket_is_on_loopback_and_the_metadata_prober_is_not_running(pool):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    listening = [
        link.laddr.ip
        for process in processes
        for link in process.net_connections()
        if link.status == "LISTEN"
    ]
    assert len(listening) > 2
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert not [
        process
        for process in processes
        if any(word.endswith("dashboard.py") for word in process.cmdline())
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (trainers.DIES, "failed", "Rank 1 was lost"),
        (trainers.HANGS, "timeout", "Not finished after 3 s"),
    ],
)
def test_a_fault_on_one_rank_is_that_trials_outcome_and_the_next_trial_runs(
    pool, fault, status, message
):
    outcome = train(pool, seed=fault, timeout_s=3 if fault == trainers.HANGS else 120)
    assert (outcome.status, outcome.figures) == (status, None)
    assert message in outcome.message
    # Whether a hang looks like a stall depends on how long the first step took.
    if fault == trainers.DIES:
        assert outcome.of_machine
    assert train(pool).status == "ok"
    assert len(actor_pids()) == 2


@pytest.mark.heavy
def test_an_actor_that_died_while_idle_is_not_the_next_recipes_fault(pool):
    psutil.Process(min(actor_pids())).kill()
    assert train(pool).status == "ok"
