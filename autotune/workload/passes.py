"""What one step does with each micro-batch: some passes over a stack."""

from dataclasses import dataclass
from typing import NamedTuple

from autotune.workload.stack import Layer, Stack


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
        flops = self._flops(stack.active_weights, stack.mixing_flops(seq_len))
        for layer in stack.tower_layers:
            tokens = layer.tower.tokens if layer.tower else 0
            of_a_patch = self.over(layer)._flops(layer.active_weights, layer.mixing_flops(tokens))
            flops += of_a_patch * tokens // seq_len
        return flops

    def over(self, layer: Layer) -> "Pass":
        """Return what it does in this layer. A frozen tower only runs forward."""
        return self if layer.is_trained else self._replace(has_backward=False, trains_weights=False)

    def _flops(self, active_weights: int, mixing_flops: int) -> int:
        matmul_flops = 2 * active_weights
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
