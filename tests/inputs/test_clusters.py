"""`cluster=local`, cluster files, and how many trials this machine can run at once."""

import pytest
import torch

from autotune.inputs.config.request import load_request
from autotune.inputs.machine import host
from autotune.inputs.machine.gpus import Gpu
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB
from autotune.tuning.runners.devices import worker_group_limit

H100 = Gpu("NVIDIA H100 80GB HBM3", "cuda", 79 * GIB, bf16=True)
T4 = Gpu("Tesla T4", "cuda", 15 * GIB, bf16=False)


@pytest.fixture
def with_gpus(monkeypatch):
    return lambda *gpus: monkeypatch.setattr(host, "gpus", lambda: gpus)


def load(words):
    return load_request(["model=tiny", *words.split()])


def test_the_probe_sees_what_torch_sees():
    assert len(host.probe_gpus()) == torch.cuda.device_count()


def test_without_a_gpu_local_is_the_cpu(with_gpus):
    with_gpus()
    assert load("cluster=local").problem.cluster == load("cluster=cpu").problem.cluster


def test_a_known_gpu_gets_the_catalogue_rates_and_its_own_memory(with_gpus):
    with_gpus(H100, H100, H100, H100)
    cluster = load("cluster=local").problem.cluster
    assert (cluster.device, cluster.devices) == ("h100", 4)
    assert (cluster.memory_bytes, cluster.bf16_tflops) == (79 * GIB, 989)
    assert worker_group_limit(load("cluster.devices=2")) == 2
    assert worker_group_limit(load("cluster.devices=1 search.concurrency=3")) == 3


def test_an_unknown_gpu_has_no_peak_and_its_own_formats(with_gpus):
    with_gpus(Gpu("Tesla P40", "cuda", 24 * GIB, bf16=False))
    request = load("cluster=local")
    cluster = request.problem.cluster
    assert (cluster.device, cluster.bf16_tflops) == ("tesla-p40", None)
    assert request.axes["precision"] == ("fp32",)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GeForce RTX 4060 Ti", "nvidia-geforce-rtx-4060-ti"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GB200", "gb200"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_a_sibling_part_is_not_taken_for_the_catalogue_one(name, device):
    assert Gpu(name, "cuda", GIB, bf16=True).device == device


def test_mixed_gpus_are_refused(with_gpus):
    with_gpus(H100, T4)
    with pytest.raises(BadInput, match="several kinds"):
        load("cluster=local")


@pytest.mark.parametrize("gpus", [(), (H100,), (T4, T4)])
def test_trials_never_run_on_other_devices_than_those_named(with_gpus, gpus):
    with_gpus(*gpus)
    with pytest.raises(BadInput, match=r"cluster.devices=2 of cluster.device=h100"):
        worker_group_limit(load("cluster=h100 cluster.devices=2"))


def test_a_cluster_file_is_completed_from_the_catalogue(here):
    (here / "ours.yaml").write_text("device: H100\ndevices: 32\nnic_gbps_per_node: 800\n")
    cluster = load("cluster=ours.yaml").problem.cluster
    assert (cluster.nodes, cluster.nic_gbps_per_node, cluster.bf16_tflops) == (4, 800, 989)
    (here / "ours.yaml").write_text("device: h10\ndevices: 32\n")
    with pytest.raises(BadInput, match="Did you mean h100"):
        load("cluster=ours.yaml")


def test_a_cpu_limit_beyond_the_machine_is_lowered_with_a_note():
    request = load("cluster=cpu cluster.memory=900TiB")
    assert request.problem.cluster.memory_bytes == host.cpu_memory_per_rank_bytes(2)
    assert "more than this machine can give" in request.notes[0]


def test_more_cpu_ranks_than_the_machine_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(host, "_rank_budget_bytes", lambda: 8 * GIB)
    with pytest.raises(BadInput, match="has the memory for 16"):
        worker_group_limit(load("cluster=cpu cluster.devices=128"))


def test_cpu_trials_run_side_by_side_only_with_cores_and_memory_to_spare(monkeypatch):
    monkeypatch.setattr(host, "cpu_cores", lambda: 7)
    monkeypatch.setattr(host, "_rank_budget_bytes", lambda: 32 * GIB)
    assert worker_group_limit(load("cluster=cpu cluster.memory=1GiB")) == 3
    assert worker_group_limit(load("cluster=cpu")) == 1
