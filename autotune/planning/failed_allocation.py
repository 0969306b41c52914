"""Recognise the tensor that a crash could not allocate, by its size."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from autotune.inputs.logs.crash import Crash
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB, MIB

# The allocator rounds a large request up to this, and the message has two decimals.
SEGMENT_BYTES = 2 * MIB
PRINTED_GIB_BYTES = 0.005 * GIB
# Many tensors are as small as this, so a match would be chance.
SMALLEST_BYTES = 64 * MIB


class Tensor(NamedTuple):
    """This is one of the largest tensors of a step."""

    name: Literal["logits", "attention scores", "embedding", "MLP activations"]
    shape: tuple[int, ...]
    element_bytes: int

    @property
    def size_bytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self.shape) * self.element_bytes


def failed_tensor(problem: Problem, recipe: Recipe, crash: Crash) -> Tensor | None:
    """Return the tensor that has the size of the failed request, unless none or several do."""
    requested_bytes = crash.requested_bytes
    if requested_bytes is None or requested_bytes < SMALLEST_BYTES:
        return None
    # Evaluation has a batch of its own, and loading has none.
    if crash.is_outside_training or crash.phase == "loading":
        return None
    slack_bytes = SEGMENT_BYTES + (PRINTED_GIB_BYTES if requested_bytes >= GIB else 0)
    matches = [
        tensor
        for tensor in _large_tensors(problem, recipe)
        if abs(tensor.size_bytes - requested_bytes) <= slack_bytes
    ]
    if crash.phase == "optimizer":  # It allocates no activations.
        matches = [tensor for tensor in matches if tensor.name == "embedding"]
    return matches[0] if len({tensor.name for tensor in matches}) == 1 else None


def disproves_fused_loss(tensor: Tensor | None, recipe: Recipe) -> bool:
    """Return whether the run held all its logits in fp32, which the recipe's loss never does."""
    is_fp32_logits = tensor is not None and tensor.name == "logits" and tensor.element_bytes == 4
    return is_fp32_logits and recipe.fused_loss


def _large_tensors(problem: Problem, recipe: Recipe) -> Iterator[Tensor]:
    model, job = problem.model, problem.job
    rows = recipe.micro_batch * job.sequences_per_example
    tokens = job.seq_len // recipe.cp
    vocab = model.vocab // recipe.tp
    for element_bytes in (4, 2):
        yield Tensor("logits", (rows, tokens, vocab), element_bytes)
        yield Tensor("logits", (rows, tokens - 1, vocab), element_bytes)  # shifted for the labels
        heads = model.heads // recipe.tp
        yield Tensor("attention scores", (rows, heads, tokens, tokens), element_bytes)
        yield Tensor("embedding", (vocab, model.hidden), element_bytes)
        if model.ffn_hidden:
            width = model.ffn_hidden // recipe.tp
            yield Tensor("MLP activations", (rows, tokens, width), element_bytes)
