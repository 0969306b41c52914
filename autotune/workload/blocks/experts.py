"""A mixture of experts (MoE): a router, its experts, and perhaps one that every token meets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from autotune.workload.blocks.block import Block, RecomputeModule, Saved
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.blocks.norms import residual_norm
from autotune.workload.kernels import Elementwise, ExpertExchange, Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, Figure, Shard, larger, where

EXPERTS_PATH = "experts"
# For each routed copy of a token: where it came from, where it goes, and its weight.
INDEX_BYTES = 48
# A radix sort makes four passes over each key and its index.
SORT_TRAFFIC_BYTES = 100


class Routing(NamedTuple):
    """A rank's traffic in tokens, for each token of its micro-batch."""

    seen: Figure
    """The tokens that its router scores."""
    sent: Figure
    """The copies of them that it sends to experts."""
    served: Figure
    """The copies that its own experts get. It is the busiest rank, which all wait for."""


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """`count` MLPs, of which the router picks `per_token` for each token."""

    is_mlp: ClassVar[bool] = True

    expert: Mlp
    count: int
    per_token: int
    shared: Mlp | None = None
    shared_gate: bool = False
    """One sigmoid for each token scales the shared expert's result."""

    @property
    def hidden(self) -> int:
        """The width of a token."""
        return self.expert.hidden

    @property
    def router(self) -> Matrix:
        """The matrix that scores the experts. It is never adapted, so `matrices` leaves it out."""
        return Matrix(self.hidden, self.count, "none")

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        # All the experts' matrices have as many elements, and are quantised together.
        copies = self.count * len(self.expert.matrices)
        stacked = Matrix(self.expert.hidden, self.expert.width, "outputs", copies=copies)
        experts = {EXPERTS_PATH: stacked}
        return {**self.shared.matrices, **experts} if self.shared else experts

    @property
    def other_parameters(self) -> int:
        count = self.router.elements + self.count * self.expert.other_parameters
        if self.expert.bias:
            count += self.router.outputs
        if self.shared:
            count += self.shared.other_parameters
        if self.shared_gate:
            count += self.hidden
        return count

    @property
    def expert_parameters(self) -> int:
        return self.count * self.expert.parameters

    @property
    def active_weights(self) -> int:
        shared = self.shared.active_weights if self.shared else 0
        return self.router.elements + self.per_token * self.expert.active_weights + shared

    def routing(self, shard: Shard) -> Routing:
        """Return where a rank's tokens go."""
        seen = shard.expert_tp / shard.tp
        sent = seen * self.per_token
        return Routing(seen, sent, served=sent * shard.expert_load)

    def saved(self, shard: Shard) -> list[Saved]:
        seen, sent, served = self.routing(shard)
        width = served * self.expert.width / shard.expert_tp
        wide, activated = self.expert.saved_between_matmuls(shard, width)
        saved = [
            wide._replace(dropped_by=("moe",)),
            activated._replace(dropped_by=("moe", "moe_act")),
            *self._saved_by_shared_expert(shard),
        ]
        if shard.native_code:
            # The router's input is the shared expert's too, unless each gathers its own.
            has_own_input = (shard.sequence_shards > 1) | (self.shared is None)
            trains = not shard.frozen
            return [
                *saved,
                Saved("the router's input", seen * self.hidden, when=trains & has_own_input),
                Saved("the router's scores", seen * self.count, FP32_BYTES),
                Saved("indices", sent, INDEX_BYTES),
                Saved("copies as they arrive", served * self.expert.hidden, when=trains),
                Saved("copies as they return to be weighed", sent * self.expert.hidden),
            ]
        copies = served * self.expert.hidden
        routed = [
            Saved("the router's scores", 4 * self.count / shard.sequence_shards),
            Saved("copies as they arrive", copies, role="matmul_input"),
            Saved("copies as they return to be weighed", copies, self._weighed_bytes(shard)),
        ]
        return [
            *saved,
            *(tensor._replace(dropped_by=("moe",)) for tensor in routed),
            Saved("input", shard.input_width(self.hidden), dropped_by=("layernorm",)),
        ]

    def _weighed_bytes(self, shard: Shard) -> Figure:
        """Return what is saved of one element of an expert's result, to be weighed by its score."""
        # Fused routing weighs a copy before the last matmul, and so need not keep it afterwards.
        is_weighed_early = shard.fused_dispatch | where(shard.compiled, 0, shard.fused_elementwise)
        stays_narrow = shard.compiled | shard.transformers_code
        return where(is_weighed_early, 0, where(stays_narrow, shard.compute_bytes, FP32_BYTES))

    def _saved_by_shared_expert(self, shard: Shard) -> list[Saved]:
        if self.shared is None:
            return []
        if shard.native_code:
            saved = self.shared.saved(shard)
        else:  # its input is the router's
            saved = list(self.shared.saved_between_matmuls(shard, self.shared.width / shard.tp))
        if self.shared_gate:
            saved.append(Saved("the shared expert's result", shard.residual_width(self.hidden)))
        return [tensor._replace(dropped_by=("moe", "shared_experts")) for tensor in saved]

    def gathered_width(self, shard: Shard) -> Figure:
        """Return the elements that the allgather dispatcher gathers for each of a rank's tokens."""
        ranks = shard.ep * shard.expert_tp
        return where(shard.gathers_tokens & (ranks > 1), ranks / shard.tp * self.expert.hidden, 0)

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        seen, _, served = self.routing(shard)
        of_one_copy = self.expert.matmul_outputs(replace(shard, tp=shard.expert_tp))
        outputs = [served * width for width in of_one_copy]
        if not shard.native_code:
            return outputs
        shared = self.shared.matmul_outputs(shard) if self.shared else []
        return [seen * self.count, *outputs, *shared]

    def selectable_outputs(self, shard: Shard) -> list[Figure]:
        if shard.native_code:
            return self.matmul_outputs(shard)
        # torchtitan's policy never keeps the result of a grouped matmul.
        shared = self.shared.matmul_outputs(shard) if self.shared else []
        return [self.routing(shard).seen * self.count, *shared]

    def exchanged_width(self, shard: Shard) -> Figure:
        if shard.native_code:
            return 0
        _, sent, served = self.routing(shard)
        return where(shard.ep > 1, (sent + served) * self.expert.hidden, 0)

    def gradient_bytes(self, shard: Shard) -> Figure:
        if shard.native_code:
            narrow = self.expert.hidden
            widest = larger(narrow, self.expert.width / shard.expert_tp)
            return self.routing(shard).served * (narrow + widest) * shard.compute_bytes
        in_experts = self.per_token * self.expert.gradient_bytes(shard)
        if shard.transformers_code:
            return in_experts
        # The backward of the weighing holds the gradients of its result and of its two factors.
        weighing = 3 * self.routing(shard).sent * self.expert.hidden * self._weighed_bytes(shard)
        in_transit = self._in_transit(shard) * shard.compute_bytes
        return larger(in_experts, larger(in_transit, weighing))

    def _in_transit(self, shard: Shard) -> Figure:
        """Return the elements that the dispatcher holds for each token, as the experts end."""
        results = self.routing(shard).served * self.expert.hidden
        sent = self.per_token / shard.tp * self.expert.hidden
        # The results are sorted to be sent back, and summed if ranks share an expert. The copies
        # that were sent, and those that arrived, are still there.
        all_to_all = results + sent * where(shard.expert_tp > 1, 3, 2)
        return results + where(shard.gathers_tokens, self.gathered_width(shard), all_to_all)

    def kernels(self, shard: Shard) -> list[Kernel]:
        routing = self.routing(shard)
        served_tokens = shard.tokens * routing.served
        served_bytes = served_tokens * self.expert.hidden * shard.compute_bytes
        local_experts = self.count / shard.ep
        sorted_bytes = shard.tokens * routing.seen * self.count * SORT_TRAFFIC_BYTES
        kernels: list[Kernel] = [
            Matmuls(
                matrices={"router": self.router},
                paths=(),
                tokens=shard.tokens / shard.sequence_shards,
                tp=1,
            ),
            # Token rounding sorts every expert's scores.
            Elementwise(
                where(shard.rounds_tokens, sorted_bytes, 0),
                operators=where(shard.rounds_tokens, 20, 0),
                has_backward=False,
            ),
            # Tokens are sorted by destination, and again by expert when they arrive.
            # Both are undone on the way back.
            Elementwise(where(shard.ep > 1, 8, 4) * served_bytes, operators=50),
            ExpertExchange(served_bytes),
            Matmuls(
                matrices=self.expert.matrices,
                paths=(EXPERTS_PATH,),
                tokens=served_tokens / local_experts,
                tp=shard.expert_tp,
                experts=local_experts,
            ),
            self._activation_function(shard),
        ]
        if self.shared_gate:
            # The gate reads the token. Its product reads and writes the shared expert's result.
            token_bytes = shard.residual_width(self.hidden) * shard.compute_bytes
            kernels.append(Elementwise(3 * shard.tokens * token_bytes, operators=3))
        return kernels + self.shared.kernels(shard) if self.shared else kernels

    def repeated_kernels(self, shard: Shard) -> dict[RecomputeModule, list[Kernel]]:
        return {
            "moe": self.kernels(shard),
            "moe_act": [self._activation_function(shard)],
            "shared_experts": self.shared.kernels(shard) if self.shared else [],
            "layernorm": [residual_norm(shard, self.hidden)],
        }

    def _activation_function(self, shard: Shard) -> Elementwise:
        width = self.routing(shard).served * self.expert.width / shard.expert_tp
        return self.expert.activation_function(shard, shard.tokens * width)
