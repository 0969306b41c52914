"""Every private or version-dependent torch API that the trainers use. Tests pin each one's behaviour."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch._dynamo.utils import counters
from torch._functorch import partitioners
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed import _functional_collectives, _symmetric_memory
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, schedules
from torch.distributed.tensor import DTensor, _collective_utils, _redistribute, _sharding_prop
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from autotune.schema.readings import CollectiveKind

# Torch 2.13 deprecates the old names, and 2.11 lacks the new ones.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

__all__ = [
    "ALL_GATHER",
    "STAGE_PASSES",
    "WAIT",
    "WRITING_COLLECTIVES",
    "Call",
    "TorchDispatchMode",
    "active_fake_mode",
    "all_gather_single",
    "all_to_all",
    "async_tp_options",
    "block_scaled_matmul",
    "clear_dtensor_caches",
    "clear_dtensor_caches_of_backward",
    "collective_call",
    "compiled_buffers_dispatched",
    "fake_results_uncached",
    "fake_tensors",
    "flash_by_document",
    "flash_with_window",
    "graphs_compiled",
    "integer_weights_shardable",
    "is_fake",
    "is_traceable_wrapper_subclass",
    "kernels_wrapped",
    "mx_matmul",
    "one_f_one_b",
    "random_state_not_replayed",
    "reduce_scatter_single",
    "release_cached_gpu_memory",
    "replicate",
    "resharding_to",
    "sends_held",
    "tree_leaves",
    "trust_stated_shapes",
    "unset_fake_temporarily",
]


def all_to_all(
    rows: Tensor, mesh: DeviceMesh, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """So many rows to and from each rank, or equal parts. It has a gradient, and can be compiled."""
    result: Tensor = _functional_collectives.all_to_all_single(rows, received, sent, mesh)
    return (
        result.trigger_wait()
        if isinstance(result, _functional_collectives.AsyncCollectiveTensor)
        else result
    )


def flash_with_window(
    q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, scale: float, window: int
) -> Tensor:
    """The CUDA kernel under scaled_dot_product_attention, with the window that the public function lacks."""
    length = q_BSHK.shape[1]
    outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
        *(q_BSHK, k_BSHK, v_BSHK, None, None, length, length),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1,
        window_size_right=0,
    )
    return outputs[0]


def flash_by_document(
    q_THK: Tensor, k_THK: Tensor, v_THK: Tensor, starts: Tensor, longest: int, window: int | None
) -> Tensor:
    """The same kernel on sequences that lie end to end. `starts` are int32, and close with the end of the last."""
    outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
        *(q_THK, k_THK, v_THK, starts, starts, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return outputs[0]


def _typed(codes: Tensor) -> Tensor:
    """The compiler cannot write code for packed 4-bit values, or for MX scales, so they come as plain bytes."""
    return codes.view(torch.float4_e2m1fn_x2) if codes.dtype == torch.uint8 else codes


def _mx(a_MK: Tensor, b_NK: Tensor, scales_a: Tensor, scales_b: Tensor) -> Tensor:
    """The calls that torchao makes. Only CUDA's MXFP4 needs the newer one, which sizes ROCm's scales wrongly."""
    a_MK, b_NK = _typed(a_MK), _typed(b_NK)
    scales_a, scales_b = scales_a.view(torch.float8_e8m0fnu), scales_b.view(torch.float8_e8m0fnu)
    if torch.version.hip or a_MK.dtype != torch.float4_e2m1fn_x2:
        return torch._scaled_mm(a_MK, b_NK.T, scales_a, scales_b, out_dtype=torch.bfloat16)
    kind, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(
        a_MK, b_NK.T, scales_a, kind, scales_b, kind, swizzle, swizzle, output_dtype=torch.bfloat16
    )


# An operator of our own, because the compiler's check of torch's counts two packed 4-bit values as one, and refuses.
mx_matmul = torch.library.custom_op("autotune::mx_matmul", _mx, mutates_args=())


@mx_matmul.register_fake
def _(a_MK: Tensor, b_NK: Tensor, scales_a: Tensor, scales_b: Tensor) -> Tensor:
    if (
        a_MK.dtype == torch.uint8 and not torch.version.hip
    ):  # the one call that torch checks wrongly
        return a_MK.new_empty(a_MK.shape[0], b_NK.shape[0], dtype=torch.bfloat16)
    return _mx(a_MK, b_NK, scales_a, scales_b)


def _block_scaled(
    a_MK: Tensor, b_NK: Tensor, scales: list[Tensor], kinds: list[int], swizzles: list[int]
) -> Tensor:
    """The first half of each list is for `a_MK`."""

    def halves(values: list[Any]) -> tuple[list[Any], list[Any]]:
        return values[: len(values) // 2], values[len(values) // 2 :]

    (scales_a, scales_b), (kinds_a, kinds_b) = (
        halves(scales),
        halves([F.ScalingType(kind) for kind in kinds]),
    )
    swizzles_a, swizzles_b = halves([F.SwizzleType(swizzle) for swizzle in swizzles])
    return F.scaled_mm(
        _typed(a_MK), _typed(b_NK).T, scales_a, kinds_a, scales_b, kinds_b, swizzles_a, swizzles_b
    )


# Our own too: the compiler refuses swizzled scales, and hands blockwise ones to the older call in the wrong shape.
block_scaled_matmul = torch.library.custom_op(
    "autotune::block_scaled_matmul", _block_scaled, mutates_args=()
)
block_scaled_matmul.register_fake(_block_scaled)


def one_f_one_b(
    stage: PipelineStage, micro_batches: int, loss: Callable[..., Tensor]
) -> Schedule1F1B:
    """Torch's schedule runs fewer micro-batches than stages correctly, but its constructor refuses them."""
    schedule = Schedule1F1B(stage, max(micro_batches, stage.num_stages), loss, scale_grads=False)
    schedule._n_microbatches = micro_batches
    return schedule


@contextmanager
def resharding_to(groups: DeviceMesh) -> Iterator[int]:
    """Have `fully_shard` keep its second copy on this mesh, and yield the size to give as `reshard_after_forward`.

    Left alone it makes new process groups for every layer, and hangs beside ep, whose ranks ask for different ones.
    """
    with mock.patch.object(_fsdp_init, "DeviceMesh", return_value=groups):
        yield groups.size(1)


def integer_weights_shardable() -> AbstractContextManager[Any]:
    """Torch 2.11's `fully_shard` makes each shard trainable before it freezes it, which QLoRA's bytes cannot be."""
    return mock.patch.object(
        torch.nn.Parameter.__new__, "__defaults__", (None, False)
    )  # data, requires_grad


def async_tp_options(tp_mesh: DeviceMesh) -> dict[str, Any]:
    """The compiler's options that cut each gather or scatter, and the matmul beside it, into pieces that overlap."""
    # This is deprecated as needless, but without it the compiler's pass silently changes nothing.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        _symmetric_memory.enable_symm_mem_for_group(tp_mesh.get_group().group_name)
    return {"_micro_pipeline_tp": True}


@contextmanager
def kernels_wrapped(
    ops: Sequence[Any], device_key: str, wrapper: Callable[..., Any]
) -> Iterator[None]:
    """In here, on every thread, a device's kernel for each operator is `wrapper(op, its own kernel, *arguments)`."""

    def wrapped(op: Any, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(op, partial(kernel.call_boxed, keys), *args, **kwargs)

    with torch.library._scoped_library(ops[0].namespace, "IMPL") as library:
        with warnings.catch_warnings(
            action="ignore", category=UserWarning
        ):  # that a kernel is overridden
            for op in ops:
                kernel = torch.library.get_kernel(op, device_key)
                library.impl(op, partial(wrapped, op, kernel), device_key, with_keyset=True)
        yield


@contextmanager
def fake_tensors() -> Iterator[None]:
    """In here, new tensors have a shape and no memory. Meshes and parallel plans must be made before."""
    mode, swap = FakeTensorMode(allow_non_fake_inputs=True), torch.utils.swap_tensors

    def forget_and_swap(one: Tensor, other: Tensor) -> None:
        """The mode remembers new tensors by weak references, and a tensor that has one cannot be swapped."""
        mode.fake_tensor_converter.tensor_memo.clear()
        swap(one, other)  # type: ignore[no-untyped-call]

    # DTensor would infer its shapes in our mode, and its tensors of the global size would count as the rank's.
    own_mode = mock.patch.object(_sharding_prop, "detect_fake_mode", lambda *_: None)
    with own_mode, mock.patch.object(torch.utils, "swap_tensors", forget_and_swap), mode:
        yield


def fake_results_uncached() -> AbstractContextManager[Any]:
    return mock.patch.object(active_fake_mode(), "cache_enabled", False)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def trust_stated_shapes(schedule: Any) -> None:
    """Torch 2.13's stages vote on that through `recv`, and without peers they would allocate by an unwritten size."""

    def without_a_vote(stages: list[Any], *_: Any, **__: Any) -> None:
        for stage in stages:
            stage._inference_mode = schedules.InferenceMode.STATIC  # type: ignore[attr-defined]

    schedule._warmup_p2p = without_a_vote


def sends_held() -> AbstractContextManager[Any]:
    """A real send keeps its tensor for as long as the schedule keeps its handle, which may be the whole step."""
    start = schedules._batch_p2p

    def holding(ops: list[dist.P2POp], *args: Any, **kwargs: Any) -> list[Any]:
        return [SimpleNamespace(wait=work.wait, ops=ops) for work in start(ops, *args, **kwargs)]

    return mock.patch.object(schedules, "_batch_p2p", holding)


class Call(NamedTuple):
    """Of a collective."""

    kind: CollectiveKind
    inputs: list[Tensor]
    outputs: list[Tensor]  # those that it was given to write to
    group: dist.ProcessGroup


# Each operator's kind, and the arguments that are its input and its output.
COLLECTIVES: dict[str, tuple[CollectiveKind, int, int | None]] = {
    "c10d::_allgather_base_": ("all_gather", 1, 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "c10d::allreduce_": ("all_reduce", 0, None),
    "c10d::alltoall_base_": ("all_to_all", 1, 0),
    "c10d::broadcast_": ("broadcast", 0, None),
    "c10d::send": ("send", 0, None),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", 0, None),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", 0, None),
    "_c10d_functional::all_gather_into_tensor_out": ("all_gather", 0, None),
    "_c10d_functional::all_reduce": ("all_reduce", 0, None),
    "_c10d_functional::all_reduce_": ("all_reduce", 0, None),
    "_c10d_functional::all_to_all_single": ("all_to_all", 0, None),
}
# What a schedule calls on a stage. Each takes the micro-batch's number first.
STAGE_PASSES: dict[str, Literal["forward", "backward"]] = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "backward",
}
WAIT = torch.ops._c10d_functional.wait_tensor.default
ALL_GATHER = torch.ops.c10d._allgather_base_.default
WRITING_COLLECTIVES = [
    getattr(torch.ops.c10d, name).default
    for name in ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_base_")
]


def collective_call(op: Any, args: Sequence[Any]) -> Call | None:
    if (known := COLLECTIVES.get(op.name())) is None:
        return None
    kind, source, target = known
    if op.namespace == "c10d":
        group = dist.ProcessGroup.unbox(
            next(each for each in args if isinstance(each, torch.ScriptObject))
        )
    else:
        group = _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]  # type: ignore[arg-type]
    return Call(kind, tree_leaves(args[source]), [] if target is None else [args[target]], group)


def graphs_compiled() -> int:
    return int(counters["stats"]["unique_graphs"])


def random_state_not_replayed() -> AbstractContextManager[Any]:
    """Code that is compiled in here recomputes as `preserve_rng_state=False` asks, which the compiler ignores.

    It takes attention to be random, even without dropout, and saves the generator's state for it.
    Beside tensor parallelism, torch 2.13 then mixes that state up with the saved mesh, and fails.
    """
    return mock.patch.object(partitioners, "has_recomputable_rng_ops", lambda _: False)


def compiled_buffers_dispatched() -> AbstractContextManager[Any]:
    """CPU code that is compiled in here allocates by an operator, which a dispatch mode sees, not by a shortcut."""

    def allocate(size: list[int], stride: list[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, stride, dtype=dtype)

    return mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)


def release_cached_gpu_memory() -> None:
    torch._C._cuda_clearCublasWorkspaces()  # each would pin the whole segment that it was cut from
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # what offload had pinned


def clear_dtensor_caches() -> None:
    """Each of these keeps a mesh, and so its process groups, alive; the first two hand stale groups to the next run."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    propagator._propagate_tensor_meta_cached.cache_clear()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def clear_dtensor_caches_of_backward(device: torch.device) -> None:
    """Each thread has its own sharding caches, and a GPU's backward runs on a thread that outlives the run."""
    nothing = torch.empty(0, device=device, requires_grad=True)
    nothing.register_hook(lambda _: clear_dtensor_caches())
    nothing.backward(torch.empty_like(nothing))
