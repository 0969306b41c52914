"""Threads and bandwidth tests are sized from the machine."""

import os
from types import SimpleNamespace

import pytest
import torch

from autotune.schema import cgroups
from autotune.schema.units import GIB, MIB
from autotune.trainers.calibration import sizes
from autotune.trainers.offload.optimizer import threads_per_rank

GPU = torch.device("cuda", 0)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "OWN_GROUPS_FILE", tmp_path / "own")
    return tmp_path


def v1_quota(quota_us):
    return {
        "own": "3:cpu,cpuacct:/pod\n",
        "cpu/cpu.cfs_quota_us": quota_us,
        "cpu/cpu.cfs_period_us": "100000",
    }


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 24),
        ({"cpu.max": "max 100000"}, 24),
        ({"cpu.max": "1250000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "20000000 100000"}, 24),
        (
            {
                "own": "0::/job/step\n",
                "job/cpu.max": "800000 100000",
                "job/step/cpu.max": "max 100000",
            },
            2,
        ),
        (v1_quota("2000000"), 5),
        (v1_quota("-1"), 24),
    ],
)
def test_four_ranks_share_the_cores_that_the_quota_allows(cgroup_root, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    write_files(cgroup_root, files)
    assert threads_per_rank(4) == threads


@pytest.mark.parametrize(
    ("files", "left_bytes"),
    [
        ({"memory.max": "max", "memory.stat": "anon 5\n"}, None),
        ({"memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 100\n"}, 600),
        (
            {
                "own": "4:memory:/job\n",
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/job/memory.stat": "rss 1\ntotal_cache 600\ntotal_rss 300\n",
            },
            700,
        ),
    ],
)
def test_cached_files_do_not_count_against_the_memory_limit(cgroup_root, files, left_bytes):
    write_files(cgroup_root, files)
    assert cgroups.memory_left_bytes() == left_bytes


@pytest.mark.parametrize(
    ("hip", "l2_mib", "memory_gib", "sizes_mib"),
    [
        (None, 6, 24, [64, 128]),
        (None, 256, 180, [512, 1024]),
        ("7.1.0", 4, 192, [512, 1024]),  # an MI300X's 256 MiB lie behind its L2
        ("7.1.0", 2, 4, [256, 512]),
    ],
)
def test_a_bandwidth_test_outgrows_the_gpus_cache_and_fits_its_memory(
    monkeypatch, hip, l2_mib, memory_gib, sizes_mib
):
    properties = SimpleNamespace(L2_cache_size=l2_mib * MIB, total_memory=memory_gib * GIB)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert [size / MIB for size in sizes.device_tensor_bytes(GPU)] == sizes_mib


def test_the_hosts_step_outgrows_its_caches(tmp_path, monkeypatch):
    for core, sharers in enumerate(["0-1", "0-1", "2-3", "2-3"]):
        write_files(
            tmp_path / f"cpu{core}/cache/index3", {"size": "196608K\n", "shared_cpu_list": sharers}
        )
    monkeypatch.setattr(sizes, "CPUS_FOLDER", tmp_path)
    assert [sizes.host_tensor_bytes(GPU, ranks) / MIB for ranks in (1, 2, 8)] == [384, 192, 64]
