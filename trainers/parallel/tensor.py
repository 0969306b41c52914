"""Tensor parallelism works as in Megatron-LM.

It has optional sequence parallelism between the blocks, and a vocabulary-parallel loss. expert.py
splits the routed experts.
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

TensorPlan = dict[str, ParallelStyle]
"""It gives the style of each submodule by its path, and "" is the module itself."""


class Placed(ParallelStyle):
    """This style gives every parameter of a module the same placement.

    With `local_grad`, the output is a plain tensor whose gradient has that placement.
    """

    def __init__(self, placement: Placement, *, local_grad: Placement | None = None) -> None:
        self.placement = placement
        self.local_grad = local_grad

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def place(_: str, part: nn.Module, mesh: DeviceMesh) -> None:
            for name, parameter in list(part.named_parameters(recurse=False)):
                placed = distribute_tensor(parameter, mesh, [self.placement], src_data_rank=None)
                part.register_parameter(name, nn.Parameter(placed))

        if self.local_grad is not None:
            placements = [self.local_grad]
            module.register_forward_hook(
                lambda _, __, output: output.to_local(grad_placements=placements)
            )
        return distribute_module(module, device_mesh, place)


def apply_tp(decoder: Decoder, recipe: Recipe, tp_mesh: DeviceMesh | None) -> None:
    """Split the decoder's matrices over the tp ranks."""
    if recipe.tp == 1:
        return
    residual = Shard(1) if recipe.sequence_parallel else Replicate()
    _parallelize(decoder, tp_mesh, _ends_plan(recipe, residual))
    layer_plan = _layer_plan(decoder.model, recipe, residual)
    for layer in decoder.layers:
        _parallelize(layer, tp_mesh, layer_plan)
    mlp_plan = _mlp_plan(residual)
    for mlp in decoder.modules_of(MLP):
        _parallelize(mlp, tp_mesh, mlp_plan)
    if recipe.tp_overlap:
        for linear in decoder.modules_of(nn.Linear):
            if isinstance(linear.bias, DTensor):
                change_class(linear, BiasLastLinear).residual = residual
    decoder.tie_embeddings()


class BiasLastLinear(nn.Linear):
    """This linear layer adds its bias after the collective.

    The compiler overlaps a collective only with a bare matmul beside it.
    """

    residual: Placement

    def forward(self, x: Tensor) -> Tensor:
        """Return the product, reduced if it is a partial sum, plus the bias."""
        product = F.linear(x, self.weight)
        assert isinstance(product, DTensor)
        if product.placements[0].is_partial():
            product = product.redistribute(placements=[self.residual])
        return product + self.bias


def _ends_plan(recipe: Recipe, residual: Placement) -> TensorPlan:
    lookup = RowwiseParallel(input_layouts=Replicate(), output_layouts=residual)
    # The logits stay a DTensor, split by vocabulary, for loss_parallel. A fused loss comes out in
    # their place.
    output = Replicate() if recipe.fused_loss else Shard(-1)
    head = ColwiseParallel(input_layouts=residual, output_layouts=output, use_local_output=False)
    plan: TensorPlan = {"embedding": lookup, "positions": lookup, "head": head}
    if recipe.sequence_parallel:
        plan["norm"] = SequenceParallel()
    return plan


def _layer_plan(model: Model, recipe: Recipe, residual: Placement) -> TensorPlan:
    plan = _attention_plan(model, residual)
    # A rank's router sees its own tokens, or its own part of the experts' output, so the gradient
    # is a sum over ranks.
    plan["mlp.routed.router.linear"] = SequenceParallel(sequence_dim=0, use_local_output=True)
    if recipe.sequence_parallel:
        post_norm = SequenceParallel(use_local_output=True)
        plan |= dict.fromkeys(["attention_norm", "mlp_norm"], SequenceParallel())
        plan |= dict.fromkeys(["attention_post_norm", "mlp_post_norm"], post_norm)
    return plan


def _mlp_plan(residual: Placement) -> TensorPlan:
    return {
        # Gathering a block's input once lets its projections share one collective, in forward and
        # in backward.
        "": PrepareModuleInput(input_layouts=(residual,), desired_input_layouts=(Replicate(),)),
        "gate": ColwiseParallel(),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=residual),
    }


def _attention_plan(model: Model, residual: Placement) -> TensorPlan:
    # A per-head norm sees only a rank's own heads. A norm over the full width needs them all.
    qk_norm: ParallelStyle
    if model.qk_norm == "per_head":
        qk_norm = SequenceParallel(sequence_dim=2, use_local_output=True)
    else:
        qk_norm = PrepareModuleInputOutput(
            input_layouts=Shard(-1),
            desired_input_layouts=Replicate(),
            use_local_input=True,
            output_layouts=Replicate(),
            desired_output_layouts=Shard(2),
        )
    parts: TensorPlan = {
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


def _parallelize(module: nn.Module, tp_mesh: DeviceMesh | None, plan: TensorPlan) -> None:
    """Apply a plan to the parts that the module has. It may name others too."""
    for path, part in list(module.named_modules()):
        if path in plan and not isinstance(part, nn.Identity):
            parallelize_module(part, tp_mesh, plan[path], src_data_rank=None)
