"""Compiling stays out of timed steps, and overlaps collectives. test_techniques.py has parity."""

from dataclasses import replace

import pytest

from autotune.schema.recipe import Recipe
from support.parity import assert_trains_as_one_process, parity_problem
from support.problems import LLAMA, make_problem, make_run
from support.ranks import Ranks, compile_anew_in_step_4, fused_collectives_run, pretend_nvlink

pytestmark = pytest.mark.heavy

BIASED = replace(LLAMA, qkv_bias=True, out_bias=True, mlp_bias=True)


def test_compiling_ends_with_the_warm_up_and_its_memory_is_counted(ranks):
    problem = make_problem(devices=1, seq_len=128)
    eager, compiled = (
        ranks.train(make_run(problem, micro_batch=8, compile=flag)) for flag in (False, True)
    )
    assert [step.warmup for step in compiled.steps] == [True, True, False, False]
    # scripts/benchmark_memory.py holds the prior to these bytes. A meter that missed the compiled
    # code's buffers would show half of them.
    assert 0.8 * eager.figures.peak_bytes < compiled.figures.peak_bytes < eager.figures.peak_bytes


def test_a_step_that_compiles_late_is_not_timed(ranks):
    ranks.call(compile_anew_in_step_4, rank=1)
    outcome = ranks.train(make_run(steps=5, compile=True))
    assert [step.warmup for step in outcome.steps] == [True, True, False, True, False]


def test_tp_overlap_fuses_gathers_and_scatters_with_their_matmuls(tmp_path, monkeypatch):
    """The compiler's pass is the same on every device. Torch's fallback kernels run here."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    ranks = Ranks(2)
    try:
        for rank in range(2):
            ranks.call(pretend_nvlink, rank)
        # The first leaves its code in the cache, which must not be taken for the second's.
        fused_kernels = {"fused_all_gather_matmul", "fused_matmul_reduce_scatter"}
        for overlap, fused in ((False, set()), (True, fused_kernels)):
            recipe = Recipe(
                tp=2, sequence_parallel=True, tp_overlap=overlap, compile=True, micro_batch=2
            )
            assert_trains_as_one_process(ranks, parity_problem(BIASED, 2), recipe)
            assert ranks.call(fused_collectives_run) == fused
    finally:
        ranks.close()
