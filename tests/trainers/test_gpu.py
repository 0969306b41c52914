"""The CUDA and ROCm paths run on real GPUs. Without one, only the recipes' legality is checked."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from autotune.frameworks.legality import check_recipe
from autotune.schema.errors import BadInput
from autotune.trainers.device import gpu_platform
from autotune.trainers.precision.emulated import emulated_matmul
from autotune.trainers.precision.schemes import SCHEMES, Product
from support.gpu_cases import CASES, LARGE, SMALL
from support.parity import with_cluster

needs_gpu = pytest.mark.skipif(gpu_platform() is None, reason="needs a GPU")


def node_called(name):
    # Imported here, so that torch alone can collect this folder.
    from support.requests import problem_of

    return problem_of(f"model=tiny cluster={name}").cluster


def this_node():
    return node_called("local")


@pytest.mark.parametrize("name", ["h100", "b200", "mi300x", "rtx4090", "v100"])
def test_every_recipe_that_a_gpu_would_run_is_legal(name):
    node = node_called(name)
    cases = [case for case in (*CASES, LARGE, SMALL) if case.lacks(node) is None]
    refusals = []
    for case in cases:
        try:
            for run in (case.run(node), case.reference_run(node)):
                check_recipe(run.problem, run.recipe, for_trials=True)
        except BadInput as error:
            refusals.append(f"{case}: {error}")
    assert refusals == []


def test_a_node_of_h100s_skips_no_case():
    assert [str(case) for case in CASES if case.lacks(node_called("h100"))] == []


def losses_of(ranks, run):
    outcome = ranks.train(run)
    if run.recipe.tp_overlap:  # as the workers do
        ranks.restart()
    assert outcome.status == "ok", outcome.traceback or outcome.message
    return [step.loss for step in outcome.steps]


@needs_gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_recipe_trains_as_fp32_does_on_one_gpu(ranks, case):
    node = this_node()
    if case.lacks(node):
        pytest.skip(f"needs {case.lacks(node)}")
    expected = losses_of(ranks, case.reference_run(node))
    assert losses_of(ranks, case.run(node)) == pytest.approx(expected, abs=case.tolerance)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in SCHEMES if "floor" not in name])
def test_a_native_matmul_agrees_with_emulation(name):
    from autotune.trainers.precision.native import native_matmul

    if this_node().emulates(*name.split("-")):
        pytest.skip("needs that format")
    # Padded rows would shift the draws of stochastic rounding.
    tokens = 256 if "fp4" in name else 200
    tolerance = 0.1 if torch.version.hip else 0.01  # an MI300's own FP8 types have other scales
    a, b = (torch.randn(rows, 640, device="cuda").bfloat16() for rows in (tokens, 384))
    for product in get_args(Product):
        results = []
        for matmul in (native_matmul, emulated_matmul):
            torch.manual_seed(0)
            results.append(matmul(name, a, b, product).float())
        native, emulated = results
        assert (native - emulated).norm() < tolerance * emulated.norm()


@needs_gpu
def test_the_limit_is_enforced_and_the_next_run_starts_clean(ranks):
    large = LARGE.run(this_node())
    peak_bytes = ranks.train(large).figures.peak_bytes
    capped = replace(large, problem=with_cluster(large.problem, memory_bytes=peak_bytes // 2))
    assert ranks.train(capped).status == "oom"
    assert ranks.train(SMALL.run(this_node())).figures.peak_bytes < peak_bytes / 2
