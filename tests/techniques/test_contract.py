"""Every plug-in must keep this contract. To test yours in place of the examples, run:

scripts/test tests/techniques/test_contract.py --heavy --technique path/to/NAME.py

The checks are in tests/support/plugin_contract.py.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from support import plugin_contract as contract
from support.fake_cuda import FakeGpu

heavy = pytest.mark.heavy

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "techniques").glob("*.py"))


def pytest_generate_tests(metafunc):
    if "plugin" in metafunc.fixturenames:
        files = metafunc.config.getoption("--technique") or EXAMPLES
        settings = metafunc.config.getoption("--technique-settings")
        plugins = [contract.Subject(file, settings) for file in files]
        metafunc.parametrize("plugin", plugins, ids=lambda plugin: plugin.name)


@pytest.fixture(scope="module")
def h100():
    gpu = FakeGpu("h100")
    yield gpu
    gpu.close()


@heavy
def test_a_plan_does_not_import_torch(plugin):
    program = (
        "import sys, autotune\n"
        "autotune.plan(*sys.argv[2:], config_dir=sys.argv[1])\n"
        "assert 'torch' not in sys.modules, 'Import torch inside the methods that use it.'"
    )
    words = plugin.words(contract.ON_A_GPU)
    subprocess.run([sys.executable, "-c", program, plugin.file.parent, *words], check=True)


def test_it_has_a_legal_recipe_with_an_estimate(plugin):
    contract.check_estimate(plugin)


@heavy
def test_it_can_be_traced(plugin, ranks):
    contract.check_trace(plugin, ranks)


def test_it_is_lossy_if_and_only_if_it_says_so(plugin, ranks):
    contract.check_lossy(plugin, ranks)


@heavy
def test_a_second_run_on_the_same_worker_has_the_same_losses(plugin, ranks):
    assert contract.curve_alone.__wrapped__(plugin, ranks) == contract.curve_alone(plugin, ranks)


@heavy
@pytest.mark.parametrize(
    "layout",
    [
        *contract.LAYOUTS,
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in contract.MORE_LAYOUTS),
    ],
)
def test_a_layout_that_it_allows_trains_as_one_process(plugin, layout, ranks):
    contract.check_layout(plugin, ranks, layout)


@heavy
def test_its_cost_predicts_its_memory(plugin, ranks):
    contract.check_memory(plugin, ranks)


@heavy
@pytest.mark.exhaustive
@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_its_cost_predicts_its_memory_under_recompute(plugin, ranks, recompute):
    contract.check_memory(plugin, ranks, recompute=recompute)


@heavy
def test_it_takes_a_step_on_a_gpu(plugin, h100):
    run = plugin.run(contract.ON_A_GPU)
    record = h100.run(run, "support.fake_cuda.sparse.train", steps=1)
    assert record.failure is None, f"{record.failure.message}\n{record.failure.traceback}"
    on_host = record.host_operators - {"aten.view.default"}  # it gives streamed layers their shapes
    assert not on_host, f"These ran on the host: {sorted(on_host)}"
    if plugin.file.resolve() == EXAMPLES[0].with_name("sparse24.py").resolve():
        operators = " ".join(record.operators)
        assert "_cslt_compress" in operators and "cusparselt_mm" in operators
