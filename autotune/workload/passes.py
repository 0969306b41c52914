"""What one step does with each micro-batch: some passes over a stack."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.workload.stack import Stack


class Pass(NamedTuple):
    """One run of a micro-batch through a stack."""

    has_backward: bool
    """It saves activations, and works out their gradients."""
    trains_weights: bool
    """Backward also works out the gradients of the stack's own weights."""

    def flops_per_token(self, stack: Stack, seq_len: int) -> int:
        """Return its model FLOPs as the PaLM paper counts them for MFU.

        Recomputation does not count, and the causal mask gives no discount.
        """
        matmul_flops = 2 * stack.active_weights
        mixing_flops = stack.mixing_flops(seq_len)
        flops = matmul_flops + mixing_flops
        if self.has_backward:
            flops += matmul_flops + 2 * mixing_flops
        if self.trains_weights:
            flops += matmul_flops
        return flops


FULL_TRAINING = Pass(has_backward=True, trains_weights=True)
ADAPTER_TRAINING = Pass(has_backward=True, trains_weights=False)


@dataclass(frozen=True)
class Workload:
    """A stack, and the passes that every micro-batch makes over it."""

    stack: Stack
    passes: tuple[Pass, ...] = (FULL_TRAINING,)

    @property
    def backward_passes(self) -> int:
        """How many of the passes save activations."""
        return sum(one_pass.has_backward for one_pass in self.passes)

    def flops_per_token(self, seq_len: int) -> int:
        """Return the model FLOPs of all the passes."""
        return sum(one_pass.flops_per_token(self.stack, seq_len) for one_pass in self.passes)
