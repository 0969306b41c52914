"""Every plug-in must keep this contract. To test yours in place of the examples, run:

scripts/test tests/techniques/test_contract.py --heavy --technique path/to/NAME.py
"""

import subprocess
import sys
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import pytest

from autotune.frameworks.legality import check_recipe, completed
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes, as_float
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from support.fake_cuda import FakeGpu
from support.parity import curve
from support.problems import make_run

heavy = pytest.mark.heavy

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "techniques").glob("*.py"))
SMALL = (
    "model=tiny model.layers=4 model.hidden=64 model.ffn_hidden=128 model.vocab=320 "
    "job.seq_len=32 job.global_batch=4"
)
# Each has its ranks and its fields. All have the same micro-batches, and so round alike.
LAYOUTS = {
    "ddp": (2, {}),
    "fsdp": (2, {"zero": 3}),
    "pipeline": (2, {"pp": 2}),
    "recompute": (1, {"recompute": "full"}),
}
MORE_LAYOUTS = {
    "zero1": (2, {"zero": 1}),
    "hsdp": (4, {"zero": 3, "shard_group": 2}),
    "zero_bubble": (2, {"pp": 2, "pp_schedule": "zero_bubble"}),
    "selective": (1, {"recompute": "selective"}),
    "activations": (1, {"offload": "activations"}),
    "parameters": (1, {"offload": "parameters"}),
    "fused_loss": (1, {"fused_loss": True}),
    "compile": (1, {"compile": True}),
}


def pytest_generate_tests(metafunc):
    if "plugin" in metafunc.fixturenames:
        files = metafunc.config.getoption("--technique") or EXAMPLES
        metafunc.parametrize("plugin", files, ids=lambda path: path.stem)


@cache
def problem_of(plugin, words):
    words = f"{words} recipe.technique={plugin.stem}"
    return load_request(words.split(), config_dir=plugin.parent).problem


def small_problem(plugin, devices=1):
    return problem_of(plugin, f"{SMALL} cluster=cpu cluster.devices={devices}")


def recipe_of(plugin, problem, **fields):
    """Return the technique's recipe with these fields, or skip the test if it rules that out."""
    try:
        recipe = completed(problem, {"technique": plugin.stem, **fields})
        check_recipe(problem, recipe, for_trials=True)
    except BadInput as refusal:
        pytest.skip(str(refusal))
    return recipe


@cache
def losses_alone(ranks, plugin):
    problem = small_problem(plugin)
    losses, _ = curve(ranks, problem, **asdict(recipe_of(plugin, problem)))
    return losses


@pytest.fixture(scope="module")
def h100():
    gpu = FakeGpu("h100")
    yield gpu
    gpu.close()


@heavy
def test_a_plan_does_not_import_torch(plugin):
    words = ["model=llama3-8b", "cluster=h100", f"recipe.technique={plugin.stem}"]
    program = (
        "import sys, autotune\n"
        "autotune.plan(*sys.argv[2:], config_dir=sys.argv[1])\n"
        "assert 'torch' not in sys.modules, 'Import torch inside the methods that use it.'"
    )
    subprocess.run([sys.executable, "-c", program, plugin.parent, *words], check=True)


def test_it_has_a_legal_recipe_with_an_estimate(plugin):
    problem = problem_of(plugin, "model=llama3-8b cluster=h100")
    recipe = completed(problem, {"technique": plugin.stem})
    check_recipe(problem, recipe, for_trials=True)
    estimates = estimate_recipes(problem, Recipes.of([recipe]))
    assert 0 < as_float(estimates.step_time_s) < float("inf")
    assert 0 < as_float(estimates.allocated_bytes) < float("inf")


def test_it_is_lossy_if_and_only_if_it_says_so(plugin, ranks):
    problem = small_problem(plugin)
    plain, _ = curve(ranks, problem, **asdict(replace(recipe_of(plugin, problem), technique=None)))
    is_the_same = losses_alone(ranks, plugin) == pytest.approx(plain, abs=1e-5)
    assert problem.technique(plugin.stem).lossy == (not is_the_same)


@heavy
def test_a_second_run_on_the_same_worker_has_the_same_losses(plugin, ranks):
    assert losses_alone.__wrapped__(ranks, plugin) == losses_alone(ranks, plugin)


@heavy
@pytest.mark.parametrize(
    "layout",
    [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_LAYOUTS)],
)
def test_a_layout_that_it_allows_trains_as_one_process(plugin, layout, ranks):
    devices, fields = (LAYOUTS | MORE_LAYOUTS)[layout]
    problem = small_problem(plugin, devices)
    losses, _ = curve(ranks, problem, **asdict(recipe_of(plugin, problem, **fields)))
    # Sums in another order can tip a rounding or a mask, so this is looser than plain training's.
    assert losses == pytest.approx(losses_alone(ranks, plugin), abs=1e-3)


@heavy
def test_its_cost_predicts_its_memory(plugin, ranks):
    problem = problem_of(
        plugin, "model=tiny cluster=cpu cluster.devices=1 job.seq_len=256 job.global_batch=2"
    )
    recipe = recipe_of(plugin, problem, micro_batch=2, precision="bf16")
    measured_bytes = ranks.last_warm_up_step(make_run(problem, **asdict(recipe))).peak_bytes
    predicted_bytes = as_float(estimate_recipes(problem, Recipes.of([recipe])).allocated_bytes)
    assert predicted_bytes == pytest.approx(measured_bytes, rel=0.1)


@heavy
def test_it_takes_a_step_on_a_gpu(plugin, h100):
    problem = problem_of(plugin, f"{SMALL} cluster=h100 cluster.devices=1")
    run = make_run(problem, **asdict(recipe_of(plugin, problem, precision="bf16")))
    record = h100.run(run, "support.fake_cuda.sparse.train", steps=1)
    assert record.failure is None, f"{record.failure.message}\n{record.failure.traceback}"
    assert not record.host_operators, f"These ran on the host: {sorted(record.host_operators)}"


@heavy
def test_the_sparse_example_uses_the_sparse_kernels_on_a_gpu(h100):
    plugin = EXAMPLES[0].with_name("sparse24.py")
    problem = problem_of(plugin, f"{SMALL} cluster=h100 cluster.devices=1")
    run = make_run(problem, **asdict(recipe_of(plugin, problem, precision="bf16")))
    operators = " ".join(h100.run(run, "support.fake_cuda.sparse.train", steps=1).operators)
    assert "_cslt_compress" in operators and "cusparselt_mm" in operators
