"""What a command tunes when it names no model and no cluster."""

import json
import os
from unittest import mock

import pytest

import autotune
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.machine import host
from autotune.inputs.machine.gpus import Gpu
from autotune.inputs.machine.host import Node
from autotune.schema.units import GIB, MIB
from autotune.storage.files import write_yaml
from autotune.tuning.dry_run import dry_run
from autotune.tuning.runners.ray.connection import prepare_environment
from support.commands import in_process
from support.machines import H100 as H100_PROPERTIES
from support.machines import write_nvidia_smi, write_torch

H100 = Gpu("NVIDIA H100 80GB HBM3", "cuda", 79 * GIB, True, (9, 0))
T4 = Gpu("Tesla T4", "cuda", 15 * GIB, False, (7, 5))
RTX_4060 = Gpu("NVIDIA GeForce RTX 4060", "cuda", 8 * GIB, True, (8, 9))
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", "cuda", 24 * GIB, True, (8, 9))
MI355X = Gpu("AMD Radeon Graphics", "rocm", 288 * GIB, True, architecture="gfx950")


@pytest.fixture
def with_gpus(monkeypatch):
    return lambda *gpus: monkeypatch.setattr(host, "gpus", lambda: gpus)


def load(words="", **options):
    return load_request(words.split(), for_sweep=True, **options)


@pytest.mark.parametrize(
    ("gpus", "model"),
    [
        ([RTX_4060], "smollm2-135m"),
        ([T4] * 4, "smollm2-135m"),
        ([RTX_4090], "qwen3-0.6b"),
        ([H100], "llama3.2-1b"),
        ([H100] * 2, "instella-3b"),
        ([H100] * 8, "llama3-8b"),
        ([MI355X], "llama3-8b"),
    ],
)
def test_a_bare_sweep_gives_the_gpus_a_model_with_real_choices_and_short_trials(
    here, with_gpus, gpus, model
):
    with_gpus(*gpus)
    request = load()
    assert (request.problem.model.name, request.problem.cluster.devices) == (model, len(gpus))
    assert f"model={model}" in request.notes[0]
    expected = dry_run(request)
    assert expected.recipes >= 24
    assert expected.minutes < 8
    assert all(
        candidate.prediction.peak_bytes < gpus[0].memory_bytes for candidate, _ in expected.first
    )


def test_other_settings_apply_to_the_gpu_demo(with_gpus):
    with_gpus(*[H100] * 8)
    assert load("precision=fp8").axes["precision"] == ("bf16", "fp8")
    request = load("cluster.devices=1 cluster.memory=20GiB job.seq_len=512 search.trials=3")
    assert request.problem.model.name == "qwen3-0.6b"
    assert (request.problem.job.seq_len, request.search.trials) == (512, 3)
    assert load("model.layers=2").problem.model.name == "tiny"


def test_calibrated_rates_do_not_change_the_model(here, with_gpus, monkeypatch):
    with_gpus(T4)
    before = load()
    monkeypatch.setattr(
        "autotune.inputs.config.assemble.read_cached_rates", lambda _: {"bf16_tflops": 900}
    )
    assert load().problem.model == before.problem.model
    assert before.awaits_calibration


def test_cluster_cpu_is_the_demo_that_a_machine_without_a_gpu_gets(with_gpus):
    with_gpus()
    demo = load("search.trials=3")
    assert (demo.problem.cluster.memory_bytes, demo.problem.job.seq_len) == (96 * MIB, 64)
    assert demo.notes == ()
    with_gpus(H100)
    assert load("cluster=cpu search.trials=3") == demo
    for own in ("job.seq_len=4096", "recipe.micro_batch=8"):
        assert load(f"cluster=cpu {own}").problem.cluster.memory_bytes > 96 * MIB


@pytest.mark.parametrize("began_as", ["cluster=cpu", "cluster=cpu model=tiny"])
def test_a_sweep_of_cluster_cpu_resumes_as_it_began(here, began_as):
    stored = load(f"{began_as} out=mine")
    (here / "mine").mkdir()
    write_yaml(here / "mine/config.yaml", to_config(stored))
    assert load("cluster=cpu out=mine") == stored


def test_python_and_the_command_line_pose_the_same_problem(here, with_gpus):
    with_gpus(H100, H100)
    for words in ([], ["cluster=cpu"]):
        with mock.patch("autotune.tuning.sweep.sweep", lambda request, *_: request):
            request = autotune.sweep(*words)
        assert to_config(request) == json.loads(in_process("config", *words, "--json").stdout)


def test_a_head_without_a_gpu_takes_a_node_of_its_ray_cluster(with_gpus):
    with_gpus()
    find = mock.Mock(return_value=(Node(gpus=(H100,) * 8, host_memory_bytes=900 * GIB), 2))
    request = load("ray.address=auto", find_ray_node=find)
    cluster = request.problem.cluster
    assert (request.problem.model.name, cluster.label) == ("llama3-8b", "8 x h100")
    assert (cluster.host_memory_bytes, find.call_count) == (900 * GIB, 1)
    spanning = load("ray.address=auto model=gpt2 cluster.devices=16", find_ray_node=find)
    assert spanning.problem.cluster.nodes == 2
    assert load("ray.address=auto cluster=cpu", find_ray_node=None).notes == ()
    assert "has no GPU" in load("ray.address=auto", find_ray_node=lambda _: None).notes[0]
    assert "only sweep, train and calibrate ask Ray" in load("ray.address=auto").notes[0]


@pytest.mark.heavy
def test_a_real_ray_cluster_is_asked_for_its_gpus(here, tmp_path, with_gpus):
    """Its GPUs are logical. Only its workers see the fake driver and the fake torch."""
    with_gpus()
    write_nvidia_smi(tmp_path, H100.name, "580.65.06", "9.0")
    write_torch(tmp_path, cuda="13.0", gpus=[H100_PROPERTIES])
    prepare_environment(None)
    from ray._private.node import Node as RayNode
    from ray.cluster_utils import Cluster

    options = {"resources": {"TPU": 0}, "include_dashboard": False, "object_store_memory": 2**27}
    cluster = Cluster()
    try:
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
        with mock.patch.object(RayNode, "start_api_server"):
            cluster.add_node(num_cpus=0, num_gpus=0, **options)
            with mock.patch.dict(os.environ, environment):
                cluster.add_node(num_cpus=2, num_gpus=2, **options)
        done = in_process("sweep", f"ray.address={cluster.address}", "--dry-run", "--json")
    finally:
        cluster.shutdown()
    assert "1 node of 2 x h100" in done.stderr
    assert "model=instella-3b" in done.stderr
    assert json.loads(done.stdout)["recipes"] > 100
