"""Worker groups are placed on a Ray cluster of two nodes, each with 2 CPUs and 2 logical GPUs.

The first is the pool `fast` by its label and has H100s. The second is `slow` by a resource, with
A100s.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.inputs.tables.run_table import read_run_table
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.pools import join_pools
from autotune.schema.recipe import Recipe
from autotune.schema.template import Command
from autotune.tuning.runners.attached.workers import command_workers
from autotune.tuning.runners.ray.connection import prepare_environment
from autotune.tuning.runners.ray.start import warm_pool
from support.commands import in_process, still_running
from support.fine_tuning import PROJECT_FILES
from support.pools import RetriedTrials
from support.problems import LLAMA, make_problem, make_run

pytestmark = pytest.mark.heavy

STAND_IN = "trainer.entry=support.trainers.reports_its_place"
NODES = (
    ({"pool": "fast"}, {"accelerator_type:H100": 1}),
    ({}, {"accelerator_type:A100": 1, "slow": 1}),
)
CPU_POOLS = "cluster.pools={fast:{device:cpu},slow:{device:cpu}} cluster=cpu+cpu"


@contextmanager
def two_nodes():
    prepare_environment(None)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    with mock.patch.object(Node, "start_api_server"):
        cluster = Cluster()
        for labels, resources in NODES:
            cluster.add_node(
                num_cpus=2,
                num_gpus=2,
                resources={"TPU": 0, **resources},
                labels=labels,
                include_dashboard=False,
                object_store_memory=2**27,
            )
    try:
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture(scope="module")
def address():
    with two_nodes() as cluster:
        yield cluster.address


def test_commands_get_gpus_of_their_own_and_the_drivers_environment(address, here, monkeypatch):
    monkeypatch.setenv("MINE", "kept")
    request = request_on(address, "cluster=h100 cluster.devices=1")
    command = Command(("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $MINE $PWD"'), {})
    with command_workers(request.ray, request.problem.cluster, devices=1, most=8) as workers:
        for number, worker in enumerate(workers):
            process = worker.start(command, here / f"{number}.log")
            while not process.has_exited():
                time.sleep(0.05)
            assert process.stop() == 0
    logs = sorted(path.read_text() for path in here.glob("*.log"))
    assert logs == [f"{gpu} kept {here}\n" for gpu in (0, 0, 1, 1)]  # on each of the two nodes


def test_a_command_is_tuned_on_the_cluster_from_its_first_run(address, here, quick_mlflow):
    script = "import os\nprint('GPUs:', os.environ.get('CUDA_VISIBLE_DEVICES'))\n"
    Path("loop.py").write_text(script + (PROJECT_FILES / "loop.py").read_text())
    words = [f"ray.address={address}", "search.trials=2", "search.repeats=0", "trainer.steps=3"]
    words += ["trainer.batch_flags=batch,accum", "--", sys.executable, "loop.py", "--batch", "1"]
    result = json.loads(in_process("sweep", "--json", *words, "--accum", "2").stdout)
    assert [trial["status"] for trial in result["trials"]] == ["ok", "ok"]
    assert "GPUs: 0,1" in Path(result["out"], result["trials"][0]["log"]).read_text()


def request_on(address, words):
    return load_request([f"ray.address={address}", "model=tiny", *words.split()])


def finish(pool):
    outcomes = []
    while pool.busy:
        outcomes += [update for _, update in pool.updates() if isinstance(update, Outcome)]
    return outcomes


def places(request, folder, worker_groups):
    """Every rank waits for all the others, so the trials end only if they run at once."""
    run = replace(request.run(Recipe()), text=str(folder))
    with warm_pool(request, worker_groups=8) as pool:
        for number in range(worker_groups):
            pool.submit(number, run, timeout_s=60)
        assert not pool.has_idle_workers
        assert [outcome.status for outcome in finish(pool)] == ["ok"] * worker_groups
    found = [json.loads(file.read_text()) for file in folder.iterdir()]
    return sorted(found, key=lambda place: place["rank"])


@pytest.mark.parametrize(
    ("own", "allocator"),
    [
        ({}, "PYTORCH_ALLOC_CONF=expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "x:1"}, "PYTORCH_CUDA_ALLOC_CONF=x:1"),
    ],
)
def test_the_drivers_settings_reach_every_node_and_the_logs_come_back(
    address, tmp_path, own, allocator
):
    words = "cluster=h100 cluster.devices=2 cluster.devices_per_node=1"
    request = request_on(address, f"{words} trainer.entry=support.flaky.prints_its_settings")
    with (
        mock.patch.dict(os.environ, {"NCCL_IB_HCA": "mlx5_3", **own}),
        mock.patch(
            "autotune.tuning.runners.ray.rank_logs.gethostname", return_value="another host"
        ),
        warm_pool(request, worker_groups=1, sweep=tmp_path) as pool,
    ):
        pool.submit(3, request.run(Recipe()), timeout_s=60)
        [outcome] = finish(pool)
    for rank in range(2):
        printed = (tmp_path / outcome.log / f"rank-{rank}.log").read_text()
        assert sorted(printed.split()) == ["NCCL_IB_HCA=mlx5_3", allocator]


def test_trials_run_side_by_side_and_never_share_a_gpu(address, tmp_path):
    request = request_on(address, f"cluster=h100 cluster.devices=1 job.seed=4 {STAND_IN}")
    found = places(request, tmp_path, worker_groups=4)
    assert len({(place["node"], place["cuda"]) for place in found}) == 4
    assert all(
        place["assigned"] == [place["cuda"]] and place["device_index"] == 0 for place in found
    )


@pytest.mark.parametrize(("device", "platform"), [("h100", "cuda"), ("mi300x", "rocm")])
def test_consecutive_ranks_share_a_node_and_see_each_others_gpus(
    address, tmp_path, device, platform
):
    words = f"cluster={device} cluster.devices=4 cluster.devices_per_node=2 job.seed=4 {STAND_IN}"
    found = places(request_on(address, words), tmp_path, worker_groups=1)
    assert found[0]["node"] == found[1]["node"] != found[2]["node"] == found[3]["node"]
    for place in found:
        assert place[platform] == "0,1"
        assert place["assigned"] == [str(place["device_index"])]


def test_a_worker_group_on_two_nodes_trains_as_one_on_one_node(address, ranks):
    run = make_run(make_problem(devices=4, devices_per_node=2), tp=2, zero=3, micro_batch=2)
    request = request_on(address, "cluster=cpu cluster.devices=4 cluster.devices_per_node=2")
    with warm_pool(request, worker_groups=1) as pool:
        for _ in range(2):  # the second finds a socket of its own
            pool.submit(0, run, timeout_s=120)
            [outcome] = finish(pool)
            assert outcome.status == "ok", outcome.traceback
    assert [step.loss for step in outcome.steps] == [step.loss for step in ranks.train(run).steps]


def test_a_worker_group_that_can_never_be_placed_is_an_error_and_not_a_wait(address):
    request = request_on(address, "cluster=h100 cluster.devices=4")
    with (
        pytest.raises(BadInput, match=r"1 node with 4 GPUs each.*\[2, 2\]"),
        warm_pool(request, worker_groups=1),
    ):
        pass


def node_with(resource):
    import ray

    [node] = [node for node in ray.nodes() if resource in node["Resources"]]
    return node["NodeID"]


@pytest.mark.parametrize(
    ("words", "fast", "slow"),
    [
        (CPU_POOLS, "fast", "slow"),
        ("cluster=2xa100-80gb+2xh100", "h100", "a100-80gb"),
    ],
    ids=["by label and resource", "by accelerator type"],
)
def test_each_rank_runs_on_its_pool(address, tmp_path, words, fast, slow):
    request = request_on(address, f"{words} job.seed=4 {STAND_IN}")
    pools_by_placement = {
        f"{fast}/{slow}": [fast, fast, slow, slow],
        f"{slow}/{fast}": [slow, slow, fast, fast],
        f"{slow}+{fast}/{fast}+{slow}": [slow, fast, fast, slow],
    }
    with warm_pool(request, worker_groups=8) as pool:
        nodes = {fast: node_with("accelerator_type:H100"), slow: node_with("slow")}
        for placement, pools in pools_by_placement.items():
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            folder.mkdir()
            run = request.run(Recipe(pp=2, stage_devices=placement))
            pool.submit(0, replace(run, text=str(folder)), timeout_s=60)
            assert [outcome.status for outcome in finish(pool)] == ["ok"]

            found = [json.loads(file.read_text()) for file in folder.iterdir()]
            by_rank = {place["rank"]: place["node"] for place in found}
            assert by_rank == {rank: nodes[name] for rank, name in enumerate(pools)}
            for place in found:
                assert place["assigned"] in ([], [str(place["device_index"])])


def test_uneven_stages_train_on_their_pools_each_within_its_own_memory(address, ranks):
    sizes = "cluster.pools.fast.devices=1 cluster.pools.slow.devices=1"
    request = request_on(address, f"{CPU_POOLS} {sizes}")
    alike = make_problem(replace(LLAMA, layers=6, hidden=64))
    stages = {"pp": 2, "stage_layers": "5/1"}
    expected = ranks.train(make_run(alike, **stages))
    # The slow pool has the memory for the second stage, but not for the first.
    fast = replace(alike.cluster.one_device, name="fast")
    slow = replace(fast, name="slow", memory_bytes=expected.figures.peak_bytes // 2)
    mixed = replace(alike, cluster=join_pools([fast, slow]))

    with warm_pool(request, worker_groups=1) as pool:
        pool.submit(0, make_run(mixed, **stages, stage_devices="fast/slow"), timeout_s=120)
        [placed_well] = finish(pool)
        pool.submit(1, make_run(mixed, **stages, stage_devices="slow/fast"), timeout_s=120)
        [placed_badly] = finish(pool)

    assert [step.loss for step in placed_well.steps] == [step.loss for step in expected.steps]
    assert placed_badly.status == "oom"


def test_a_sweep_on_pools_resumes_and_writes_a_table_that_reads_back(address, here, quick_mlflow):
    words = [f"ray.address={address}", "model=tiny", *CPU_POOLS.split(), "search.repeats=0"]
    words += ["search.trials=2", "trainer.entry=support.trainers.made_up_steps"]

    result = json.loads(in_process("sweep", "--json", *words).stdout)
    resumed = json.loads(in_process("sweep", "--json", result["out"]).stdout)

    assert [trial["status"] for trial in result["trials"]] == ["ok", "ok"]
    assert resumed["trials"] == result["trials"]
    _, rows = read_run_table(Path(result["out"], "runs.csv"), find_presets())
    assert [row.recipe.to_json() for row in rows] == [trial["recipe"] for trial in result["trials"]]
    assert {row.problem.cluster.label for row in rows} == {"2 x cpu (fast) + 2 x cpu (slow)"}


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("2xh100+2xv100", "lacks the pool v100: .*have pool=fast, accelerator_type:A100"),
        ("4xh100+2xa100-80gb", r"pools\.h100\.devices=4 needs 1 node with 4 GPUs each.*\[2\]"),
        ("1xa100-40gb+1xa100-80gb", "do not tell the pool a100-40gb from the pool a100-80gb"),
    ],
)
def test_a_pool_that_ray_lacks_is_an_error_and_not_a_wait(address, cluster, message):
    request = request_on(address, f"cluster={cluster}")
    with pytest.raises(BadInput, match=message), warm_pool(request, worker_groups=1):
        pass


def test_a_trainer_that_cannot_be_imported_is_named(address):
    request = request_on(address, "cluster=cpu trainer.entry=no_such_module.train")
    with (
        pytest.raises(AutotuneError, match=r"ModuleNotFoundError.*no_such_module"),
        warm_pool(request, worker_groups=1),
    ):
        pass


def test_a_bad_gpu_costs_no_trial_and_is_given_up(address):
    request = request_on(
        address, "cluster=h100 cluster.devices=1 trainer.entry=support.trainers.has_one_bad_gpu"
    )
    notes, statuses = [], []
    with warm_pool(request, worker_groups=4, note=notes.append) as pool:  # each node has a GPU 0
        trials = RetriedTrials(pool, notes.append)
        for _ in range(4):
            numbers = range(len(statuses), len(statuses) + pool.idle_devices)
            for number in numbers:
                trials.submit(number, request.run(Recipe()), timeout_s=120)
            statuses += [list(trials.updates())[-1][1].status for _ in numbers]
        assert pool.idle_devices == 2
    assert set(statuses) == {"ok"}
    assert sum("had 3 infrastructure failures in a row" in note for note in notes) == 2


def wait_for_ranks(folder, ranks):
    end_s = time.monotonic() + 120
    while sum(file.stat().st_size > 0 for file in folder.iterdir()) < ranks:
        assert time.monotonic() < end_s
        time.sleep(0.1)


def test_the_trial_of_a_node_that_leaves_runs_again_on_the_other(tmp_path):
    notes = []
    with two_nodes() as cluster:
        request = request_on(
            cluster.address, f"cluster=h100 cluster.devices=2 job.seed=5 {STAND_IN}"
        )
        with warm_pool(request, worker_groups=2, note=notes.append) as pool:
            trials = RetriedTrials(pool, notes.append)
            run = replace(request.run(Recipe()), text=str(tmp_path))
            for number in (0, 1):
                trials.submit(number, run, timeout_s=300)
            wait_for_ranks(tmp_path, 4)
            [node] = cluster.worker_nodes
            found = [json.loads(file.read_text()) for file in tmp_path.iterdir()]
            its_ranks = [
                psutil.Process(place["pid"]) for place in found if place["node"] == node.node_id
            ]
            cluster.remove_node(node, allow_graceful=False)
            assert len(its_ranks) == 2
            assert still_running(its_ranks) == []  # they outlive their node by a moment
            (tmp_path / "go on").touch()
            outcomes = dict(list(trials.updates())[-1] for _ in range(2))
            for number in (2, 3):  # one of them meets the stranded worker group, if none has yet
                trials.submit(number, run, timeout_s=300)
            outcomes |= dict(list(trials.updates())[-1] for _ in range(2))
            assert (pool.busy, pool.idle_devices) == (False, 2)
    statuses = {number: outcome.status for number, outcome in outcomes.items()}
    assert statuses == dict.fromkeys(range(4), "ok")
    assert "runs again" in notes[0]
    assert "Going on with 1 worker group." in notes[1]


def test_losing_a_node_that_no_other_can_replace_is_an_error_and_no_outcome(tmp_path):
    with two_nodes() as cluster:
        words = f"cluster=h100 cluster.devices=4 cluster.devices_per_node=2 job.seed=5 {STAND_IN}"
        request = request_on(cluster.address, f"{words} ray.start_timeout_s=45")
        with warm_pool(request, worker_groups=1) as pool:
            trials = RetriedTrials(pool, print)
            trials.submit(0, replace(request.run(Recipe()), text=str(tmp_path)), timeout_s=300)
            wait_for_ranks(tmp_path, 4)
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
            with pytest.raises(AutotuneError, match="A node has left the Ray cluster"):
                list(trials.updates())
