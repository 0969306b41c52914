"""Whose fault an OOM is. The GPU's figures are made up."""

import pytest
import torch

from autotune.schema.units import GIB
from autotune.trainers.failures import failure_of


@pytest.mark.parametrize(
    ("free_gib", "reserved_gib", "fraction", "status"),
    [(1, 72, 1, "oom"), (1, 30, 1, "failed"), (58, 20, 0.25, "oom"), (5, 20, 0.25, "oom"), (1, 9, 0.25, "failed")],
)
def test_an_oom_is_the_recipes_only_if_it_had_the_gpu_to_itself(monkeypatch, free_gib, reserved_gib, fraction, status):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: reserved_gib * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: fraction)
    failure = failure_of(torch.OutOfMemoryError("CUDA out of memory."))
    assert (failure.status, failure.of_machine) == (status, status == "failed")
