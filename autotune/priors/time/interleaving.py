"""How long an interleaved pipeline stalls because a stage's chunks are unequal.

Its stages take their chunks in turn, so a long chunk holds up the neighbours even if every stage
has as much work in all. No formula gives that wait, so the schedule is played through.
"""

from functools import lru_cache

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import CHUNK_FIELDS, Layouts
from autotune.schema.placement import placement_of
from autotune.schema.pools import device_flops_per_s
from autotune.schema.problem import Problem

BACKWARD_SHARE = 2 / 3  # of a micro-batch's time
# A round is pp micro-batches. The stall grows about linearly, so it is played for two counts only.
FEW_ROUNDS, MANY_ROUNDS = 1, 4


def stalled_micro_batches(layouts: Layouts) -> Column:
    """Return each step's stall, as a multiple of one micro-batch's time on the slowest stage."""
    if np.all(layouts.vpp == 1):
        return 0.0
    problem = layouts.problem

    def stalls(
        pp: int, vpp: int, stage_layers: str | None, stage_devices: str | None
    ) -> tuple[float, float]:
        chunks = problem.split_layers(pp * vpp, stage_layers)
        if all(len(chunk) == len(chunks[place % pp]) for place, chunk in enumerate(chunks)):
            return 0.0, 0.0
        return _stalls(_chunk_times(problem, chunks, pp, stage_devices), pp)

    few, many = layouts.for_each_mix((*CHUNK_FIELDS, "stage_devices"), stalls)
    each_round = np.maximum(0, many - few) / (MANY_ROUNDS - FEW_ROUNDS)
    further_rounds = np.maximum(0, layouts.micro_batches / layouts.pp - FEW_ROUNDS)
    return np.maximum(0, few + each_round * further_rounds)


def _chunk_times(
    problem: Problem, chunks: tuple[range, ...], pp: int, stage_devices: str | None
) -> tuple[float, ...]:
    """Return figures in proportion to the chunks' times: their weights over their pool's peak."""
    stack, cluster = problem.workload.stack, problem.cluster
    weights = [sum(stack.layers[layer].active_weights for layer in chunk) for chunk in chunks]
    speeds = [
        min((device_flops_per_s(cluster.pool(name)) for name in names), default=0) or 1
        for names in placement_of(cluster, pp, stage_devices)
    ]
    *times, last = (count / speeds[place % pp] for place, count in enumerate(weights))
    # A head runs faster than its weights say, by an amount that depends on the recipe. So it only
    # fills the room that its chunk leaves beside the other stages' last chunks.
    with_head = last + stack.head_weights / speeds[-1]
    return (*times, max(last, min(with_head, max(times[1 - pp :]))))


@lru_cache(maxsize=4096)
def _stalls(chunk_times: tuple[float, ...], pp: int) -> tuple[float, float]:
    """Return by how much few and many rounds outlast the estimate from the stages' totals."""
    times = np.reshape(chunk_times, (-1, pp))
    times = times / times.sum(axis=0).max()
    rounds = np.array([FEW_ROUNDS, MANY_ROUNDS])
    bubble = (times.sum() - 1) / len(times)
    few, many = schedule_times(times, rounds) - (rounds * pp + bubble)
    return few, many


def schedule_times(times: np.ndarray, rounds: np.ndarray) -> np.ndarray:
    """Return how long interleaved 1F1B takes for each of these numbers of rounds.

    `times` has a column for each stage, and a row for each of its chunks. In one turn, every stage
    runs a forward and a backward pass, whose inputs its neighbours made in the turn before.
    """
    vpp, pp = times.shape
    stages = np.arange(pp)
    passes = (rounds * pp * vpp)[:, None]
    warm_up = 2 * (pp - 1 - stages) + (vpp - 1) * pp
    turns = np.arange(passes.max() + warm_up[0])[:, None, None]

    def passes_by_turn(
        numbers: np.ndarray, costs: np.ndarray, starting_stage: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pass's time, and whether it waits for a neighbour."""
        runs = (numbers >= 0) & (numbers < passes)
        chunks = numbers // pp % vpp
        starts_a_micro_batch = (stages == starting_stage) & (chunks == 0)
        return runs * costs[chunks, stages], runs & ~starts_a_micro_batch

    forwards = passes_by_turn(turns - stages, (1 - BACKWARD_SHARE) * times, 0)
    backwards = passes_by_turn(turns - stages - warm_up, BACKWARD_SHARE * times[::-1], pp - 1)
    earlier, later = np.roll(stages, 1), np.roll(stages, -1)
    forward_end = backward_end = np.zeros((len(rounds), pp))
    for forward, needs_input, backward, needs_gradient in zip(*forwards, *backwards, strict=True):
        input_ready = forward_end.take(earlier, axis=1) * needs_input
        gradient_ready = backward_end.take(later, axis=1) * needs_gradient
        forward_end = np.maximum(backward_end, input_ready) + forward
        backward_end = np.maximum(forward_end, gradient_ready) + backward
    return np.asarray(backward_end.max(axis=1))
