"""Sweeps with launcher=slurm, on a real Slurm of two nodes that all these tests share."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.observer import Observer
from autotune.search.study import read_study
from autotune.storage.mlflow.tracking import EMBEDDED_STORE
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.sweep import sweep
from support.commands import SMALL, in_process, running
from support.contract import check_contract
from support.slurm import WHAT_SLURM_NEEDS, can_start_slurm, two_node_slurm, wait_until

pytestmark = pytest.mark.heavy

SUPPORT = Path(__file__).parents[2] / "support"
MEGATRON = [
    *("torchrun", "pretrain_gpt.py", "--num-layers", "4", "--hidden-size", "512"),
    *("--num-attention-heads", "8", "--seq-length", "512", "--max-position-embeddings", "512"),
    *("--micro-batch-size", "1", "--global-batch-size", "16", "--vocab-size", "1024", "--bf16"),
]
DAY_S = 24 * 3600
QUEUE = ["launcher=slurm", "launcher.poll_s=0.2", "out=mine"]
MICRO_BATCHES = [
    *("cluster=h100", "cluster.devices_per_node=2", "parallelism=none", "memory=none"),
    *("recipe.micro_batch=1,2,4", "search.trials=3", "search.tolerance=0", "search.repeats=0"),
    "trainer.steps=4",
]
ON_ONE_GPU = [*QUEUE, *MICRO_BATCHES, "cluster.devices=1", "trainer.hang_s=600"]


@pytest.fixture(scope="module")
def cluster():
    if not can_start_slurm():
        pytest.skip(WHAT_SLURM_NEEDS)
    with two_node_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, here, empty_mlflow_store, monkeypatch):
    """Return the idle cluster, with the stand-ins here and a folder `bin` first on the PATH."""
    shutil.copytree(SUPPORT / "stand_ins", here, dirs_exist_ok=True)
    (here / "bin").mkdir()
    EMBEDDED_STORE.parent.mkdir()
    shutil.copy(empty_mlflow_store, EMBEDDED_STORE)
    (here / "torchrun").rename("bin/torchrun")
    monkeypatch.setenv("SLURM_CONF", cluster.variables["SLURM_CONF"])
    monkeypatch.setenv("PATH", f"{here / 'bin'}{os.pathsep}{cluster.variables['PATH']}")
    wait_until(cluster.is_idle)
    yield cluster
    try:
        wait_until(lambda: not cluster.jobs())  # No sweep may leave a job behind.
    finally:
        for job in cluster.jobs():
            cluster.call("scancel", job)


def put_on_path(name, script):
    Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
    Path("bin", name).chmod(0o755)


def starts():
    """Return what the stand-in noted each time that it was started on a node."""
    text = Path("starts").read_text() if Path("starts").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def swept(*settings, command=MEGATRON):
    done = in_process("sweep", "--json", *settings, "--", *command)
    return json.loads(done.stdout), done.stderr


def check_contract_in_the_queue(request, slurm, here):
    def has_started_nothing():
        return not slurm.jobs() and not Path("mine").exists()

    # A job does not pause to be judged, so the one to prune must outlast any delay.
    check_contract(request, here, has_started_nothing, long_run_steps=100_000)


def test_a_two_node_command_is_tuned_with_the_sites_options_though_squeue_often_fails(slurm):
    put_on_path("squeue", f'((RANDOM % 2)) && exec {slurm.bin}/squeue "$@"; exit 1')
    put_on_path("in-container", 'SITE="$SITE, $1" exec "${@:2}"')
    result, progress = swept(
        *QUEUE,
        *MICRO_BATCHES,
        *("cluster.devices=4", "search.repeats=1", "search.finalists=1"),
        "launcher.partition=gpu",
        "launcher.sbatch=--comment='a b; $(touch broken)' --mem=200M",
        "launcher.srun=--cpu-bind=none",
        'launcher.setup=export SITE="set up in ${SLURM_JOB_PARTITION}"',
        "launcher.prefix=in-container 'an image $(touch broken)'",
    )
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * 3
    largest = max(trial["recipe"]["micro_batch"] for trial in result["trials"])
    assert {"key": "--micro-batch-size", "from": 1, "to": largest} in result["edits"]
    assert "torchrun --nproc-per-node 2 --nnodes 2 pretrain_gpt.py" in " ".join(result["command"])
    assert not Path("broken").exists()

    jobs = sorted({start["SLURM_JOB_ID"] for start in starts()})
    assert len(jobs) == 5  # The winner and the baseline are confirmed.
    for job in jobs:
        first, second = (start for start in starts() if start["SLURM_JOB_ID"] == job)
        assert {first["launch"].pop("node-rank"), second["launch"].pop("node-rank")} == {"0", "1"}
        assert first == second
        assert first["launch"]["master-addr"] == "127.0.0.1"
        assert first["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert first["SITE"] == "set up in gpu, an image $(touch broken)"
    assert "Comment=a b; $(touch broken)" in slurm.call("scontrol", "show", "job", jobs[0])

    assert progress.index("GPU-hours: about") < progress.index("trial 0")
    assert progress.index("trial 2: ") < progress.index("trial 0: ok")  # All three were queued.
    assert result["gpu_hours"] == pytest.approx(result["device_s"] / 3600)


@pytest.mark.exhaustive
def test_megatron_without_a_launcher_has_a_rank_for_each_gpu_of_one_node(slurm, monkeypatch):
    monkeypatch.setenv("LAUNCH", "{}")
    command = ["python3", *MEGATRON[1:]]
    result, _ = swept(*ON_ONE_GPU, "cluster.devices=2", "search.trials=1", command=command)
    assert [trial["status"] for trial in result["trials"]] == ["ok"]
    assert len(starts()) == 2


def test_a_template_passes_the_runners_contract_on_the_gpus_that_the_partition_has(slurm, here):
    template = shlex.join([sys.executable, str(SUPPORT / "script.py"), "{recipe}"])
    settings = [*QUEUE, "model=tiny", "search.concurrency=1", f"trainer.command={template}"]
    request = load_request(settings)
    assert (request.problem.cluster.device, request.problem.cluster.devices) == ("h100", 2)
    check_contract_in_the_queue(request, slurm, here)


class Mishaps(Observer):
    """This has the first job wait for a day and be preempted, and takes a node from the second."""

    def __init__(self, slurm, monkeypatch):
        self.slurm, self.monkeypatch = slurm, monkeypatch
        self.news, self.notes, self.struck = [], [], []

    def note(self, message):
        self.notes.append(message)

    def job_changed(self, number, message):
        self.news.append(message)
        if "PartitionDown" in message and not self.struck:
            monotonic = time.monotonic
            self.monkeypatch.setattr(time, "monotonic", lambda: monotonic() + DAY_S)
            self.slurm.call("scontrol", "update", "partition=closed", "state=up")

    def step_finished(self, number, step):
        job = starts()[-1]["SLURM_JOB_ID"]
        if job in self.struck:
            return
        self.struck.append(job)
        if len(self.struck) == 1:
            self.slurm.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
        elif len(self.struck) == 2:
            self.slurm.call("scontrol", "update", "node=n2", "state=down", "reason=test")
            self.slurm.call("scontrol", "update", "node=n2", "state=resume")
        else:
            Path("hold").unlink(missing_ok=True)


def test_the_wait_in_the_queue_costs_nothing_and_preemption_and_node_failure_are_retried(
    slurm, monkeypatch
):
    Path("hold").touch()
    observer = Mishaps(slurm, monkeypatch)
    settings = [*ON_ONE_GPU, "cluster.devices=4", "search.trials=2", "launcher.partition=closed"]
    settings += ["search.concurrency=1", "search.time_s=7200", "search.gpu_hours=10"]
    try:
        result = sweep(load_sweep_request(settings, MEGATRON, None, observer), observer)
    finally:
        slurm.call("scontrol", "update", "partition=closed", "state=down")
    assert [trial.outcome.status for trial in result.trials] == ["ok"] * 2
    assert result.trials[0].outcome.log == "trials/00-3/log.txt"
    assert any("waits in the queue (PartitionDown)" in news for news in observer.news)
    first, second = (note for note in observer.notes if "runs again" in note)
    assert f"job {observer.struck[0]} was preempted" in first
    assert f"job {observer.struck[1]} lost a node" in second
    assert result.lost_device_s > 0
    assert result.gpu_hours < 10


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["launcher.partition=nowhere"], "invalid partition specified: nowhere"),
        (["launcher.partition=small", "cluster.devices=4"], "can never start: PartitionNodeLimit"),
        pytest.param(
            ["launcher.partition=small"], "Set launcher.time_limit_s", marks=pytest.mark.exhaustive
        ),
        (["launcher.setup=module load cuda"], "module: command not found"),
        pytest.param(
            ["launcher.container_image=nemo.sqsh"],
            "before its command began",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_job_that_can_never_run_is_an_error_and_no_tried_recipe(slurm, settings, words):
    done = in_process("sweep", *ON_ONE_GPU, *settings, "--", *MEGATRON, status=2)
    assert words in done.stderr
    assert json.loads(Path("mine/result.json").read_text())["trials"] == []
    assert not starts()
    if "time_limit_s" in words:
        result, _ = swept(*ON_ONE_GPU, *settings, "launcher.time_limit_s=300", "search.trials=1")
        assert [trial["status"] for trial in result["trials"]] == ["ok"]


@pytest.mark.parametrize(
    ("vague_polls", "patience_s", "words"),
    [(5, DAY_S, "can never start: PartitionTimeLimit"), (10**6, 0, "PartitionConfig. It asks")],
)
def test_a_slow_scheduler_is_given_time_to_name_the_limit(
    slurm, monkeypatch, vague_polls, patience_s, words
):
    monkeypatch.setattr("autotune.tuning.runners.slurm.queue.SCHEDULER_PASS_S", patience_s)
    put_on_path(
        "squeue",
        f"echo >>polls; (( $(wc -l <polls) <= {vague_polls} )) && edit=s/TimeLimit/Config/\n"
        f'{slurm.bin}/squeue "$@" | sed "$edit"',
    )
    settings = [*ON_ONE_GPU, "launcher.partition=small"]
    done = in_process("sweep", *settings, "--", *MEGATRON, status=2)
    error = done.stderr.partition("error:")[2]
    assert words in error
    assert "launcher.time_limit_s" in error


def test_ctrl_c_cancels_our_jobs_whether_they_run_or_wait_and_no_others(slurm):
    Path("hold").touch()
    other = slurm.submit("--job-name=autotune-other", "--gres=gpu:2", "--wrap=sleep 600")
    with running("sweep", "--json", *ON_ONE_GPU, "--", *MEGATRON) as driver:
        wait_until(lambda: len(starts()) == 2 and len(slurm.jobs("PENDING")) == 1)
        driver.send_signal(signal.SIGINT)
        stdout, stderr = driver.communicate()
    assert driver.returncode == 130, stderr
    wait_until(lambda: slurm.jobs() == [other])
    assert slurm.jobs("RUNNING") == [other]
    slurm.call("scancel", other)
    result = json.loads(stdout)
    assert (result["trials"], len(starts())) == ([], 2)
    assert result["gpu_hours"] == result["gpu_hours_lost"] > 0


def test_a_killed_driver_finds_its_jobs_again_even_one_whose_id_it_never_learned(slurm):
    # One job ends while there is no driver, one begins then, and one waits until there is one.
    put_on_path(
        "sbatch",
        f'echo >>submitted; count=$(wc -l <submitted); [ "$count" = 1 ] || hold=--hold\n'
        f'{slurm.bin}/sbatch $hold "$@"; [ "$count" != 3 ] || kill -KILL $PPID',
    )
    with running("sweep", *ON_ONE_GPU, "--", *MEGATRON) as driver:
        assert driver.wait() == -signal.SIGKILL
    assert json.loads(Path("mine/trials/02/job.json").read_text())["id"] is None
    wait_until(lambda: starts() and len(slurm.jobs()) == 2)
    Path("hold").touch()
    runs_meanwhile, waits = sorted(slurm.jobs(), key=int)
    slurm.call("scontrol", "release", runs_meanwhile)
    wait_until(lambda: len(starts()) == 2)

    class Releases(Observer):
        def job_changed(self, number, message):
            if f"job {waits} waits" in message and Path("hold").exists():
                Path("hold").unlink()
                slurm.call("scontrol", "release", waits)

    result = sweep(load_sweep_request(["mine"], None, None, Observer()), Releases())
    assert [trial.outcome.status for trial in result.trials] == ["ok"] * 3
    assert {trial.outcome.log for trial in result.trials} == {
        f"trials/0{number}/log.txt" for number in range(3)
    }
    assert len(starts()) == len(Path("submitted").read_text()) == 3
    again = json.loads(in_process("sweep", "mine", "--json").stdout)
    assert (len(again["trials"]), len(starts())) == (3, 3)
    assert again["gpu_hours"] == pytest.approx(result.gpu_hours)


def test_a_job_is_submitted_once_whether_sbatch_lost_its_request_or_only_its_answer(slurm):
    put_on_path(
        "sbatch",
        f'echo >>calls; count=$(wc -l <calls); [ "$count" = 1 ] || {slurm.bin}/sbatch "$@" >ids\n'
        'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
    )
    result, _ = swept(*ON_ONE_GPU, "search.trials=1")
    assert [trial["status"] for trial in result["trials"]] == ["ok"]
    assert (len(Path("calls").read_text()), len(starts())) == (2, 1)


def test_the_built_in_trainer_trains_on_two_nodes_under_a_real_torchrun(slurm, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = in_process(
        *("sweep", "--json", *SMALL, *QUEUE, "cluster.devices=2", "cluster.devices_per_node=1"),
        *("cluster.memory=1GiB", "search.trials=1", "search.repeats=0", "recipe.precision=fp32"),
    )
    [trial] = json.loads(done.stdout)["trials"]
    assert (trial["status"], trial["time_evidence"]) == ("ok", "measured")
    [stored], _ = read_study(Path("mine/study.db"))
    assert stored.outcome.steps[0].loss == pytest.approx(6.24, abs=0.1)  # ln of 512 tokens


@pytest.mark.exhaustive
def test_the_built_in_trainer_passes_the_runners_contract(slurm, here):
    request = load_request(
        [
            *(*SMALL, *QUEUE, "cluster.devices=1", "cluster.memory=1GiB", "search.concurrency=1"),
            "recipe.precision=fp32",
        ]
    )
    check_contract_in_the_queue(request, slurm, here)


def test_a_hooked_script_has_its_first_run_and_its_trials_in_the_queue(slurm):
    shutil.copy(SUPPORT / "fine_tuning/project/loop.py", "loop.py")
    settings = [*QUEUE, "cluster=cpu", "cluster.devices=1", "cluster.memory=2GiB"]
    settings += ["trainer.steps=4", "recipe.extra.prefetch=false,true", "search.repeats=0"]
    command = [sys.executable, "loop.py", "--batch", "4"]
    load_sweep_request(settings, command, None, Observer())  # This driver gets no further.
    first_job = Path("mine/first-run/job.json").read_text()
    result, _ = swept(*settings, command=command)
    assert Path("mine/first-run/job.json").read_text() == first_job
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * 2
    assert [path.parent.name for path in sorted(Path("mine").rglob("job.json"))] == [
        "first-run",
        "01",
    ]
    assert not Path("latest.pt").exists()


@pytest.mark.exhaustive
def test_a_job_stops_a_script_that_the_hook_cannot_enter(slurm):
    Path("slow.py").write_text("import time, torch\ntime.sleep(3600)\n")
    settings = [*QUEUE, "cluster=cpu", "cluster.devices=1", "cluster.memory=2GiB"]
    done = in_process("sweep", *settings, "--", sys.executable, "-I", "slow.py", status=1)
    assert "It cannot be hooked: one of its Pythons has torch, and no hook." in done.stderr
