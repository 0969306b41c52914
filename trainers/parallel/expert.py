"""Expert parallelism: tokens travel to their experts' ranks and back. Where tp is above ep, it splits each expert."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autotune.schema.recipe import Recipe

from ..blocks.experts import Experts, Holding, Routed
from ..internals import all_to_all
from ..model import Decoder


class Dispatched(nn.Module):
    """Takes the tokens for all of a layer's experts, though only some are here."""

    def __init__(self, experts: Experts, ep_mesh: DeviceMesh) -> None:
        super().__init__()
        self.experts, self.mesh = experts, ep_mesh

    def counts_coming(self, going_Re: Tensor) -> Tensor:
        return all_to_all(going_Re, self.mesh)

    def forward(self, x_ND: Tensor, counts_E: Tensor) -> Tensor:
        going_Re = counts_E.view(self.mesh.size(), -1)  # by rank, and by expert there
        coming_Re = self.counts_coming(going_Re)
        sent, received = torch.stack([going_Re, coming_Re]).sum(2).tolist()
        # They arrive by sender, and a grouped matmul needs them by expert.
        experts_Re = torch.arange(coming_Re.shape[1], device=x_ND.device).expand_as(coming_Re)
        by_expert_N = experts_Re.repeat_interleave(
            coming_Re.flatten(), output_size=sum(received)
        ).argsort(stable=True)
        x_ND = all_to_all(x_ND, self.mesh, sent, received).index_select(0, by_expert_N)
        x_ND = self.experts(x_ND, coming_Re.sum(0)).index_select(0, by_expert_N.argsort())
        return all_to_all(x_ND, self.mesh, received, sent)


def apply_ep(
    decoder: Decoder, recipe: Recipe, ep_mesh: DeviceMesh | None, expert_tp_mesh: DeviceMesh | None
) -> None:
    model = decoder.model
    each = model.experts // recipe.ep
    first = 0 if ep_mesh is None else each * ep_mesh.get_local_rank()
    part = (
        () if expert_tp_mesh is None else (expert_tp_mesh.get_local_rank(), expert_tp_mesh.size())
    )
    residual = Shard(1) if recipe.sequence_parallel else Replicate()
    for routed in decoder.each(Routed):
        with torch.device("meta"):
            experts = Experts(model, Holding(range(first, first + each), *part)).to(
                routed.router.linear.weight
            )
        routed.experts = experts if ep_mesh is None else Dispatched(experts, ep_mesh)
        routed.register_forward_pre_hook(partial(_gather_input, expert_tp_mesh, residual))
        if expert_tp_mesh is not None:
            routed.register_forward_hook(partial(_sum_output, expert_tp_mesh, residual))


def routed_positions(positions: range, recipe: Recipe, tp_rank: int) -> range:
    """Of a rank's positions, those that it routes. The ranks that split an expert all route the same tokens."""
    parts = min(recipe.tp, recipe.ep)
    length, part = len(positions) // parts, tp_rank * parts // recipe.tp
    return positions[part * length : (part + 1) * length]


def _gather_input(
    mesh: DeviceMesh | None, residual: Placement, _: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    [x_BSD] = inputs
    x_BSD = x_BSD.to_local() if isinstance(x_BSD, DTensor) else x_BSD
    if mesh is None:
        return x_BSD
    whole = DTensor.from_local(x_BSD, mesh, [residual]).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def _sum_output(
    mesh: DeviceMesh, residual: Placement, _: nn.Module, __: object, out_BSD: Tensor
) -> Tensor:
    return (
        DTensor.from_local(out_BSD, mesh, [Partial()])
        .redistribute(placements=[residual])
        .to_local()
    )
