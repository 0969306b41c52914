"""Tensor parallelism as in Megatron-LM, with sequence parallelism between the blocks and a vocabulary-parallel loss."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from autotune.schema.recipe import Recipe

from ..model import Decoder


def apply_tp(decoder: Decoder, recipe: Recipe, tp_mesh: DeviceMesh) -> None:
    if recipe.tp == 1:
        return
    model = decoder.model
    residual = Shard(1) if recipe.sequence_parallel else Replicate()
    into_residual = RowwiseParallel(output_layouts=residual)
    lookup = RowwiseParallel(input_layouts=Replicate(), output_layouts=residual)

    # The logits stay a DTensor, split by vocabulary, for loss_parallel.
    outer_plan: dict[str, ParallelStyle] = {
        "embedding": lookup,
        "head": ColwiseParallel(input_layouts=residual, output_layouts=Shard(-1), use_local_output=False),
    }
    # Preparing a block's input once lets its projections share one collective, in forward and in backward.
    layer_plan: dict[str, ParallelStyle] = {
        "attention": PrepareModuleInput(input_layouts=(residual, None), desired_input_layouts=(Replicate(), None)),
        "attention.query": ColwiseParallel(),
        "attention.key": ColwiseParallel(),
        "attention.value": ColwiseParallel(),
        "attention.out": into_residual,
        "mlp": PrepareModuleInput(input_layouts=(residual,), desired_input_layouts=(Replicate(),)),
        "mlp.up": ColwiseParallel(),
        "mlp.down": into_residual,
    }
    if model.learned_positions:
        outer_plan["positions"] = lookup
    if model.gated_mlp:
        layer_plan["mlp.gate"] = ColwiseParallel()
    if model.qk_norm == "per_head":
        # Each rank sees only its own heads, so the shared weight's gradient is a sum over ranks.
        over_heads = SequenceParallel(sequence_dim=2, use_local_output=True)
        layer_plan |= {"attention.query_norm": over_heads, "attention.key_norm": over_heads}
    if recipe.sequence_parallel:
        outer_plan["norm"] = layer_plan["attention_norm"] = layer_plan["mlp_norm"] = SequenceParallel()

    parallelize_module(decoder, tp_mesh, outer_plan, src_data_rank=None)
    for layer in decoder.layers:
        parallelize_module(layer, tp_mesh, layer_plan, src_data_rank=None)
    decoder.tie_embeddings()
