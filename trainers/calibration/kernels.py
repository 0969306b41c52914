"""These microbenchmarks time the work of one device.

Each allocates its tensors only when its turn comes, so that one has the memory at a time.
"""

import os
import string
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F

from autotune.schema.calibration import Timing, small_job
from autotune.schema.cluster import Cluster
from autotune.schema.recipe import LOW_PRECISIONS, Precision
from autotune.schema.run import Run
from autotune.schema.units import MIB

from ..device import DTYPES
from ..offload.optimizer import prepare_thread
from ..parallel.data import prepare_micro_batch
from ..training import Training
from .sizes import device_tensor_bytes, host_tensor_bytes
from .timing import Call

# Each is tokens, outputs and inputs. The first shows the latency, and the rest have the shapes of
# layers and their gradients.
CPU_GEMMS = (
    (32, 32, 32),
    (256, 256, 256),
    (512, 1024, 256),
    (512, 256, 1024),
    (1024, 1024, 1024),
    (128, 2048, 512),
)
GPU_GEMMS = (
    (256, 256, 256),
    (2048, 2048, 2048),
    (8192, 4096, 1024),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
)
# Each is heads, sequence length and head size.
CPU_ATTENTION = ((8, 256, 64), (4, 1024, 64))
GPU_ATTENTION = ((64, 2048, 128), (32, 8192, 128), (64, 4096, 64))
ACTIVATION_BYTES = 2 * MIB
GATED_TENSORS = 14  # that a gated activation reads and writes, in forward and backward
HOST_BYTES = 64 * MIB
ADAMW_BYTES = 28  # that its step moves for each element

BenchmarkSetup = Callable[[], AbstractContextManager[Call]]
"""It allocates a benchmark's tensors, and gives the call to time."""
Benchmark = tuple[Timing, BenchmarkSetup]


def benchmarks(cluster: Cluster, device: torch.device, *, quick: bool) -> Iterator[Benchmark]:
    """Yield each benchmark as a Timing without times, and the function that sets it up."""
    yield from _compute_benchmarks(cluster, device, quick=quick)
    for size_bytes in device_tensor_bytes(device):
        yield Timing(work="memory", shape=(3 * size_bytes,)), partial(_sum, size_bytes, device)
    if device.type == "cpu":  # its elementwise kernels are bound by arithmetic too
        precision = cluster.default_precision
        gated = Timing(
            work="memory", shape=(GATED_TENSORS * ACTIVATION_BYTES,), precision=precision
        )
        yield gated, partial(_gated_activation, DTYPES[precision])
        yield Timing(work="launch", shape=()), partial(_small_micro_batch, cluster, device)
    yield from _host_benchmarks(cluster, device, quick=quick)


def _compute_benchmarks(
    cluster: Cluster, device: torch.device, *, quick: bool
) -> Iterator[Benchmark]:
    on_cpu = device.type == "cpu"
    gemm_shapes = CPU_GEMMS if on_cpu else GPU_GEMMS
    attention_shapes = CPU_ATTENTION if on_cpu else GPU_ATTENTION
    default = cluster.default_precision
    precisions: list[Precision] = ["fp32", default] if quick else ["fp32", *cluster.formats]
    for precision in dict.fromkeys(precisions):
        if cluster.emulates(precision):
            continue
        for shape in gemm_shapes:
            timing = Timing(work="gemm", shape=shape, precision=precision)
            yield timing, partial(_gemm, shape, precision, device)
    for shape in attention_shapes:
        timing = Timing(work="attention", shape=shape, precision=default)
        yield timing, partial(_attention, shape, default, device)


def _host_benchmarks(cluster: Cluster, device: torch.device, *, quick: bool) -> Iterator[Benchmark]:
    yield Timing(work="host_link", shape=(2 * HOST_BYTES,)), partial(_host_round_trip, device)
    elements = host_tensor_bytes(device, cluster.devices_on_a_node) // torch.float32.itemsize
    host_step = Timing(work="host_step", shape=(elements * ADAMW_BYTES,))
    yield host_step, partial(_host_step, elements, cluster, device)
    if not quick:
        disk = Timing(work="disk", shape=(2 * HOST_BYTES,))
        yield disk, partial(_disk_round_trip, cluster.disk_path)


def _gemm(
    shape: tuple[int, int, int], precision: Precision, device: torch.device
) -> AbstractContextManager[Call]:
    m, n, k = shape
    a_MK, b_NK = (torch.randn(rows, k, device=device, dtype=DTYPES[precision]) for rows in (m, n))
    if precision not in LOW_PRECISIONS:
        return nullcontext(partial(F.linear, a_MK, b_NK))
    from ..precision.native import cast_for_matmul  # nothing else here needs torchao

    format_name = "fp8-tensorwise" if precision == "fp8" else precision
    return nullcontext(cast_for_matmul(format_name, a_MK, b_NK, "output"))


def _attention(
    shape: tuple[int, int, int], precision: Precision, device: torch.device
) -> AbstractContextManager[Call]:
    q, k, v = (
        torch.randn(1, *shape, device=device, dtype=DTYPES[precision], requires_grad=True)
        for _ in range(3)
    )
    grad = torch.randn_like(q)

    def forward_and_backward() -> None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.autograd.grad(out, (q, k, v), grad)

    return nullcontext(forward_and_backward)


def _sum(size_bytes: int, device: torch.device) -> AbstractContextManager[Call]:
    a, b = (torch.ones(size_bytes // torch.float32.itemsize, device=device) for _ in range(2))
    return nullcontext(partial(torch.add, a, b))


def _gated_activation(dtype: torch.dtype) -> AbstractContextManager[Call]:
    gate, up, grad = (
        torch.randn(ACTIVATION_BYTES // dtype.itemsize, dtype=dtype, requires_grad=True)
        for _ in range(3)
    )
    return nullcontext(lambda: torch.autograd.grad(F.silu(gate) * up, (gate, up), grad))


def _small_micro_batch(cluster: Cluster, device: torch.device) -> AbstractContextManager[Call]:
    """Set up a micro-batch of the real trainer, whose time is all launch overhead.

    It is never a step's last, and so waits for no other rank.
    """
    problem, recipe = small_job(cluster)
    run = Run(problem=problem, recipe=recipe, steps=3, warmup_steps=2, text=string.printable)
    training = Training(run, device)
    training.materialize()
    prepare_micro_batch(training.decoder, recipe, last=False)
    tokens_BS = torch.arange(problem.job.seq_len)[None]
    return nullcontext(lambda: training.decoder(tokens_BS, tokens_BS).backward())


def _host_round_trip(device: torch.device) -> AbstractContextManager[Call]:
    on_device = torch.ones(HOST_BYTES, dtype=torch.uint8, device=device)
    on_host = torch.ones(HOST_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return nullcontext(lambda: on_device.copy_(on_host.copy_(on_device)))


@contextmanager
def _host_step(elements: int, cluster: Cluster, device: torch.device) -> Iterator[Call]:
    weights = torch.ones(elements)
    weights.grad = torch.ones_like(weights)
    optimizer = torch.optim.AdamW([weights], fused=True)
    prepare = partial(prepare_thread, device, cluster.devices_on_a_node)
    with ThreadPoolExecutor(1, initializer=prepare) as thread:
        yield lambda: thread.submit(optimizer.step).result()


@contextmanager
def _disk_round_trip(folder: str | None) -> Iterator[Call]:
    def call() -> None:
        os.pwrite(file.fileno(), content, 0)
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # or it would be read from memory
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.preadv(file.fileno(), [content], 0)

    content = bytearray(os.urandom(HOST_BYTES))  # a file system may compress
    with tempfile.TemporaryFile(dir=folder) as file:
        yield call
