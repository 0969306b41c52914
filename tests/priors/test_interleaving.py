"""Unequal chunks stall an interleaved pipeline for as long as its schedule says."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.time.interleaving import BACKWARD_SHARE, schedule_times, stalled_micro_batches
from autotune.schema.recipe import SIMPLEST
from support.requests import explained, problem_of

LAYOUT = (
    "model=llama3-70b cluster=h100 cluster.devices=32 framework=megatron job.global_batch=64 "
    "recipe.tp=8 recipe.pp=4 recipe.vpp=2"
)


def passes_in_order(pp, vpp, rounds, stage):
    """Return a stage's passes as Megatron orders them: (is_backward, chunk, micro-batch)."""
    forwards, backwards = (
        [
            (is_backward, chunk * pp + stage, first + place)
            for first in range(0, rounds * pp, pp)
            for chunk in chunks
            for place in range(pp)
        ]
        for is_backward, chunks in ((False, range(vpp)), (True, range(vpp)[::-1]))
    )
    warm_up = 2 * (pp - 1 - stage) + (vpp - 1) * pp
    order = forwards[:warm_up]
    for forward in forwards[warm_up:]:
        order += [forward, backwards.pop(0)]
    return order + backwards


def pass_by_pass(times, rounds):
    vpp, pp = times.shape
    queues = [passes_in_order(pp, vpp, rounds, stage) for stage in range(pp)]
    ends, clocks = {}, [0.0] * pp
    while any(queues):
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            is_backward, chunk, micro_batch = queue[0]
            source = chunk + 1 if is_backward else chunk - 1
            ready = ends.get((is_backward, source, micro_batch)) if 0 <= source < pp * vpp else 0
            if ready is not None:
                share = BACKWARD_SHARE if is_backward else 1 - BACKWARD_SHARE
                clocks[stage] = max(clocks[stage], ready) + share * times.flat[chunk]
                ends[queue.pop(0)] = clocks[stage]
    return max(clocks)


@pytest.mark.parametrize(("pp", "vpp"), [(2, 2), (3, 4), (8, 3)])
def test_the_schedule_takes_as_long_as_when_it_is_followed_pass_by_pass(pp, vpp):
    times = np.random.default_rng(0).integers(0, 5, (vpp, pp))
    expected = [pass_by_pass(times, rounds) for rounds in (1, 4)]
    assert schedule_times(times, np.array([1, 4])) == pytest.approx(expected)


def test_equal_chunks_take_the_textbook_time():
    # 12 micro-batches of 2 chunks, and a bubble of pp - 1 chunks.
    assert schedule_times(np.ones((2, 4)), np.array([3])) == pytest.approx([12 * 2 + 3])


def test_stages_with_equal_totals_are_slower_if_their_chunks_are_unequal():
    equal, unequal = (
        explained(f"{LAYOUT} recipe.stage_layers={layers}").estimate.prediction.step_time_s
        for layers in ("10*8", "17*4/3*4")
    )
    assert 1.15 < unequal / equal < 1.35


def test_a_last_chunk_that_is_left_to_the_head_hardly_stalls():
    problem = problem_of("model=deepseek-v3 model.mtp_layers=1 cluster=h100 cluster.devices=16")
    recipe = replace(SIMPLEST, pp=16, vpp=2, stage_layers="2/" * 15 + "1/" + "2/" * 15 + "0")

    stalled = stalled_micro_batches(Layouts(problem, Recipes.of([recipe])))

    assert stalled < 0.002 * problem.accumulation_steps(recipe)
