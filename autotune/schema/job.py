"""What must stay the same training, whichever recipe runs it."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive
from autotune.schema.lengths import Lengths


@dataclass(frozen=True, kw_only=True)
class Job:
    seq_len: int
    global_batch: int  # sequences in one optimizer step, over all devices
    grad_clip: float | None = 1.0
    learning_rate: float = 3e-4
    adam_eps: float = 1e-8
    seed: int = 0
    data: str | None = None  # a text file; None means the documentation that Python ships
    adapter: Literal["none", "lora", "qlora", "dora"] = "none"
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = ()  # the matrices that carry it; none named means all
    lengths: Lengths | None = (
        None  # of the sequences, if they differ. seq_len is then the longest row
    )
    packing: bool = False  # they are laid end to end in full rows, and not padded
    expert_imbalance: float | None = (
        1.0  # the busiest expert's load over the mean; None leaves it to the router
    )
    tokens: float | None = None  # of the whole training, for its duration and cost

    def __post_init__(self) -> None:
        require_positive(
            "job",
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            grad_clip=self.grad_clip,
            learning_rate=self.learning_rate,
            adam_eps=self.adam_eps,
            lora_rank=self.lora_rank,
            tokens=self.tokens,
        )
        require_at_most("job", 2**24, seq_len=self.seq_len, global_batch=self.global_batch)
        if self.expert_imbalance is not None and not self.expert_imbalance >= 1:
            raise BadInput(
                f"job.expert_imbalance={self.expert_imbalance} must be at least 1: it is the busiest expert's load "
                "over the mean, so 1.2 is 20% more."
            )
        if self.packing and self.lengths is None:
            raise BadInput(
                "job.packing=true needs job.lengths: without it every sequence already fills its row."
            )
        if self.lengths and self.lengths.max > self.seq_len:
            raise BadInput(
                f"job.lengths reaches {self.lengths.max}, which is more than job.seq_len={self.seq_len}."
            )
        if not 0 <= self.seed < 2**32:
            raise BadInput(f"job.seed={self.seed} must be from 0 to {2**32 - 1}.")

    @property
    def tokens_per_step(self) -> int:
        """Padding does not count."""
        return round((self.padded.mean if self.padded else self.seq_len) * self.global_batch)

    @property
    def padded(self) -> Lengths | None:
        """The lengths, if each sequence has a row to itself."""
        return None if self.packing else self.lengths

    @property
    def attended_len(self) -> int:
        return round(self.lengths.around_a_token) if self.lengths else self.seq_len
