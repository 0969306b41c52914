"""What one step does with each micro-batch: some passes over a stack."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from autotune.workload.stack import Layer, Stack

Objective = Literal["cross_entropy", "log_probs", "direct"]
"""What becomes of the head's outputs. With `direct`, no softmax runs over them."""


class Pass(NamedTuple):
    """One run of a micro-batch through a stack."""

    has_backward: bool
    """It saves activations, and works out their gradients."""
    trains_weights: bool
    """Backward also works out the gradients of the stack's own weights."""
    is_reference: bool = False
    """It runs the model as it was before training, and so without any adapter."""

    def flops_per_token(self, stack: Stack, seq_len: int, head_share: float = 1) -> int:
        """Return its model FLOPs as the PaLM paper counts them for MFU.

        Recomputation does not count, and the causal mask gives no discount. The head sees only
        `head_share` of the tokens.
        """
        skipped_weights = round((1 - head_share) * stack.head.active_weights)
        flops = self._flops(stack.active_weights - skipped_weights, stack.mixing_flops(seq_len))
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
FORWARD = Pass(has_backward=False, trains_weights=False)
REFERENCE = FORWARD._replace(is_reference=True)


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The model writes the end of each of a step's sequences, before any pass over them."""

    prompt_len: int
    new_tokens: int
    vllm_share: float | None = None
    """The share of each device that vLLM takes. None means transformers' `generate`."""
    vllm_tp: int = 1

    @property
    def seq_len(self) -> int:
        """The length of a prompt with its completion."""
        return self.prompt_len + self.new_tokens

    @property
    def uses_vllm(self) -> bool:
        """Whether vLLM generates, on these devices or on others."""
        return self.vllm_share is not None


@dataclass(frozen=True)
class Workload:
    """A stack, and the passes that every micro-batch makes over it."""

    stack: Stack
    passes: tuple[Pass, ...] = (FULL_TRAINING,)
    objective: Objective = "cross_entropy"
    head_share: float = 1
    """The share of a sequence's tokens that go through the head."""
    has_new_head: bool = False
    """The head is the task's own, so it is trained in full even beside adapters."""
    generation: Generation | None = None

    @property
    def backward_passes(self) -> int:
        """How many of the passes save activations."""
        return sum(one_pass.has_backward for one_pass in self.passes)

    @property
    def has_reference_model(self) -> bool:
        """Whether a second copy of the weights is kept. Adapters are switched off instead."""
        return REFERENCE in self.passes and FULL_TRAINING in self.passes

    def flops_per_token(self, seq_len: int) -> int:
        """Return the model FLOPs of all the passes, and of generation if these devices do it."""
        passes = self.passes
        if self.generation and self.generation.vllm_share != 0:
            passes += (FORWARD,)
        return sum(
            one_pass.flops_per_token(self.stack, seq_len, self.head_share) for one_pass in passes
        )
