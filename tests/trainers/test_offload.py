"""Offloaded tensors leave the device, keep to the host's limits, and leave nothing behind."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch

from autotune.schema.cluster import HostTier
from autotune.schema.units import MIB
from autotune.trainers.offload import host
from support.parity import curve, parity_problem, with_cluster
from support.problems import LLAMA, make_problem, make_run
from support.ranks import live_parameters, mapped_files, offloaded_bytes

WIDE = replace(LLAMA, layers=8, hidden=128, head_dim=16, ffn_hidden=384)
STATE_BYTES = 16 * WIDE.parameters


def train(ranks, *, cluster=None, **recipe):
    changes = {"disk_bytes": 2**30, **(cluster or {})}
    problem = with_cluster(make_problem(WIDE, devices=1), **changes)
    return ranks.train(make_run(problem, steps=3, **recipe))


@pytest.mark.heavy
def test_each_tier_takes_its_part_out_of_the_devices_peak(ranks):
    none, optimizer, parameters, disk = (
        train(ranks, offload=offload).figures
        for offload in ("none", "optimizer", "parameters", "disk")
    )
    assert (none.host_bytes, none.disk_bytes, parameters.disk_bytes) == (0, 0, 0)
    assert none.peak_bytes > STATE_BYTES
    assert STATE_BYTES / 4 < optimizer.peak_bytes < STATE_BYTES / 3
    assert disk.peak_bytes == parameters.peak_bytes < STATE_BYTES / 8
    assert STATE_BYTES < parameters.host_bytes < 1.05 * STATE_BYTES
    assert disk.disk_bytes == STATE_BYTES
    assert disk.host_bytes < 0.05 * STATE_BYTES


def test_offloaded_activations_leave_the_device_but_for_two_layers(ranks):
    kept = train(ranks, offload="optimizer", micro_batch=8).figures
    moved = train(ranks, offload="activations+optimizer", micro_batch=8).figures
    moved_bytes = moved.host_bytes - STATE_BYTES
    assert kept.peak_bytes - moved.peak_bytes == pytest.approx(6 / 7 * moved_bytes, rel=0.1)


@pytest.mark.parametrize(("offload", "limit"), [("parameters", "host_memory"), ("disk", "disk")])
def test_a_full_tier_is_out_of_memory_and_is_emptied(ranks, tmp_path, offload, limit):
    outcome = train(
        ranks,
        offload=offload,
        cluster={f"{limit}_bytes": STATE_BYTES // 2, "disk_path": str(tmp_path)},
    )
    assert (outcome.status, outcome.of_host) == ("oom", True)
    assert f"cluster.{limit}" in outcome.message
    assert ranks.call(offloaded_bytes) == 0


@pytest.mark.parametrize("offload", ["none", "activations+optimizer"])
def test_a_warm_worker_keeps_nothing_of_a_run_that_hooked_its_gradients(ranks, offload):
    problem = make_problem(devices=1, grad_clip=None)
    before = ranks.call(live_parameters)
    run = make_run(problem, micro_batch=8, optimizer_in_backward=True, offload=offload)
    assert ranks.train(run).status == "ok"
    assert ranks.call(live_parameters) <= before


def test_pinned_pieces_waste_little_when_each_is_rounded_to_a_power_of_two():
    for size_bytes in (1024, 8960 * 4096, 2**20 + 1, 2**20 - 1):
        sizes = [len(piece) for piece in host.Host(make_problem().cluster).in_pieces(size_bytes)]
        assert sum(sizes) == size_bytes
        assert sum(1 << (size - 1).bit_length() for size in sizes) <= 1.125 * size_bytes


def test_locked_memory_is_registered_at_its_size_for_as_long_as_it_lives(monkeypatch):
    runtime = Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    gpu_host = host.Host(make_problem(platform="cuda").cluster)
    view = gpu_host.locked(3000, torch.bfloat16).fill_(1)[:10]
    address = view.data_ptr()
    assert runtime.mock_calls == [call.cudaHostRegister(address, 6000, 0)]
    del view
    assert runtime.mock_calls[1:] == [call.cudaHostUnregister(address)]


@pytest.mark.heavy
def test_a_further_tier_adds_its_capacity(ranks):
    tiers = (HostTier(name="cxl", capacity_bytes=STATE_BYTES, gb_per_s=30),)
    outcome = train(
        ranks,
        offload="parameters",
        cluster={"host_memory_bytes": STATE_BYTES // 2, "host_tiers": tiers},
    )
    assert outcome.status == "ok"


def test_a_machine_with_less_than_its_config_says_is_not_exhausted(monkeypatch):
    monkeypatch.setattr(host, "_available_bytes", lambda: host.SPARE_BYTES + 10 * MIB)
    memory = host.Host(make_problem(devices=1).cluster)
    memory.in_memory(MIB, torch.float32)
    with pytest.raises(torch.OutOfMemoryError, match="This machine has only"):
        memory.in_memory(4 * MIB, torch.float32)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_disk_tier_is_real_files_and_they_go_with_the_run(ranks, tmp_path):
    problem = with_cluster(make_problem(devices=1), disk_bytes=MIB, disk_path=str(tmp_path))
    tensor = host.Host(problem.cluster).on_disk(1000, torch.float32)
    assert sum(str(tmp_path) in path for path in mapped_files()) == 1
    assert not tensor.any()
    del tensor
    outcome = train(ranks, offload="activations+disk", cluster={"disk_path": str(tmp_path)})
    assert outcome.status == "ok"
    mapped = [*mapped_files(), *ranks.call(mapped_files)]
    assert not [path for path in mapped if str(tmp_path) in path]
    assert ranks.call(offloaded_bytes) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_a_killed_rank_leaves_no_file(tmp_path):
    program = f"""
import os, torch
from autotune.trainers.offload.host import Host
from support.parity import with_cluster
from support.problems import make_problem
cluster = with_cluster(make_problem(), disk_bytes=2**30, disk_path={str(tmp_path)!r}).cluster
held = Host(cluster).on_disk(10**6, torch.float32).fill_(1)
os.kill(os.getpid(), {signal.SIGKILL.value})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent)
    assert done.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_a_disk_path_that_is_no_folder_is_named(ranks, tmp_path):
    outcome = train(ranks, offload="disk", cluster={"disk_path": str(tmp_path / "missing")})
    assert "cluster.disk_path=" in outcome.message


@pytest.mark.heavy
def test_an_fp16_step_that_overflows_is_done_again_on_the_host_too(ranks):
    problem = replace(parity_problem(LLAMA, 2, seq_len=2, global_batch=2), emulate=True)
    fields = {"precision": "fp16", "grad_dtype": "fp16", "zero": 3}
    losses, norms = curve(ranks, problem, offload="parameters", **fields)
    expected_losses, expected_norms = curve(ranks, problem, **fields)
    assert losses == pytest.approx(expected_losses, abs=5e-3)
    assert norms == pytest.approx(expected_norms, rel=1e-2)
