"""Experts that work on a narrow latent of each token, as in Nemotron 3 Super."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.workload.blocks.block import Saved
from autotune.workload.blocks.experts import Experts
from autotune.workload.kernels import Kernel, Matmuls
from autotune.workload.matrices import Matrix, weights_of
from autotune.workload.shard import Shard


@dataclass(frozen=True, kw_only=True)
class LatentExperts(Experts):
    """Experts between two projections. The router and the shared expert see the whole token."""

    token_width: int

    @property
    def hidden(self) -> int:
        return self.token_width

    @property
    def projections(self) -> dict[str, Matrix]:
        """The matrices that make the latent, and that widen the experts' sum again."""
        return {
            "mlp.to_latent": Matrix(self.hidden, self.expert.hidden, "none"),
            "mlp.from_latent": Matrix(self.expert.hidden, self.hidden, "none"),
        }

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return {**self.projections, **super().matrices}

    @property
    def other_parameters(self) -> int:
        biases = self.hidden + self.expert.hidden if self.expert.bias else 0
        return super().other_parameters + biases

    @property
    def active_weights(self) -> int:
        return super().active_weights + weights_of(self.projections.values())

    def saved(self, shard: Shard) -> list[Saved]:
        summed = Saved("the experts' sum", shard.residual_width(self.expert.hidden))
        return [*super().saved(shard), summed._replace(dropped_by=("moe",))]

    def kernels(self, shard: Shard) -> list[Kernel]:
        tokens = shard.tokens / shard.sequence_shards
        return [*super().kernels(shard), Matmuls(matrices=self.projections, tokens=tokens, tp=1)]
