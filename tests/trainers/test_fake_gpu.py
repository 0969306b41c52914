"""The trainer's CUDA and ROCm branches run on fake tensors.

docs/contributing.md says what a fake GPU can check.
"""

from dataclasses import replace
from functools import cache

import pytest

from autotune.frameworks.legality import completed
from autotune.rules.proxies import layer_kinds
from autotune.schema.calibration import Calibration
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model
from autotune.schema.units import GIB
from support.fake_cuda import GPUS, FakeGpu
from support.pairwise import seeds
from support.problems import make_run

heavy = pytest.mark.heavy

DEPTH = 10  # torch gives up at a function's ninth graph
SMALL = Model(layers=2, hidden=256, heads=4, kv_heads=2, head_dim=64, ffn_hidden=512, vocab=512)
SPARSE = replace(SMALL, layers=1, experts=4, experts_per_token=2, expert_ffn_hidden=128)
FP8 = {"precision": "fp8", "scaling": "tensorwise"}
EMPTYING = ["clear_cublas", "empty_cache", "empty_host_cache"]
CALIBRATION = "autotune.trainers.calibration.measure"


@pytest.fixture(scope="module")
def gpu_called():
    """Yield a function that returns the process of a kind of GPU, started at its first use."""
    gpus = {}

    def gpu_called(name):
        if name not in gpus:
            gpus[name] = FakeGpu(name)
        return gpus[name]

    yield gpu_called
    for gpu in gpus.values():
        gpu.close()


@pytest.fixture
def h100(gpu_called):
    return gpu_called("h100")


def request_of(words):
    from support import requests  # only here, so that torch alone can collect this folder

    return requests.request_of(words)


def small_run(gpu="h100", model=SMALL, devices=2, job=None, **fields):
    words = f"model=tiny cluster={gpu} cluster.devices={devices} cluster.disk=1GiB"
    problem = request_of(words).problem
    job = replace(problem.job, **{"seq_len": 200, "global_batch": devices, **(job or {})})
    problem = replace(problem, model=model, job=job)
    return make_run(problem, steps=3, **vars(completed(problem, {"precision": "bf16", **fields})))


def assert_ran_on_its_gpu(record):
    """An operator that mixes devices, or a collective on the host, would have ended the run."""
    assert record.failure is None, f"{record.failure.message}\n{record.failure.traceback}"
    assert not record.host_operators, f"These ran on the host: {sorted(record.host_operators)}"


def assert_caches_were_emptied_around_the_communicator(record, backend="nccl"):
    assert record.calls[:5] == [*EMPTYING, "mem_get_info", f"init_process_group({backend})"]
    assert record.calls[-4:] == ["destroy_process_group", *EMPTYING]
    assert record.bytes_left <= 1024  # QLoRA's table of values is kept


# Each job has its settings, and the kernel that its layers must reach.
PLANNED_JOBS = {
    "h100 bf16": (
        "model=llama3-8b cluster=h100 precision=bf16",
        "_scaled_dot_product_flash_attention",
    ),
    "h100 fp8": ("model=llama3-8b cluster=h100 precision=fp8", "scaled_m"),
    "mi300x fp8": ("model=llama3-8b cluster=mi300x precision=fp8", "_scaled_mm"),
    "b200 mxfp8": ("model=llama3-8b cluster=b200 recipe.precision=mxfp8", "mx_matmul"),
    "h100 experts": ("model=qwen3-30b-a3b cluster=h100", "_grouped_mm"),
}


@cache
def ten_best_recipes(words):
    from autotune.planning.plan import plan

    return [estimate.recipe for estimate in plan([request_of(f"{words} plan.top=10")]).answers]


def shortened(problem, recipe):
    """Return the problem with ten layers a stage, and the fewest micro-batches that accumulate."""
    layers = min(problem.model.layers, recipe.pp * max(DEPTH, recipe.vpp))
    micro_batches = min(problem.accumulation_steps(recipe), max(2, recipe.pp))
    job = replace(problem.job, global_batch=problem.dp(recipe) * recipe.micro_batch * micro_batches)
    return replace(problem, model=replace(problem.model, layers=layers), job=job)


def expected_graphs(problem, recipe, stage):
    """Return how many graphs a stage should compile.

    A dense layer is one. In a layer with experts, attention is one and their activation another.
    """
    if not recipe.compile:
        return 0
    chunks = problem.chunks(recipe, "flops")[stage :: recipe.pp]
    all_kinds = layer_kinds(problem, recipe)
    kinds = {all_kinds[number] for chunk in chunks for number in chunk}
    if not problem.model.experts:
        return len(kinds)
    if recipe.recompute != "attention":  # any other recompute lies outside the graphs
        kinds = {kind._replace(recomputed=False) for kind in kinds}
    return len(kinds) + 1


@pytest.mark.parametrize("place", seeds(quick=0, heavy=4, exhaustive=10))
@pytest.mark.parametrize("name", PLANNED_JOBS)
def test_the_ten_recipes_that_plan_ranks_first_take_a_step(gpu_called, name, place):
    words, kernel = PLANNED_JOBS[name]
    recipe = ten_best_recipes(words)[place]
    assert not recipe.steps_on_host, "The host's tensors are real, and this model's would not fit."
    problem = shortened(request_of(words).problem, recipe)
    # The first rank and the last take turns, so that both ends of a pipeline run.
    rank, stage = (problem.cluster.devices - 1, recipe.pp - 1) if place % 2 else (0, 0)

    gpu = gpu_called(problem.cluster.device)
    record = gpu.run(make_run(problem, **vars(recipe)), rank=rank, steps=1)

    assert_ran_on_its_gpu(record)
    assert len(record.steps) == 1
    assert record.graphs == expected_graphs(problem, recipe, stage), recipe.label
    assert any(kernel in operator for operator in record.operators), recipe.label
    assert_caches_were_emptied_around_the_communicator(record)


@pytest.mark.heavy
def test_a_deep_fp8_model_compiles_once_and_then_has_timed_steps(h100):
    record = h100.run(small_run(model=replace(SMALL, layers=DEPTH), zero=3, compile=True, **FP8))
    assert_ran_on_its_gpu(record)
    assert [step.warmup for step in record.steps] == [True, True, False]
    assert record.graphs == 1
    assert "aten._scaled_mm.default" in record.operators
    assert_caches_were_emptied_around_the_communicator(record)


@pytest.mark.parametrize(
    "offload",
    ["activations+parameters", pytest.param("optimizer", marks=heavy)],
)
def test_offload_copies_through_pinned_memory_alone(h100, offload):
    record = h100.run(small_run(offload=offload, zero=3), rank=1, device_index=1, steps=2)
    assert_ran_on_its_gpu(record)
    assert record.pinned_copies > 0
    assert record.pageable_copies == 0
    assert record.steps[-1].host_bytes > 0
    assert_caches_were_emptied_around_the_communicator(record)


@heavy
@pytest.mark.parametrize("fault", [None, "backward_thread_not_cleared"])
def test_a_warm_worker_does_not_reuse_the_last_runs_process_groups_in_backward(h100, fault):
    """The two layouts have equal meshes for tp, whose process groups have different names."""
    layout = {"devices": 4, "job": {"global_batch": 2}, "tp": 2, "sequence_parallel": True}
    assert_ran_on_its_gpu(h100.run(small_run(**layout, pp=2), rank=3, steps=1, fault=fault))
    failure = h100.run(small_run(**layout), rank=3, steps=1).failure
    if fault is None:
        assert failure is None
    else:
        assert "Could not resolve the process group" in failure.traceback


# These cover what the best recipes leave out. Each has a GPU, a model, the job's settings and the
# recipe's fields. An expert's tokens are no multiple of any tile, and nor is a hidden size of 96.
LENGTHS = {"lengths": Lengths.assumed(70, 200)}
OTHER_RUNS = {
    "experts, blockwise": (
        "h100",
        SPARSE,
        {},
        {"ep": 2, "precision": "fp8", "scaling": "blockwise"},
    ),
    "experts, rowwise": ("mi300x", SPARSE, {}, {"precision": "fp8", "scaling": "rowwise"}),
    "experts, mxfp8": ("mi355x", replace(SPARSE, hidden=96), {}, {"precision": "mxfp8"}),
    "experts, nvfp4": ("b200", SPARSE, {}, {"precision": "nvfp4"}),
    "token rounding": (
        "h100",
        SPARSE,
        {"seq_len": 2048},
        {"token_rounding": True, "precision": "fp16"},
    ),
    "window": ("h100", replace(SMALL, sliding_window=64), {}, {"compile": True}),
    "window on rocm": ("mi300x", replace(SMALL, sliding_window=64, attention_sinks=True), {}, {}),
    "zero bubble": ("h100", SMALL, {}, {"pp": 2, "pp_schedule": "zero_bubble"}),
    "packed qlora": ("h100", SMALL, {**LENGTHS, "packing": True, "adapter": "qlora"}, {"zero": 3}),
    "padded dora": ("h100", SMALL, {**LENGTHS, "adapter": "dora"}, {"offload": "disk"}),
    "muon": ("h100", SMALL, {}, {"optimizer": "muon", "zero": 1}),
    "balanced muon": ("h100", SPARSE, {}, {"optimizer": "muon", "balanced_muon": True, "zero": 3}),
    "galore": ("h100", SMALL, {}, {"optimizer": "galore8bit"}),
    "8-bit step in backward": (
        "h100",
        SMALL,
        {"grad_clip": None},
        {"optimizer": "adamw8bit", "optimizer_in_backward": True, "zero": 3},
    ),
}


@heavy
@pytest.mark.parametrize("name", OTHER_RUNS)
def test_other_techniques_take_a_step(gpu_called, name):
    gpu, model, job, fields = OTHER_RUNS[name]
    record = gpu_called(gpu).run(
        small_run(gpu, model, job=job, **fields), rank=1, device_index=1, steps=1
    )
    assert_ran_on_its_gpu(record)
    assert len(record.steps) == 1
    assert_caches_were_emptied_around_the_communicator(record)


@heavy
@pytest.mark.parametrize(
    ("entry", "devices", "backend"),
    [
        ("autotune.trainers.gate.learn", 1, "nccl"),
        ("autotune.trainers.proxies.slice.time_slice", 2, "fake"),
    ],
)
def test_the_gate_and_a_slice_start_and_end_clean(h100, entry, devices, backend):
    record = h100.run(small_run(devices=devices, master_weights=False), entry)
    assert_ran_on_its_gpu(record)
    assert len(record.events) > 1
    assert_caches_were_emptied_around_the_communicator(record, backend)


@heavy
def test_a_calibration_reports_a_format_that_fails_and_keeps_the_others(gpu_called):
    from autotune.priors.calibration import calibrated
    from autotune.priors.inspection import failed_work

    run = small_run("b200", devices=1)
    record = gpu_called("b200").run(run, f"{CALIBRATION}.thoroughly", fault="mxfp4_refused")
    assert_ran_on_its_gpu(record)
    assert_caches_were_emptied_around_the_communicator(record)
    [calibration] = [event for event in record.events if isinstance(event, Calibration)]
    timed_formats = {timing.precision for timing in calibration.of("gemm")}
    assert timed_formats == set(run.problem.cluster.formats) - {"mxfp4"}
    assert failed_work(calibration) == [
        "matmul in mxfp4 failed at every size: NotImplementedError: No such kernel."
    ]
    assert "gemm_efficiency" in calibrated(run.problem.cluster, calibration)


@pytest.mark.parametrize(
    "entry", ["full.train", "gate.learn", "proxies.slice.time_slice", "calibration.measure.quickly"]
)
def test_nothing_starts_on_a_gpu_of_which_another_process_holds_a_quarter(h100, entry):
    record = h100.run(
        small_run(), f"autotune.trainers.{entry}", held_bytes=GPUS["h100"].total_memory // 4
    )
    [failure] = record.events
    assert (failure.status, failure.of_machine) == ("failed", True)
    assert "held outside this run" in failure.message
    assert record.calls == [*EMPTYING, "mem_get_info", *EMPTYING]


@pytest.mark.parametrize(
    ("fault", "held_gib", "status"),
    [
        ("step_runs_out_of_memory", 0, "oom"),
        ("step_runs_out_of_memory", 4, "failed"),
        ("communicator_runs_out_of_memory", 0, "failed"),
    ],
)
def test_an_oom_counts_against_the_recipe_only_if_it_had_the_gpu_to_itself(
    h100, fault, held_gib, status
):
    record = h100.run(small_run(), held_bytes=held_gib * GIB, fault=fault)
    assert (record.failure.status, record.failure.of_machine) == (status, status == "failed")
    assert record.calls[-3:] == EMPTYING
    assert record.bytes_left == 0


@heavy
def test_the_count_of_graphs_shows_layers_that_are_compiled_one_by_one(h100):
    run = small_run(compile=True, **FP8)
    assert h100.run(run, steps=1, fault="forward_set_on_instances").graphs == SMALL.layers


@heavy
@pytest.mark.parametrize("fault", ["cache_not_emptied", "model_kept_alive"])
def test_the_check_of_the_caches_can_fail(h100, fault):
    record = h100.run(small_run(), steps=1, fault=fault)
    assert_ran_on_its_gpu(record)
    with pytest.raises(AssertionError):
        assert_caches_were_emptied_around_the_communicator(record)


@heavy
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("rotation_left_on_the_host", "on the same device"),
        ("rotation_computed_on_the_host", "aten.cos"),
        ("rotation_on_the_first_gpu", "another rank's device"),
        ("figures_gathered_on_the_host", "NCCL takes no tensor"),
    ],
)
def test_the_check_of_the_devices_can_fail(h100, fault, complaint):
    record = h100.run(small_run(), rank=1, device_index=1, steps=1, fault=fault)
    with pytest.raises(AssertionError, match=complaint):
        assert_ran_on_its_gpu(record)


@heavy
def test_copies_from_memory_that_is_not_pinned_are_counted(h100):
    record = h100.run(small_run(offload="activations"), steps=1, fault="nothing_pinned")
    assert record.pageable_copies > 0
