"""On the fake GPU, each named attention kernel reaches its own operator and no other."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import check_recipe
from autotune.schema.lengths import Lengths
from autotune.schema.run import Rank
from autotune.trainers.proxies.trace import trace
from support.fake_cuda import FakeGpu
from support.gpu_cases import ATTENTION_MODELS, Case

pytestmark = pytest.mark.heavy

FLASH, CUDNN = "_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"
FLASH_BY_LENGTHS = "_flash_attention_forward"
VERSIONS = {"flash2": None, "flash3": "FA3", "flash4": "FA4"}
PACKED = {"lengths": Lengths.assumed(40, 200), "packing": True}


@pytest.fixture(scope="module")
def h100():
    gpu = FakeGpu("h100")
    yield gpu
    gpu.close()


def run_of(kernel, model="grouped", job=None, **fields):
    from support.requests import problem_of  # only here, so that torch alone can collect this

    fields = {"attention_kernel": kernel, "precision": "bf16", **fields}
    job = {"seq_len": 200, "global_batch": 2, **(job or {})}
    case = Case(model, replace(ATTENTION_MODELS[model], layers=1), fields, 0, job=job)
    run = case.run(problem_of("model=tiny cluster=h100").cluster)
    check_recipe(run.problem, run.recipe, for_trials=True)
    return run


def one_step(gpu, run):
    record = gpu.run(run, steps=1, fault="flash_packages_installed")
    assert record.failure is None, record.failure.traceback
    assert not record.host_operators
    return record


@pytest.mark.parametrize("kernel", ["flash3", "flash4"])
def test_a_missing_package_fails_the_trial_with_the_way_to_install_it(h100, kernel):
    record = h100.run(run_of(kernel), steps=1)
    assert f"needs flash-attn-{kernel[-1]}" in record.failure.message
    assert "Install it with" in record.failure.message
    assert record.attention == []


@pytest.mark.parametrize("kernel", ["flash3", "flash4", "flash2", "cudnn"])
def test_a_kernel_gets_grouped_heads_uncopied_and_leaves_the_worker_as_it_was(h100, kernel):
    record = one_step(h100, run_of(kernel, recompute="selective"))
    [call] = record.attention  # selective recompute keeps its output
    assert call.operator == (CUDNN if kernel == "cudnn" else FLASH)
    assert f"aten.{call.operator}_backward.default" in record.operators
    assert call.flash_version == VERSIONS.get(kernel)
    assert call.shapes == [(2, 4, 200, 64), (2, 2, 200, 64), (2, 2, 200, 64)]
    assert call.strides == [(51200, 64, 256, 1), (25600, 64, 128, 1), (25600, 64, 128, 1)]


@pytest.mark.parametrize(
    ("kernel", "model", "job", "operator", "query_shape", "value_shape"),
    [
        ("flash3", "windowed", None, FLASH_BY_LENGTHS, (2, 200, 4, 64), (2, 200, 2, 64)),
        ("flash4", "grouped", PACKED, FLASH_BY_LENGTHS, (400, 4, 64), (400, 2, 64)),
        ("flash3", "latent", None, FLASH, (2, 4, 200, 192), (2, 4, 200, 192)),
        ("cudnn", "latent", None, CUDNN, (2, 4, 200, 192), (2, 4, 200, 128)),
        # Each row is four blocks of 50 queries, which see their own keys and 48 more.
        ("cudnn", "windowed", None, CUDNN, (8, 4, 50, 64), (8, 4, 98, 64)),
    ],
)
def test_windows_packing_and_mla_stay_in_the_kernel(
    h100, kernel, model, job, operator, query_shape, value_shape
):
    [call] = one_step(h100, run_of(kernel, model, job)).attention
    assert (call.operator, call.flash_version) == (operator, VERSIONS.get(kernel))
    assert (call.shapes[0], call.shapes[2]) == (query_shape, value_shape)
    assert [strides[-1] for strides in call.strides] == [1, 1, 1]


@pytest.mark.parametrize(
    ("model", "job", "fields"),
    [
        ("sinks", {**PACKED, "global_batch": 4}, {}),
        pytest.param("latent", None, {"recompute": "selective"}, marks=pytest.mark.exhaustive),
        ("windowed", None, {"compile": True, "recompute": "selective"}),
    ],
)
def test_flex_is_compiled_once_forward_and_backward(h100, model, job, fields):
    record = one_step(h100, run_of("flex", model, job, **fields))
    fused = {name for name in record.operators if "attention" in name}
    assert fused == {"flex_attention", "flex_attention_backward"}
    assert record.graphs == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kernel", "operator"), [("cudnn", CUDNN), ("flash3", FLASH)])
def test_a_compiled_layer_keeps_its_kernel(h100, kernel, operator):
    record = one_step(h100, run_of(kernel, compile=True))
    fused = {name for name in record.operators if "attention" in name}
    assert fused == {f"aten.{operator}.default", f"aten.{operator}_backward.default"}


def test_a_trace_needs_no_package_and_sees_cudnns_masked_window():
    def peak_bytes(kernel):
        [traced] = trace(run_of(kernel, "windowed"), Rank(index=0))
        return traced.stages[0].peak_bytes

    assert peak_bytes("flash") == peak_bytes("flash3") < peak_bytes("cudnn")
