"""These stand in for the parts of a CUDA build that choose or generate kernels."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

aten = torch.ops.aten
MOST_FLASH_HEAD_SIZE = 256


def registered_kernels() -> torch.library.Library:
    """Return a library whose kernels last as long as it does."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    # If this has a CUDA kernel, autograd takes the fused backward, as on a GPU.
    library.impl("_fused_rms_norm", _never_called, "CUDA")
    return library


def _never_called(*_: Any, **__: Any) -> NoReturn:
    raise AssertionError("A fake tensor reached a real kernel.")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Choose a kernel by torch's rules, but never fall back to the one that holds every score."""
    backends = torch.backends.cuda
    if backends.cudnn_sdp_enabled() and not backends.flash_sdp_enabled():
        assert query.dtype != torch.float32, "No available kernel: cuDNN takes only 16 bits."
        return aten._scaled_dot_product_cudnn_attention(
            query, key, value, _bias(attn_mask, query), True, dropout_p, is_causal, scale=scale
        )[0]
    if not backends.flash_sdp_enabled():
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    suits_flash = query.dtype != torch.float32 and query.shape[-1] <= MOST_FLASH_HEAD_SIZE
    if suits_flash and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(
            query, key, value, dropout_p, is_causal, scale=scale
        )[0]
    assert backends.mem_efficient_sdp_enabled(), (
        "No available kernel: FlashAttention cannot run it."
    )
    assert query.shape[1] == key.shape[1], "Only FlashAttention takes grouped queries."
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, _bias(attn_mask, query), True, dropout_p, is_causal, scale=scale
    )[0]


def _bias(attn_mask: Tensor | None, query: Tensor) -> Tensor | None:
    """Return a mask as the kernels take it, which is as a term to add to each head's scores."""
    if attn_mask is None:
        return None
    return torch.zeros_like(attn_mask, dtype=query.dtype).expand(-1, query.shape[1], -1, -1)


def tracing_backend(note_operator: Callable[[str], None]) -> Any:
    """Return a backend that traces and partitions as Inductor does, but writes no Triton."""

    def compile_graph(module: Any, _: object) -> Any:
        for node in module.graph.nodes:
            note_operator(str(node.target))
        _only_allocate_outputs(module)
        return make_boxed_func(module.forward)

    return aot_autograd(
        fw_compiler=compile_graph,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )


def _only_allocate_outputs(module: Any) -> None:
    """Make the graph allocate its outputs and compute nothing.

    Tracing has checked every operator, and to run them in each layer would take most of the time.
    """
    graph, output = module.graph, module.graph.output_node()
    for node in output.all_input_nodes:
        value = node.meta.get("val")
        if node.op == "placeholder" or not isinstance(value, torch.Tensor):
            continue
        if all(isinstance(size, int) for size in (*value.shape, *value.stride())):
            with graph.inserting_before(output):
                options = {"dtype": value.dtype, "device": value.device}
                empty = graph.call_function(
                    torch.empty_strided, (tuple(value.shape), value.stride()), options
                )
            output.replace_input_with(node, empty)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    module.recompile()
