"""Slices with chosen times, so that the projection can be worked out by hand."""

from dataclasses import replace

import pytest

from autotune.priors.network import collective_s
from autotune.priors.proxies.memory import traced_memory
from autotune.priors.proxies.step_time import projected_step_s
from autotune.priors.rates import achieved_rates
from autotune.rules.proxies import layer_kinds, slices_of
from autotune.schema.readings import Collective, Cost, Part, Slice, StageTrace, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB
from support.problems import LLAMA, make_problem
from support.requests import problem_of

PROBLEM = make_problem(replace(LLAMA, layers=16), devices=4, global_batch=32)


def made_up(problem, recipe, layer_s=100.0, ends_s=0.0, optimizer_s=0.0, collectives=()):
    def part(time_s, collectives=()):
        return Part(passes=(Cost(time_s=time_s, collectives=collectives),) * 3, trained=1000)

    return Slice(
        embedding=part(ends_s),
        head=part(ends_s),
        layers={layer_kinds(problem, recipe)[0]: part(layer_s, collectives)},
        optimizer=Cost(time_s=optimizer_s),
        trained=5000,
        stepped_share=1,
        stepped_share_at_depth=1,
        step_times_s=(1.0,),
        allocated_bytes=1,
    )


def step_s(recipe, problem=PROBLEM, **times):
    return projected_step_s(
        problem, recipe, [made_up(problem, part, **times) for part in slices_of(problem, recipe)]
    )


def test_layers_count_by_depth_and_micro_batches_and_the_optimizer_by_parameters():
    assert step_s(Recipe(), ends_s=7, optimizer_s=5) == pytest.approx(
        8 * (16 * 100 + 2 * 7) + 18, rel=1e-4
    )


@pytest.mark.parametrize(("vpp", "schedule"), [(1, "1f1b"), (2, "interleaved")])
def test_a_pipeline_adds_its_bubble(vpp, schedule):
    recipe = Recipe(pp=2, vpp=vpp, pp_schedule=schedule)
    assert step_s(recipe) == pytest.approx(8 * 100 * (16 + 1 / vpp), rel=0.01)


def test_a_share_of_recompute_is_put_together_from_two_slices():
    recipe = Recipe(recompute="full", recompute_share=0.25)
    slices = [
        made_up(PROBLEM, part, layer_s=130 if part.recompute == "full" else 100)
        for part in slices_of(PROBLEM, recipe)
    ]
    assert projected_step_s(PROBLEM, recipe, slices) == pytest.approx(
        8 * (4 * 130 + 12 * 100), rel=1e-4
    )


def test_schedules_share_one_slice():
    recipes = [
        Recipe(pp=2),
        Recipe(pp=2, pp_schedule="gpipe"),
        Recipe(pp=2, vpp=2, pp_schedule="interleaved"),
    ]
    assert len({tuple(slices_of(PROBLEM, recipe)) for recipe in recipes}) == 1


def test_recorded_collectives_are_estimated_on_the_target_clusters_links():
    problem = problem_of("model=llama3-8b cluster=h100 cluster.devices=512 job.global_batch=256")
    call = Collective(purpose="tp", kind="all_reduce", size_bytes=GIB, ranks=8, stride=1, calls=4)
    slow = replace(problem, cluster=replace(problem.cluster, link_gb_per_s=45))
    recipe = Recipe(tp=8, precision="bf16")

    def network_s(problem):
        return step_s(recipe, problem, collectives=(call,)) - step_s(recipe, problem)

    alone_s = 4 * 32 * 4 * collective_s(achieved_rates(problem.cluster), call)
    assert network_s(problem) == pytest.approx(alone_s * problem.framework.network_factor)
    assert network_s(slow) == pytest.approx(10 * network_s(problem), rel=0.02)


@pytest.mark.parametrize(("live_gib", "fits"), [(60, True), (79, False)])
def test_a_gpu_needs_room_beside_the_traced_tensors(live_gib, fits):
    memory_bytes = {"weights": 20 * GIB, "activations": (live_gib - 20) * GIB}
    trace = Trace(stages=(StageTrace(stage=0, memory_bytes=memory_bytes, collectives=()),))
    memory = traced_memory(
        problem_of("model=llama3-8b cluster=h100"), Recipe(zero=3, precision="bf16"), trace
    )
    assert memory.fits == fits
    assert memory.peak_bytes > live_gib * GIB
