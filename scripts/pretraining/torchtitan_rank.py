"""torchtitan's own `Trainer`, with made-up data and torch's flash kernel for FlexAttention."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchtitan.config import ConfigManager
from torchtitan.distributed import utils
from torchtitan.models.common.attention import FlexAttention
from torchtitan.models.common.decoder import Decoder
from torchtitan.protocols.module import Module
from torchtitan.trainer import Trainer

from pretraining.fake_gpu import StepTracer
from pretraining.tracing import Traced

# Torch 2.13 lacks what the default of `spmd_backend` needs.
ADDED_FLAGS = "--comm.mode fake_backend --parallelism.spmd_backend partial_dtensor"


def train(words: list[str]) -> Traced:
    """Train with these arguments of torchtitan.train, and return the rank's memory."""
    os.environ["NGPU"] = os.environ["WORLD_SIZE"]
    config = ConfigManager().parse_args([*words, *ADDED_FLAGS.split()])
    type(config.tokenizer).build = lambda *_, **__: None
    type(config.dataloader).build = _batches
    utils.set_determinism = utils.set_pg_timeouts = lambda *_, **__: None
    Module._init_self_parameters = lambda _: None  # fake weights have no values to draw
    Decoder.get_attention_masks = lambda *_, **__: None
    FlexAttention.forward = _flash_attention
    tracer = StepTracer()
    Trainer.train_step = tracer.wrap(Trainer.train_step)
    return tracer.run(lambda: config.build().train())


def _batches(
    _: object, *, seq_len: int, local_batch_size: int, **__: Any
) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    while True:
        tokens = torch.zeros(local_batch_size, seq_len, dtype=torch.long)
        positions = torch.arange(seq_len).repeat(local_batch_size, 1)
        yield {"input": tokens, "positions": positions}, tokens


def _flash_attention(
    self: object, q_BLNH: Tensor, k_BLNH: Tensor, v_BLNH: Tensor, **__: Any
) -> Tensor:
    """Return causal attention's output. torchtitan shards the arguments by these names."""
    inputs_BNLH = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
    out_BNLH, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*inputs_BNLH, is_causal=True)
    return out_BNLH.transpose(1, 2)
