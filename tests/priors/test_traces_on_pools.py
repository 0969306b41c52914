"""A traced stage must fit the device of its own pool."""

import pytest

from autotune.priors.proxies.memory import traced_memory
from autotune.schema.readings import StageTrace, Trace
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB
from support.requests import problem_of


@pytest.mark.parametrize(("placement", "fits"), [("h100/v100", True), ("v100/h100", False)])
def test_the_larger_stage_fits_only_the_larger_device(placement, fits):
    problem = problem_of("model=gpt2 cluster=1xh100+1xv100")
    stages = tuple(
        StageTrace(stage=stage, memory_bytes={"weights": size_gib * GIB}, collectives=())
        for stage, size_gib in enumerate((60, 20))
    )

    memory = traced_memory(problem, Recipe(pp=2, stage_devices=placement), Trace(stages=stages))

    assert memory.fits is fits
    assert memory.peak_bytes >= 60 * GIB
