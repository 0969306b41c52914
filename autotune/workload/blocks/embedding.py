"""The two ends of a stack: the embedding, and the head that makes the logits."""

from dataclasses import dataclass

from autotune.workload.blocks.block import Saved, saved_by_norm
from autotune.workload.blocks.norms import Norm, norm_parameters
from autotune.workload.measured import ByMode
from autotune.workload.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """The vectors of the tokens, and those of the positions if they are learned."""

    vocab: int
    hidden: int
    other_parameters: int = 0
    """The parameters beside the tokens' vectors, such as those of learned positions."""
    measured_bytes: ByMode | None = None
    """What transformers' own code holds of a token to feed the layers. The head counts it too."""

    @property
    def parameters(self) -> int:
        """All of its parameters."""
        return self.vocab * self.hidden + self.other_parameters


@dataclass(frozen=True, kw_only=True)
class Head:
    """The final norm, and the matrix that makes the logits. It is never quantised."""

    vocab: int
    hidden: int
    norm: Norm = "rmsnorm"
    tied: bool = False
    """Its matrix is the embedding's."""
    measured_bytes: ByMode | None = None
    """What transformers' own code saves of a token outside the layers, apart from the logits."""
    measured_bytes_per_logit: ByMode | None = None
    """The most that its own loss holds at once."""

    @property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by."""
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        """Its own parameters, without a matrix that it shares."""
        return norm_parameters(self.norm, self.hidden) + (0 if self.tied else self.active_weights)

    def saved(self, shard: Shard) -> list[Saved]:
        """Return the tensors that backward needs, apart from the logits."""
        if shard.transformers_code and self.measured_bytes:
            return [Saved("profiled tensors", self.measured_bytes.of(shard), 1)]
        return [
            saved_by_norm("norm", shard.residual_width(self.hidden), shard),
            Saved("input", shard.input_width(self.hidden), when=shard.saves_input_of("head")),
        ]
