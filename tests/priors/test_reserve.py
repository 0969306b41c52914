"""What the allocator and the driver take beside the live tensors, as estimated and as traced."""

import pytest

from autotune.frameworks.legality import completed
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.allocator import capacity_bytes, context_bytes
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import stage_at
from autotune.priors.proxies.memory import traced_memory
from autotune.schema.readings import Reserve, StageTrace, Trace
from autotune.schema.units import GIB
from support.requests import problem_of

JOB = "model=llama3.2-1b cluster=h100 cluster.devices=1 job.seq_len=4096 job.global_batch=2"


def problem_and_recipe(words="", **fields):
    problem = problem_of(f"{JOB} {words}")
    return problem, completed(problem, {"micro_batch": 1, **fields})


def memory_of(words="", **fields):
    problem, recipe = problem_and_recipe(words, **fields)
    layouts = Layouts(problem, Recipes.of([recipe]))
    return StageMemory(stage_at(layouts, 0), Activations(layouts))


def pinned_bytes(memory):
    return memory.needed_bytes - memory.allocated_bytes


def test_expandable_segments_give_back_nearly_all_of_the_reserve():
    default, expandable = (
        memory_of(f"framework.expandable_segments={flag}") for flag in ("false", "true")
    )
    assert default.allocated_bytes == expandable.allocated_bytes
    assert 0 < pinned_bytes(expandable) < 0.01 * expandable.allocated_bytes
    assert 3 * pinned_bytes(expandable) < pinned_bytes(default) < default.reserve_bytes


def test_huge_logits_and_new_gradients_add_to_the_reserve():
    assert memory_of(fused_loss=True).reserve_bytes < memory_of().reserve_bytes
    assert memory_of("job.adapter=lora").reserve_bytes < memory_of().reserve_bytes


def test_reserved_memory_stops_at_the_capacity():
    roomy = memory_of()
    middle_bytes = (roomy.needed_bytes + roomy.reserved_bytes) / 2
    tight = memory_of(f"cluster.memory={round(middle_bytes + 0.7 * GIB)}B")
    assert tight.needed_bytes < tight.reserved_bytes == tight.capacity_bytes < roomy.reserved_bytes


def test_nvidia_smi_does_not_count_what_the_driver_keeps():
    problem, recipe = problem_and_recipe()
    layouts, cluster = Layouts(problem, Recipes.of([recipe])), problem.cluster
    full_bytes = capacity_bytes(layouts, cluster) + context_bytes(layouts, cluster)
    assert 0.99 * cluster.memory_bytes < full_bytes < cluster.memory_bytes


def traced(live_gib, reserve):
    memory_bytes = {"activations": live_gib * GIB}
    stage = StageTrace(stage=0, memory_bytes=memory_bytes, collectives=(), reserve=reserve)
    return traced_memory(*problem_and_recipe(), Trace(stages=(stage,)))


def test_a_replay_decides_what_a_trace_reserves_and_whether_it_fits():
    reserve = Reserve(most_bytes=20 * GIB, least_bytes=5 * GIB)
    roomy, tight, full = (traced(live_gib, reserve) for live_gib in (40, 70, 75))
    assert (roomy.peak_bytes, roomy.needed_bytes) == (60 * GIB, 45 * GIB)
    assert tight.fits
    assert tight.peak_bytes == tight.capacity_bytes
    assert not full.fits


def test_a_trace_without_a_replay_takes_the_predicted_reserve():
    assert traced(40, None).peak_bytes == pytest.approx(40 * GIB + memory_of().reserve_bytes)
