"""Adapt the `Trainer` of torchtitan 0.4 to the fake GPU."""

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..fake_gpu.driver import nothing
from .messages import CannotFollow
from .newer_torch import is_torch_older, use_older_fsdp
from .steps import TRACED_STEP, StepTracer

PLAIN_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")
_placeholder_storages: WeakSet[torch.UntypedStorage] = WeakSet()


def build(tracer: StepTracer, init: Any, trainer: Any, config: Any) -> None:
    """Build the trainer without data, files or GPU kernels."""
    from torchtitan.distributed import fsdp, utils
    from torchtitan.models.base.module import Module

    if reasons := list(_unfollowed(config)):
        raise CannotFollow(*reasons)
    type(config.tokenizer).build = nothing
    type(config.dataloader).build = _batches
    config.model._owner.state_dict_adapter_cls = None  # it reads the index of the user's weights
    config.checkpointer = config.validator = None
    config.training.steps = max(config.training.steps, TRACED_STEP)
    utils.set_determinism = utils.set_pg_timeouts = nothing
    Module._init_self_parameters = nothing  # fake weights have no values to draw
    _use_fake_placeholders()
    if is_torch_older():
        use_older_fsdp(fsdp)
    tracer.stand_ins += _stand_ins(config)
    init(trainer, config)


def _unfollowed(config: Any) -> Iterator[str]:
    from torchtitan.models.common.attention import LinearAttention
    from torchtitan.training_engine import has_quantization

    if has_quantization(config.model):
        yield "a quantised model, whose kernels need a GPU"
    if config.training.enable_cpu_offload:
        yield "training.enable_cpu_offload, which holds real tensors on the host"
    if config.parallelism.pipeline_parallel_degree > 1:
        yield "a pipeline in torchtitan 0.4"
    if config.parallelism.context_parallel_degree > 1:
        yield "torchtitan's context parallelism, which shards the values of the attention mask"
    if any(config.model.traverse(LinearAttention.Config)):
        yield "linear attention, whose kernels need a GPU"
    if config.dist_moe_runtime is not None:
        yield "Dist-MoE, whose kernels need a GPU"
    for name in _dispatchers(config).difference(PLAIN_DISPATCHERS):
        yield f"{name}, whose kernels need a GPU"


def _dispatchers(config: Any) -> set[str]:
    from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

    return {
        part._owner.__name__ for _, part, *_ in config.model.traverse(LocalTokenDispatcher.Config)
    }


def _stand_ins(config: Any) -> Iterator[str]:
    """Replace what needs a GPU, and yield what stands in for it."""
    from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.tools import utils

    utils.get_cuda_flash_attention_impl = nothing
    Decoder._get_attention_metadata = lambda *_, **__: _NoMetadata()
    for kind in (FlexInnerAttention, VarlenInnerAttention):
        if any(config.model.traverse(kind.Config)):
            kind.forward = _flash_attention
            yield f"torch's flash attention in place of {kind.__name__}"
    if config.model.local_compile_regions:
        regions = ", ".join(config.model.local_compile_regions)
        yield f"plain code in place of the compiled {regions}"
        config.model.local_compile_regions = []
    if not config.training.disable_cuda_graphs:
        config.training.disable_cuda_graphs = True
        yield "an eager step in place of the CUDA graph that captures it"
    if _dispatchers(config):
        yield "equal loads on the experts in place of the router's choices"


class _NoMetadata(dict[type, None]):
    """Whatever the kind of attention, it gets no mask."""

    def __missing__(self, kind: type) -> None:
        return None


def _use_fake_placeholders() -> None:
    """Replace torch_remat's tensors without data, whose null pointer a fake tensor cannot have."""
    replacements = {"_make_placeholder_tensor": _placeholder, "_is_placeholder": _is_placeholder}
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_remat."):
            for function in replacements.keys() & vars(module).keys():
                setattr(module, function, replacements[function])


def _placeholder(metadata: Any, message: str, *, requires_grad: bool = False) -> Tensor:
    one_element = torch.empty((), dtype=metadata.dtype, device=metadata.device)
    _placeholder_storages.add(one_element.untyped_storage())
    return one_element.expand(metadata.shape).requires_grad_(requires_grad)


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _placeholder_storages


def _batches(
    _: object, *, max_context_length: int, num_tokens_per_microbatch: int, **__: Any
) -> Iterator[Any]:
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    tokens = torch.zeros(num_tokens_per_microbatch, dtype=torch.long)
    while True:
        yield TokenizedTrainingMicrobatch(
            input=tokens,
            labels=tokens,
            positions=torch.arange(len(tokens)) % max_context_length,
            padding_mask=tokens.bool(),
            loss_token_counts=torch.tensor(len(tokens)),
            routing_token_counts=torch.tensor([len(tokens)]),
        )


def _flash_attention(
    self: object,
    q_THK: Tensor,
    k_THK: Tensor,
    v_THV: Tensor,
    *,
    out_transform: Any = None,
    **_: Any,
) -> Any:
    """Return causal attention's output, with all the tokens as one sequence."""
    inputs_1HTK = (tensor.transpose(0, 1)[None] for tensor in (q_THK, k_THK, v_THV))
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    out_1HTK, log_sum_exp_1HT, *_rest = flash(*inputs_1HTK, is_causal=True)
    out_THV = out_1HTK[0].transpose(0, 1)[..., : v_THV.shape[-1]]
    return out_transform(out_THV, log_sum_exp_1HT[0].T) if out_transform else out_THV
