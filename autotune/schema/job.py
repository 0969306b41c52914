"""What must stay the same training, whichever recipe runs it."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive


@dataclass(frozen=True, kw_only=True)
class Job:
    seq_len: int
    global_batch: int  # sequences in one optimizer step, over all devices
    grad_clip: float | None = 1.0
    learning_rate: float = 3e-4
    adam_eps: float = 1e-8
    seed: int = 0
    data: str | None = None  # a text file; None means the documentation that Python ships
    adapter: Literal["none", "lora", "qlora", "dora"] = "none"  # on every linear of attention and of dense MLPs
    lora_rank: int = 16
    expert_imbalance: float | None = 1.0  # the busiest expert's load over the mean; None leaves it to the router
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
        if not 0 <= self.seed < 2**32:
            raise BadInput(f"job.seed={self.seed} must be from 0 to {2**32 - 1}.")

    @property
    def tokens_per_step(self) -> int:
        return self.seq_len * self.global_batch
