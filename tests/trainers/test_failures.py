"""An OOM is blamed on the recipe or on the machine. The GPU's figures here are made up."""

from types import SimpleNamespace

import pytest
import torch

from autotune.schema.units import GIB
from autotune.trainers.failures import failure_of
from autotune.trainers.occupancy import shortage_before_run


@pytest.mark.parametrize(
    ("free_gib", "reserved_gib", "fraction", "status"),
    [
        (1, 72, 1, "oom"),
        (1, 30, 1, "failed"),
        (58, 20, 0.25, "oom"),
        (5, 20, 0.25, "oom"),
        (1, 9, 0.25, "failed"),
    ],
)
def test_an_oom_is_the_recipes_only_if_it_had_the_gpu_to_itself(
    monkeypatch, free_gib, reserved_gib, fraction, status
):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda: SimpleNamespace(is_integrated=False)
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: reserved_gib * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: fraction)
    failure = failure_of(torch.OutOfMemoryError("CUDA out of memory."))
    assert (failure.status, failure.of_machine) == (status, status == "failed")


@pytest.mark.parametrize(
    "message",
    [
        "NCCL error: unhandled cuda error. Last error: Failed to CUDA calloc 6291456 bytes",
        "Triton Error [CUDA]: out of memory",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_librarys_own_words_are_an_oom_however_they_are_wrapped(monkeypatch, message):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    wrapper = RuntimeError("A stage failed to run forward.")
    wrapper.__cause__ = RuntimeError(message)
    failure = failure_of(wrapper)
    assert (failure.status, failure.message, failure.of_machine) == ("oom", message, False)


@pytest.mark.parametrize(
    ("total_gib", "limit_gib", "own_gib", "others_gib", "verdict"),
    [
        (80, 80, 0.6, 0, "free"),
        (80, 80, 2.2, 0, "free"),  # a warm worker, with every library loaded
        (8, 8, 0.9, 0, "free"),
        (80, 40, 0.6, 30, "free"),  # the limit leaves that much unused
        (80, 80, 0.6, 4, "short"),
        (8, 8, 0.4, 1.2, "short"),  # it also drives a display
        (80, 80, 0.6, 12, "refused"),
        (8, 8, 0.4, 2, "refused"),
        (192, 192, 0.6, 48, "refused"),
    ],
)
def test_what_others_hold_is_told_from_the_ranks_own_context(
    monkeypatch, total_gib, limit_gib, own_gib, others_gib, verdict
):
    free_bytes = int((total_gib - own_gib - others_gib) * GIB)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda: SimpleNamespace(is_integrated=0)
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, total_gib * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    shortage = shortage_before_run(torch.device("cuda", 0), limit_gib * GIB)
    if verdict == "free":
        assert shortage is None
    else:
        assert shortage.is_large == (verdict == "refused")
