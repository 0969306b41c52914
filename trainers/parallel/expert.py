"""Under expert parallelism, tokens travel to their experts' ranks and back.

Where tp is above ep, the remaining tp ranks split each expert. In the shape suffixes, R counts the
ep ranks and e the experts on one of them.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autotune.schema.recipe import Recipe

from ..blocks.experts import Experts, ExpertShard, RoutedExperts
from ..internals.collectives import all_to_all
from ..model import Decoder


class DispatchedExperts(nn.Module):
    """This wrapper takes the tokens for all of a layer's experts, though it holds only some."""

    def __init__(self, experts: Experts, ep_mesh: DeviceMesh) -> None:
        super().__init__()
        self.experts = experts
        self.mesh = ep_mesh

    def exchange_counts(self, outgoing_Re: Tensor) -> Tensor:
        """Return how many tokens each rank sends to each of this rank's experts."""
        return all_to_all(outgoing_Re, self.mesh)

    def forward(self, x_ND: Tensor, counts_E: Tensor) -> Tensor:
        """Dispatch the tokens, run this rank's experts, and return the outputs that come back."""
        outgoing_Re = counts_E.view(self.mesh.size(), -1)
        incoming_Re = self.exchange_counts(outgoing_Re)
        sent, received = torch.stack([outgoing_Re, incoming_Re]).sum(2).tolist()
        # Tokens arrive sorted by sender, and a grouped matmul needs them sorted by expert.
        experts_Re = torch.arange(incoming_Re.shape[1], device=x_ND.device).expand_as(incoming_Re)
        experts_N = experts_Re.repeat_interleave(incoming_Re.flatten(), output_size=sum(received))
        by_expert_N = experts_N.argsort(stable=True)
        del experts_N
        x_ND = all_to_all(x_ND, self.mesh, sent, received).index_select(0, by_expert_N)
        x_ND = self.experts(x_ND, incoming_Re.sum(0)).index_select(0, by_expert_N.argsort())
        return all_to_all(x_ND, self.mesh, received, sent)


def apply_ep(
    decoder: Decoder, recipe: Recipe, ep_mesh: DeviceMesh | None, expert_tp_mesh: DeviceMesh | None
) -> None:
    """Replace each layer's experts by this rank's shard of them."""
    model = decoder.model
    shard = _expert_shard(model.experts // recipe.ep, ep_mesh, expert_tp_mesh)
    residual = Shard(1) if recipe.sequence_parallel else Replicate()
    for routed in decoder.modules_of(RoutedExperts):
        with torch.device("meta"):
            experts = Experts(model, shard).to(routed.router.linear.weight)
        routed.experts = experts if ep_mesh is None else DispatchedExperts(experts, ep_mesh)
        routed.register_forward_pre_hook(partial(_gather_input, expert_tp_mesh, residual))
        if expert_tp_mesh is not None:
            routed.register_forward_hook(partial(_sum_output, expert_tp_mesh, residual))


def _expert_shard(
    experts_per_rank: int, ep_mesh: DeviceMesh | None, expert_tp_mesh: DeviceMesh | None
) -> ExpertShard:
    first = 0 if ep_mesh is None else experts_per_rank * ep_mesh.get_local_rank()
    experts = range(first, first + experts_per_rank)
    if expert_tp_mesh is None:
        return ExpertShard(experts)
    return ExpertShard(experts, expert_tp_mesh.get_local_rank(), expert_tp_mesh.size())


def routed_positions(positions: range, recipe: Recipe, tp_rank: int) -> range:
    """Return those of a rank's positions that it routes.

    The ranks that split an expert all route the same tokens.
    """
    parts = min(recipe.tp, recipe.ep)
    length = len(positions) // parts
    part = tp_rank * parts // recipe.tp
    return positions[part * length : (part + 1) * length]


def _gather_input(
    mesh: DeviceMesh | None, residual: Placement, _: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    """Return a plain tensor with the tokens of all the ranks that split an expert."""
    [x_BSD] = inputs
    x_BSD = x_BSD.to_local() if isinstance(x_BSD, DTensor) else x_BSD
    if mesh is None:
        return x_BSD
    whole = DTensor.from_local(x_BSD, mesh, [residual]).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def _sum_output(
    mesh: DeviceMesh, residual: Placement, _: nn.Module, __: object, out_BSD: Tensor
) -> Tensor:
    """Return the sum of the ranks' partial outputs, laid out as the residual stream is."""
    partial_sum = DTensor.from_local(out_BSD, mesh, [Partial()])
    return partial_sum.redistribute(placements=[residual]).to_local()
