"""What a job asks for, how it starts a command and how its files are read. None needs Slurm."""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.schema.errors import BadInput
from autotune.schema.launcher import LauncherSettings
from autotune.schema.observer import Observer
from autotune.schema.template import Command
from autotune.storage.files import write_yaml
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.runners.slurm.client import Listing, check_installed
from autotune.tuning.runners.slurm.job import Job
from autotune.tuning.runners.slurm.records import JobRecord, Subject, records_in, write_record
from autotune.tuning.runners.slurm.script import batch_script, marks_of, sbatch_options
from autotune.tuning.runners.slurm.tasks import task_script, tasks_of
from support.requests import request_of

SLURM = LauncherSettings(kind="slurm")
NASTY = "a 'b' \"c\" $(touch broken) `touch broken`; \\ %j\n#SBATCH --nodes=9"
MEGATRON = (
    "pretrain_gpt.py --num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 "
    "--micro-batch-size 1 --global-batch-size 64 --vocab-size 1024"
)


def h100s(devices):
    return request_of(f"model=tiny cluster=h100 cluster.devices={devices}").problem.cluster


def started_on_node_1(line, *more_words, environment=None):
    """Run a task's script with a program that prints what it is given, and return that."""
    command = Command((*shlex.split(line), *more_words), environment or {})
    program = Path(command.words[0])
    program.write_text('#!/bin/bash\nprintf "%s\\0" "$@" "rank=$RANK" "path=$PYTHONPATH"\n')
    program.chmod(0o755)
    cluster = h100s(16)
    script = task_script(command, tasks_of(command, SLURM, cluster), cluster, 20001, Path("began"))
    variables = {"SLURM_NODEID": "1", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
    variables |= {"MASTER_ADDR": "n1", "PYTHONPATH": "site", "PATH": f".:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "torchrun --standalone --node_rank=0 --rdzv_endpoint=old:0 --nproc_per_node=8 -m a",
            "--nproc_per_node=8 --nnodes 2 --node-rank 1 --master-addr n1 --master_port 20001 -m a "
            "rank=",
        ),
        (
            "accelerate launch --machine_rank=0 a.py",
            "launch --num_machines 2 --num_processes 16 --machine_rank 1 --main_process_ip n1 "
            "--rdzv_backend static --main_process_port 20001 a.py rank=",
        ),
        ("python a.py", "a.py rank=9"),
    ],
)
def test_each_node_gets_the_jobs_rendezvous_and_its_own_rank(line, expected, here):
    assert started_on_node_1(line)[:-1] == expected.split()


def test_the_users_words_stay_text_and_the_sites_python_path_is_kept(here):
    words = started_on_node_1("python a.py", NASTY, environment={"PYTHONPATH": NASTY})
    assert words == ["a.py", NASTY, "rank=9", f"path={NASTY}:site"]
    assert not Path("broken").exists()


def test_a_script_that_calls_srun_is_started_once(here):
    Path("train.sh").write_text("# no srun here\ntorchrun a.py\n")
    assert tasks_of(Command(("bash", "train.sh"), {}), SLURM, h100s(16)) == "node"
    Path("train.sh").write_text("srun torchrun a.py\n")
    assert tasks_of(Command(("bash", "train.sh"), {}), SLURM, h100s(16)) == "once"


@pytest.mark.parametrize(
    ("line", "devices", "expected"),
    [
        (f"python {MEGATRON}", 8, "device"),
        (f"env A=1 python {MEGATRON}", 16, "device"),
        ("python starts_its_own_ranks.py", 8, "node"),
    ],
)
def test_plain_python_gets_a_task_for_each_rank_that_it_does_not_start(line, devices, expected):
    assert tasks_of(Command(tuple(line.split()), {}), SLURM, h100s(devices)) == expected


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("torchrun a.py", {"sbatch": "--ntasks-per-node=8"}, "is started on each node"),
        ("torchrun a.py", {"srun": "-n16"}, "launcher.srun has -n"),
        ("torchrun a.py", {"srun": "--output=mine.log"}, "kept in its trial's folder"),
        (f"srun python {MEGATRON}", {}, "leave srun out"),
        ("bash train.sh", {}, "Add launcher.sbatch=--ntasks-per-node=8"),
    ],
)
def test_a_job_with_the_wrong_ranks_or_no_log_is_refused(line, settings, message, here):
    Path("train.sh").write_text("#!/bin/bash\n#SBATCH --ntasks-per-node 8\nsrun python a.py\n")
    with pytest.raises(BadInput, match=message):
        tasks_of(Command(tuple(line.split()), {}), replace(SLURM, **settings), h100s(16))


def test_a_script_that_calls_srun_gets_the_tasks_that_the_user_asks_for():
    settings = replace(SLURM, sbatch="--ntasks-per-node=4")
    options = sbatch_options(settings, h100s(4), "once", name="a", folder=Path(), timeout_s=600)
    expected = "--nodes=1 --gres=gpu:4 --cpus-per-gpu=4 --time=11 --ntasks-per-node=4"
    assert " ".join(options).startswith(expected)


@pytest.fixture
def site(here, monkeypatch):
    """Put programs on the PATH that all list a default partition of A100s, and one of H100s."""
    for program in map(Path, ("sinfo", "sbatch", "squeue", "scancel")):
        program.write_text("#!/bin/sh\necho 'old*|gpu:a100-80gb:4'; echo 'new|gpu:h100:8'\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(here))


@pytest.mark.parametrize(
    ("variable", "settings", "device"),
    [
        ("", [], "a100-80gb"),
        ("new", [], "h100"),
        ("new", ["launcher.partition=old"], "a100-80gb"),
        ("", ["launcher.sbatch=--mem=1G -p new"], "h100"),
    ],
)
def test_the_gpus_are_those_of_the_partition_that_sbatch_will_choose(
    variable, settings, device, site, monkeypatch
):
    monkeypatch.setenv("SBATCH_PARTITION", variable)
    request = load_request(["model=tiny", "launcher=slurm", *settings])
    assert request.problem.cluster.device == device


def test_no_job_goes_to_a_cluster_where_it_could_not_be_cancelled(site, monkeypatch):
    check_installed()
    monkeypatch.setenv("SBATCH_CLUSTERS", "other")
    with pytest.raises(BadInput, match="SBATCH_CLUSTERS=other"):
        check_installed()


def test_pyxis_gets_the_image_and_mounts_of_this_folder_and_the_sweeps(here):
    settings = replace(SLURM, container_image="my image.sqsh", container_mounts="/data:/data")
    script = batch_script(settings, "node", "name", Path("/out/trials/00"), Path("/out"))
    srun = shlex.split(script[script.index("srun ") :])
    assert "--container-image=my image.sqsh" in srun
    assert f"--container-mounts={here}:{here},/out:/out,/data:/data" in srun


@pytest.mark.parametrize(
    ("devices", "settings", "expected"),
    [
        (2, {}, "--gres=gpu:2 --cpus-per-task=8 --time=11"),
        (16, {"time_limit_s": 300}, "--gres=gpu:8 --exclusive --mem=0 --time=5"),
        (8, {"exclusive": False, "sbatch": "-G8 -c96"}, "--time=11 -G8 -c96"),
    ],
)
def test_a_job_asks_for_what_the_users_own_options_do_not(devices, settings, expected):
    options = sbatch_options(
        replace(SLURM, **settings), h100s(devices), "node", name="a", folder=Path(), timeout_s=600
    )
    assert " ".join(options[2 : options.index("--job-name=a")]) == expected


@pytest.mark.parametrize(
    ("launcher", "settings", "devices", "nodes"),
    [
        ("torchrun", [], 8, 1),
        ("torchrun", ["cluster.devices=32"], 32, 4),
        ("torchrun --nproc-per-node 4", ["cluster.devices=16"], 16, 4),
        ("torchrun --nproc-per-node 4", [], 4, 1),
        ("torchrun --nnodes 2", [], 16, 2),
        ("torchrun --nnodes 4", ["cluster.devices=16"], 16, 4),
    ],
)
def test_the_command_and_the_cluster_size_the_job_together(
    launcher, settings, devices, nodes, here
):
    words = ["launcher=slurm", "cluster=h100", *settings]
    command = f"{launcher} {MEGATRON}".split()
    cluster = load_sweep_request(words, command, None, Observer(), may_run=False).problem.cluster
    assert (cluster.devices, cluster.nodes) == (devices, nodes)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster=h100 launcher.partition=gpu", "launcher.partition needs launcher=slurm"),
        ("cluster=h100 launcher=slurm launcher.sbatch=-N4", "nodes follow from cluster.devices"),
        ("cluster=h100 launcher=slurm launcher.setup=HF_TOKEN=abcdef", "Export a secret"),
        ("cluster=h100 launcher=slurm trainer=slice", "runs full trials"),
        ("cluster=8xh100+8xa100-80gb launcher=slurm", "nodes of one kind"),
        ("cluster=cpu launcher=slurm", "needs cluster.memory"),
        ("launcher=slurm", "this machine cannot stand for the cluster"),
    ],
)
def test_settings_that_no_job_could_follow_are_refused(words, message, here, monkeypatch):
    monkeypatch.setenv("PATH", str(here))  # which has no sinfo
    with pytest.raises(BadInput, match=message):
        load_request(["model=tiny", *words.split()])


def test_the_sites_settings_survive_in_a_saved_config(here):
    request = load_request(
        ["model=tiny", "cluster=h100", "launcher=slurm", "launcher.setup=${A},b"]
    )
    write_yaml(here / "saved.yaml", to_config(request))
    assert load_request(["saved.yaml"]).launcher == replace(SLURM, setup="${A},b")


@pytest.fixture
def job(tmp_path):
    record = JobRecord(
        name="a",
        id="7",
        sweep=str(tmp_path / "mine"),
        subject=Subject(),
        command="",
        sbatch_options=(),
        devices=8,
        timeout_s=600,
    )
    folder = tmp_path / "mine/trials/00"
    folder.mkdir(parents=True)
    return Job(folder, record, lag_s=600)


def test_a_copy_of_a_sweeps_folder_leaves_the_originals_jobs_alone(job, tmp_path):
    write_record(job.folder, job.record)
    copy = shutil.copytree(tmp_path / "mine", tmp_path / "copy")
    (tmp_path / "link").symlink_to("mine")
    assert not list(records_in(copy))
    assert [record for _, record in records_in(tmp_path / "link")] == [job.record]
    shutil.rmtree(tmp_path / "mine")  # Now the folder has only moved.
    assert [record for _, record in records_in(copy)] == [job.record]


def test_a_job_that_squeue_missed_at_first_has_not_ended(job):
    job.take_listing(None)
    job.take_listing(Listing(name="a", id="7", state="PENDING", used_s=0, reason="Priority"))
    assert not job.has_ended


def test_a_job_that_slurm_has_forgotten_is_over_once_its_files_have_all_arrived(job):
    marks = marks_of(job.folder, "a")
    late_files = [
        (marks.started, "7 1000.0\n"),
        (marks.ended, "0 1030.5 yes\n10 log.txt\n"),
        (job.folder / "log.txt", "half"),
        (job.folder / "log.txt", "half, all\n"),
    ]
    job.take_listing(None)
    for path, text in late_files:
        assert not job.has_exited()
        path.write_text(text)
        job.read_marks()
    assert job.has_exited()
    assert (job.stop(), job.running_s, job.interruption) == (0, 30.5, "")


def test_a_job_that_ends_and_never_writes_to_its_folder_shows_that_it_is_not_shared(job):
    job.take_listing(Listing(name="a", id="7", state="FAILED", used_s=1, reason="None"))
    assert "Choose out= on a shared file system" in job.why_command_never_began()
