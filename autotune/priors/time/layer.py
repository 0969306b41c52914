"""What one micro-batch costs a rank in one layer, and in the head."""

from typing import assert_never

import numpy as np

from autotune.priors.columns import Tally, when
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.attention import attention_cost
from autotune.priors.time.costs import DEVICE_CATEGORIES, PassCosts, elementwise_cost, exposed_s
from autotune.priors.time.experts import exchange_cost, loop_cost
from autotune.priors.time.matmuls import MatmulCosts, MatmulShape
from autotune.priors.time.recompute import repeated_by_mode, repeated_modules
from autotune.priors.time.scan import convolution_cost, index_cost, scan_cost
from autotune.workload.blocks.block import Block
from autotune.workload.kernels import (
    Convolution,
    DotProductAttention,
    Elementwise,
    ExpertExchange,
    IndexScores,
    Kernel,
    Matmuls,
    Scan,
)
from autotune.workload.passes import Pass
from autotune.workload.stack import Layer

# For each sum over the tp ranks.
OPERATORS_PER_TP_RANK = 0.25
# Under torch's tensor parallelism, issuing an operator takes this many times as long.
DTENSOR_SLOWDOWN = 3
# The share of the experts' traffic that hides behind another micro-batch. With it, Qwen3-30B-A3B on
# 16 H100s hides the 10 s a step that Megatron Bridge's documentation reports.
MOE_OVERLAP_HIDES = 0.5
# The share of a block's launches that stays under CUDA graphs. It is assumed.
OPERATORS_LEFT_BY_GRAPHS = 0.1


class LayerCosts:
    """Seconds by category and the count of operators, for one pass on one kind of device."""

    def __init__(
        self, layouts: Layouts, rates: Rates, one_pass: Pass, hidden: int | None = None
    ) -> None:
        self._layouts = layouts
        self._rates = rates
        self._pass = one_pass
        self._has_backward = one_pass.has_backward
        self._matmuls = MatmulCosts(layouts, rates, one_pass)
        self._tp = Group(rates, layouts.tp)
        hidden = hidden or layouts.problem.workload.stack.hidden
        self._activation_bytes = layouts.tokens * hidden * layouts.compute_bytes
        # Layers of different kinds share most of their blocks.
        self._block_costs: dict[tuple[Block, bool], PassCosts] = {}

    def of_layer(self, layer: Layer, *, quantised: bool = True) -> Tally:
        """Return a layer's cost. If it is not `quantised`, a low precision leaves it in BF16."""
        if layer.tower is None:
            return self._of_layer(layer, quantised)
        if not layer.tower.tokens:
            return Tally(matmul=0.0, operators=0.0)
        in_tower = self._layouts.in_tower(layer.tower)
        costs = LayerCosts(in_tower, self._rates, self._pass.over(layer), layer.tower.hidden)
        return costs._of_layer(layer, quantised)

    def _of_layer(self, layer: Layer, quantised: bool) -> Tally:
        layouts = self._layouts
        costs, mlp = PassCosts(), PassCosts()
        for block in layer.blocks:
            block_costs = self._of_block(block, quantised)
            costs += block_costs
            if block.is_mlp:
                mlp += block_costs
        costs += self._tp_sums(sum(block.sums_over_tp for block in layer.blocks), costs)

        total = costs.forward
        if self._has_backward:
            total = total + costs.backward + repeated_by_mode(layouts, costs.forward, mlp.forward)
            total += repeated_modules(
                layouts, layer, lambda kernel: self._of_kernel(kernel, quantised).forward
            )
        if "ep" in total:
            total = self._with_overlapped_exchange(total)
        if "scan" in total:
            # Only recompute tells a scan from attention, whose place it takes in the results.
            others = Tally({name: figure for name, figure in total.items() if name != "scan"})
            total = others + Tally(attention=total["scan"])
        uses_torch_tp = layouts.problem.framework.casts_weights & (layouts.tp > 1)
        slowdown = np.where(uses_torch_tp & ~layouts.compiled, DTENSOR_SLOWDOWN, 1)
        return Tally(total, operators=total["operators"] * slowdown)

    def of_head(self) -> Tally:
        """Return the cost of the head and the loss, with the embedding's sum over the tp ranks."""
        layouts = self._layouts
        shape = MatmulShape(
            layouts.loss.tokens, layouts.problem.workload.stack.hidden, layouts.vocab
        )
        products = self._matmuls.head_cost(shape)
        if self._has_backward:
            loss = layouts.loss.cost(self._rates.memory_bytes_per_s, products.forward["matmul"])
        else:
            loss = layouts.loss.forward_cost(self._rates.memory_bytes_per_s)
        tp_sum = Tally(tp=self._tp.all_reduce_s(self._activation_bytes))
        total = products.forward + loss + tp_sum
        if not layouts.problem.framework.shards_logits:
            total += Tally(tp=self._tp.ring_s(layouts.loss.gathered_bytes))
        if self._has_backward:
            total = total + products.backward + tp_sum
        # Each depth of multi-token prediction has its own logits and loss.
        all_heads: Tally = total * (1 + len(layouts.problem.workload.stack.mtp_layers))
        return all_heads

    def _of_block(self, block: Block, quantised: bool) -> PassCosts:
        if (block, quantised) not in self._block_costs:
            kernels = block.kernels(self._layouts.shard)
            costs = (self._of_kernel(kernel, quantised) for kernel in kernels)
            self._block_costs[block, quantised] = self._in_graphs(block, sum(costs, PassCosts()))
        return self._block_costs[block, quantised]

    def _in_graphs(self, block: Block, costs: PassCosts) -> PassCosts:
        """Return a block's costs without the operators that CUDA graphs replay."""
        has_graphs = self._layouts.recipes.have("cuda_graphs", True)
        # The experts' shapes change with the routing, so a graph cannot hold them.
        if block.expert_parameters or not np.any(has_graphs):
            return costs
        share = np.where(has_graphs, OPERATORS_LEFT_BY_GRAPHS, 1)
        forward, backward = (
            Tally(tally, operators=share * tally.total_of("operators"))
            for tally in (costs.forward, costs.backward)
        )
        return PassCosts(forward, backward)

    def _with_overlapped_exchange(self, cost: Tally) -> Tally:
        """Return a layer's cost without the experts' traffic that another micro-batch hides."""
        overlaps = self._layouts.recipes.have("moe_overlap", True) & self._rates.asynchronous
        compute_s = when(overlaps, cost.total_of(*DEVICE_CATEGORIES))
        return Tally(cost, ep=cost["ep"] - MOE_OVERLAP_HIDES * np.minimum(cost["ep"], compute_s))

    def _of_kernel(self, kernel: Kernel, quantised: bool) -> PassCosts:
        layouts, rates = self._layouts, self._rates
        match kernel:
            case Matmuls():
                costs = self._matmuls.cost(kernel, quantised=quantised)
                if kernel.experts is None:
                    return costs
                return costs + loop_cost(layouts, kernel.experts)
            case Elementwise():
                return elementwise_cost(rates, kernel)
            case DotProductAttention():
                costs = attention_cost(
                    layouts, rates, kernel, self._matmuls.unquantised_flops_per_s
                )
                return costs + layouts.context_parallel.cost(rates, layouts.shard, kernel, costs)
            case Scan():
                return scan_cost(layouts, rates, kernel)
            case Convolution():
                return convolution_cost(layouts, rates, kernel)
            case IndexScores():
                return index_cost(rates, kernel, self._matmuls.unquantised_flops_per_s)
            case ExpertExchange():
                return exchange_cost(layouts, rates, kernel)
            case _:
                assert_never(kernel)

    def _tp_sums(self, count: int, compute: PassCosts) -> PassCosts:
        """Return the cost of summing so many activations over the tp ranks in each pass."""
        layouts, size_bytes = self._layouts, self._activation_bytes
        # Sequence parallelism turns each all-reduce into a reduce-scatter and an all-gather.
        is_split = layouts.sequence_shards > 1
        one_sum_s = np.where(
            is_split, 2 * self._tp.ring_s(size_bytes), self._tp.all_reduce_s(size_bytes)
        )
        # A collective waits for the slowest of the ranks' hosts, which share a node's cores.
        collectives = when(layouts.tp > 1, count * np.where(is_split, 2, 1))
        operators = collectives * OPERATORS_PER_TP_RANK * np.minimum(layouts.tp, 8)
        overlaps = layouts.recipes.have("tp_overlap", True)

        def beside(costs: Tally) -> Tally:
            compute_s = when(overlaps, costs.total_of("matmul"))
            return Tally(
                tp=exposed_s(self._rates, count * one_sum_s, compute_s), operators=operators
            )

        return PassCosts(beside(compute.forward), beside(compute.backward))
