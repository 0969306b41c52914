"""Adapt torchtitan to the fake GPU. Its own `Trainer` runs, built from the user's own config."""

import tempfile
from collections.abc import Iterator
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from ..attach.patching import wrap
from ..fake_gpu.driver import nothing
from . import torchtitan_0_4_rank
from .libraries import when_imported
from .messages import CannotFollow, RankLaunch
from .newer_torch import provide_imports
from .peer_stages import answer_for_peers
from .steps import TRACED_STEP, StepTracer

PLAIN_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")


def adapt(launch: RankLaunch, tracer: StepTracer) -> None:
    """Change torchtitan as the script imports it."""

    def adapt_trainer(module: Any) -> None:
        is_0_4 = hasattr(module, "TrainingEngine")
        build = torchtitan_0_4_rank.build if is_0_4 else partial(_build, module)
        wrap(module.Trainer, "__init__", partial(build, tracer))
        wrap(module.Trainer, "train_step", partial(_step, tracer))

    answer_for_peers(Path(tempfile.gettempdir()))
    when_imported("torchtitan", _require_release)
    when_imported("torchtitan.trainer", adapt_trainer)


def _require_release(package: Any) -> None:
    """Raise CannotFollow unless its trainer is 0.3's or 0.4's. A checkout states no version."""
    folder = Path(package.__path__[0])
    if (folder / "training_engine.py").exists():
        provide_imports()
    if not (folder / "trainer.py").exists():
        raise CannotFollow("a torchtitan before 0.3, since it follows only 0.3 and 0.4")


def _build(module: Any, tracer: StepTracer, init: Any, trainer: Any, config: Any) -> None:
    from torchtitan.distributed import utils
    from torchtitan.protocols.module import Module

    if reasons := list(_unfollowed(module, config)):
        raise CannotFollow(*reasons)
    type(config.tokenizer).build = nothing
    type(config.dataloader).build = _batches
    config.model_spec.state_dict_adapter = None  # it reads the index of the user's weights
    config.training.steps = max(config.training.steps, TRACED_STEP)
    utils.set_determinism = utils.set_pg_timeouts = nothing
    Module._init_self_parameters = nothing  # fake weights have no values to draw
    tracer.stand_ins += _stand_ins(module, config)
    init(trainer, config)


def _unfollowed(module: Any, config: Any) -> Iterator[str]:
    if config.compile.enable:
        yield "--compile.enable, since the compiler plans its own buffers"
    if module.has_quantization(config.model_spec.model):
        yield "a quantised model, whose kernels need a GPU"
    if config.training.enable_cpu_offload:
        yield "--training.enable_cpu_offload, which holds real tensors on the host"
    takes_micro_batches = "arg_mbs" in signature(PipelineScheduleSingle.step).parameters
    if config.parallelism.pipeline_parallel_degree > 1 and not takes_micro_batches:
        yield f"pipeline parallelism, which this torchtitan cannot run on torch {torch.__version__}"
    if config.parallelism.context_parallel_degree > 1:
        yield "torchtitan's context parallelism, which shards the values of the attention mask"
    for name in _dispatchers(config).difference(PLAIN_DISPATCHERS):
        yield f"{name}, whose kernels need a GPU"


def _dispatchers(config: Any) -> set[str]:
    """Return the names of the classes that send tokens to the model's experts."""
    from torchtitan.models.common.token_dispatcher import LocalTokenDispatcher

    found = config.model_spec.model.traverse(LocalTokenDispatcher.Config)
    return {type(part).__qualname__.partition(".")[0] for _, part, _, _ in found}


def _stand_ins(module: Any, config: Any) -> Iterator[str]:
    """Replace what needs a GPU or a later torch, and yield what stands in for it."""
    from torchtitan.models.common.attention import FlexAttention, VarlenAttention
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.tools import utils

    utils.get_cuda_flash_attention_impl = nothing  # or varlen would import FlashAttention-3 or -4
    model = config.model_spec.model
    for kind in (FlexAttention, VarlenAttention):
        if any(model.traverse(kind.Config)):
            Decoder.get_attention_masks = nothing
            kind.forward = _flash_attention
            yield f"torch's flash attention in place of {kind.__name__}"
    if config.parallelism.spmd_backend != "partial_dtensor":
        yield f"the SPMD backend partial_dtensor in place of {config.parallelism.spmd_backend}"
        config.parallelism.spmd_backend = "partial_dtensor"
    if not config.training.disable_cuda_graphs:
        # One graph holds all of forward and backward, so its pool is as large as their peak.
        module.wrap_with_cuda_graph = lambda forward_and_backward: forward_and_backward
        yield "an eager step in place of the CUDA graph that captures it"
    if _dispatchers(config):
        yield "equal loads on the experts in place of the router's choices"


def _step(tracer: StepTracer, train_step: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the step with no more micro-batches than it needs to reach its peak."""
    stated = trainer.gradient_accumulation_steps
    trainer.gradient_accumulation_steps = min(stated, 2 if tracer.step else 1)
    result = tracer.counted_step(train_step, trainer, *args, **kwargs)
    trainer.gradient_accumulation_steps = stated
    return result


def _batches(
    _: object, *, seq_len: int, local_batch_size: int, **__: Any
) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    while True:
        tokens = torch.zeros(local_batch_size, seq_len, dtype=torch.long)
        positions = torch.arange(seq_len).repeat(local_batch_size, 1)
        yield {"input": tokens, "positions": positions}, tokens


def _flash_attention(
    self: object,
    q_BLNH: Tensor,
    k_BLNH: Tensor,
    v_BLNH: Tensor,
    *,
    out_transform: Any = None,
    **__: Any,
) -> Any:
    """Return causal attention's output. torchtitan shards the arguments by these names."""
    inputs_BNLH = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    out_BNLH, log_sum_exp_BNL, *_ = flash(*inputs_BNLH, is_causal=True)
    if out_transform:
        return out_transform(out_BNLH.transpose(1, 2), log_sum_exp_BNL.transpose(1, 2))
    return out_BNLH.transpose(1, 2)
