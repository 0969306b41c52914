"""The CPU's memory meter counts live tensors exactly, and shows what each technique saves."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from autotune.schema.run import FileRendezvous, Rank
from autotune.trainers.group import process_group
from autotune.trainers.memory import LiveTensorBytes
from support.problems import LLAMA, make_problem, make_run

WIDE = replace(LLAMA, layers=4, hidden=128, head_dim=16, ffn_hidden=512)


def test_a_storage_counts_once_and_until_it_is_freed():
    meter = LiveTensorBytes(limit_bytes=10_000)
    with meter.watching():
        first = torch.zeros(1000)
        views = first.view(10, 100), first[:10]
        torch.zeros(10**9, device="meta")
        assert meter.peak_bytes == 4000
        del first, views
        torch.zeros(1500)
    assert meter.peak_bytes == 6000


def test_resizing_a_storage_counts():
    meter = LiveTensorBytes(limit_bytes=4000)
    with meter.watching():
        gathered = torch.zeros(1000)
        gathered.untyped_storage().resize_(0)
        other = torch.zeros(1000)
        with pytest.raises(torch.OutOfMemoryError):
            gathered.untyped_storage().resize_(4)
    assert meter.peak_bytes == other.nbytes + 4


@pytest.fixture
def starved_gloo(tmp_path, monkeypatch):
    """Join a gloo group whose threads come last on a core that another process keeps busy."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # new threads and processes inherit it
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    rank = Rank(index=0, device_index=0, rendezvous=FileRendezvous(path=str(tmp_path / "store")))
    try:
        with process_group(rank, 1, torch.device("cpu")):
            dist.barrier()
            for thread in Path("/proc/self/task").iterdir():
                if "gloo" in (thread / "comm").read_text():
                    os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
            yield
    finally:
        busy.kill()
        busy.wait()
        os.sched_setaffinity(0, cores)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's state")
def test_a_busy_machine_adds_no_finished_collective_to_the_peak(starved_gloo):
    meter = LiveTensorBytes(limit_bytes=10_000)
    with meter.watching():
        for _ in range(30):
            dist.all_reduce(torch.zeros(1000))
    assert meter.peak_bytes == 4000


def test_the_limit_is_exact_and_the_process_trains_on_after_an_oom(ranks):
    def train(memory_bytes):
        problem = make_problem(devices=1, memory_bytes=memory_bytes)
        return ranks.train(make_run(problem, micro_batch=4))

    peak_bytes = train(2**30).figures.peak_bytes
    assert train(peak_bytes - 1).status == "oom"
    assert train(peak_bytes).figures.peak_bytes == peak_bytes


def test_one_process_holds_sixteen_bytes_a_parameter(ranks):
    outcome = ranks.train(make_run(make_problem(WIDE, devices=1, seq_len=1, global_batch=1)))
    assert outcome.figures.peak_bytes == pytest.approx(16 * WIDE.parameters, rel=0.01)


def peaks(ranks, problem, recipes):
    return [ranks.last_warm_up_step(make_run(problem, **recipe)).peak_bytes for recipe in recipes]


def test_each_zero_stage_saves_memory(ranks):
    recipes = [{"zero": zero, "micro_batch": 2} for zero in range(4)]
    by_stage = peaks(ranks, make_problem(WIDE, seq_len=8), recipes)
    assert all(later < 0.95 * earlier for earlier, later in pairwise(by_stage))


def test_each_recompute_mode_saves_memory(ranks):
    recipes = [{"recompute": mode, "micro_batch": 8} for mode in ("none", "selective", "full")]
    none, selective, full = peaks(ranks, make_problem(WIDE, devices=1, seq_len=128), recipes)
    assert full < 0.9 * selective < 0.81 * none


@pytest.mark.heavy
def test_tensor_and_then_sequence_parallelism_save_memory(ranks):
    [whole] = peaks(ranks, make_problem(WIDE, devices=1, seq_len=128), [{"micro_batch": 8}])
    recipes = [{"micro_batch": 8, "tp": 2, "sequence_parallel": on} for on in (False, True)]
    tensor, sequence = peaks(ranks, make_problem(WIDE, seq_len=128), recipes)
    assert sequence < 0.95 * tensor < 0.7 * whole
