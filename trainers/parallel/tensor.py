"""Tensor parallelism as in Megatron-LM, with sequence parallelism between the blocks and a vocabulary-parallel loss.

expert.py splits the routed experts.
"""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from autotune.schema.model import Model
from autotune.schema.recipe import Recipe

from ..blocks.mlp import MLP
from ..model import Decoder
from ..subclassing import change_class

Plan = dict[str, ParallelStyle]


class Placed(ParallelStyle):
    """Every parameter gets one placement. With `local_grad` the output is local, and its gradient is placed so."""

    def __init__(self, placement: Placement, *, local_grad: Placement | None = None) -> None:
        self.placement, self.local_grad = placement, local_grad

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def place(_: str, part: nn.Module, mesh: DeviceMesh) -> None:
            for name, parameter in list(part.named_parameters(recurse=False)):
                placed = distribute_tensor(parameter, mesh, [self.placement], src_data_rank=None)
                part.register_parameter(name, nn.Parameter(placed))

        if grad := self.local_grad:
            module.register_forward_hook(
                lambda _, __, output: output.to_local(grad_placements=[grad])
            )
        return distribute_module(module, device_mesh, place)


def apply_tp(decoder: Decoder, recipe: Recipe, tp_mesh: DeviceMesh | None) -> None:
    if recipe.tp == 1:
        return
    model = decoder.model
    residual = Shard(1) if recipe.sequence_parallel else Replicate()
    lookup = RowwiseParallel(input_layouts=Replicate(), output_layouts=residual)
    # The logits stay a DTensor, split by vocabulary, for loss_parallel. A fused loss comes out in their place.
    of_head = Replicate() if recipe.fused_loss else Shard(-1)
    head = ColwiseParallel(input_layouts=residual, output_layouts=of_head, use_local_output=False)
    outer_plan: Plan = {"embedding": lookup, "positions": lookup, "head": head}
    layer_plan = _attention_plan(model, residual)
    # A rank's router sees its own tokens, or its own part of the experts' output, so the gradient is a sum over ranks.
    layer_plan["mlp.routed.router.linear"] = SequenceParallel(sequence_dim=0, use_local_output=True)
    if recipe.sequence_parallel:
        outer_plan["norm"] = SequenceParallel()
        layer_plan |= dict.fromkeys(["attention_norm", "mlp_norm"], SequenceParallel())
        layer_plan |= dict.fromkeys(
            ["attention_post_norm", "mlp_post_norm"], SequenceParallel(use_local_output=True)
        )
    # Preparing a block's input once lets its projections share one collective, in forward and in backward.
    gather = PrepareModuleInput(input_layouts=(residual,), desired_input_layouts=(Replicate(),))
    mlp_plan: Plan = {
        "gate": ColwiseParallel(),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=residual),
    }

    _parallelize(decoder, tp_mesh, outer_plan)
    for layer in decoder.layers:
        _parallelize(layer, tp_mesh, layer_plan)
    for mlp in decoder.each(MLP):
        _parallelize(mlp, tp_mesh, {"": gather, **mlp_plan})
    if recipe.tp_overlap:
        for linear in decoder.each(nn.Linear):
            if isinstance(linear.bias, DTensor):
                change_class(linear, BiasLastLinear).residual = residual
    decoder.tie_embeddings()


class BiasLastLinear(nn.Linear):
    """Adds its bias after the collective, since the compiler overlaps one only with a bare matmul beside it."""

    residual: Placement

    def forward(self, x: Tensor) -> Tensor:
        product = F.linear(x, self.weight)
        assert isinstance(product, DTensor)
        if product.placements[0].is_partial():
            product = product.redistribute(placements=[self.residual])
        return product + self.bias


def _attention_plan(model: Model, residual: Placement) -> Plan:
    # A norm of each head sees only a rank's own. One of the full width needs them all.
    qk_norm = (
        SequenceParallel(sequence_dim=2, use_local_output=True)
        if model.qk_norm == "per_head"
        else PrepareModuleInputOutput(
            input_layouts=Shard(-1),
            desired_input_layouts=Replicate(),
            use_local_input=True,
            output_layouts=Replicate(),
            desired_output_layouts=Shard(2),
        )
    )
    parts: Plan = {
        **dict.fromkeys(["query", "key", "value", "key_value"], ColwiseParallel()),
        **dict.fromkeys(["query_norm", "key_norm"], qk_norm),
        **dict.fromkeys(["query_latent", "key_value_latent"], Placed(Replicate())),
        "rope_key": Placed(Replicate(), local_grad=Partial()),
        "sinks": Placed(Shard(0), local_grad=Shard(0)),
        "out": RowwiseParallel(output_layouts=residual),
    }
    gather = PrepareModuleInput(
        input_layouts=(residual, None), desired_input_layouts=(Replicate(), None)
    )
    return {"attention": gather, **{f"attention.{name}": style for name, style in parts.items()}}


def _parallelize(module: nn.Module, tp_mesh: DeviceMesh | None, plan: Plan) -> None:
    """A plan names every part that some architecture has."""
    for path, part in list(module.named_modules()):
        if path in plan and not isinstance(part, nn.Identity):
            parallelize_module(part, tp_mesh, plan[path], src_data_rank=None)
