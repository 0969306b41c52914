"""The loss of many recipes at once, each with the kernel that it or its framework names."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.mechanisms.loss_kernels import (
    Bf16Loss,
    ChunkedBackwardLoss,
    DirectLoss,
    Fp32Loss,
    FusedInPlaceLoss,
    InPlaceLoss,
    LigerLoss,
    LossKernel,
    OverwritingLoss,
    RecomputedChunksLoss,
    TiledLoss,
)

if TYPE_CHECKING:
    from autotune.priors.layouts import Layouts

# The share of a loss's traffic and operators that belongs to its forward pass.
FORWARD_SHARE = 0.5

# The values of `framework.loss_kernel`.
CHUNKED_KERNELS: dict[str, type[LossKernel]] = {
    "chunked": RecomputedChunksLoss,
    "chunked_backward": ChunkedBackwardLoss,
    "liger": LigerLoss,
    "tiled": TiledLoss,
}
FUSED_KERNELS = CHUNKED_KERNELS | {"overwrite": OverwritingLoss, "in_place": FusedInPlaceLoss}


class Loss:
    """What the loss holds and moves. Its sizes are for each logit that a rank computes."""

    def __init__(self, layouts: "Layouts", kernels: list[tuple[Column, LossKernel]]) -> None:
        self._layouts = layouts
        self._kernels = kernels

    @cached_property
    def token_share(self) -> Column:
        """The share of a micro-batch's tokens that get logits."""
        return self._by_kernel(lambda kernel: kernel.token_share)

    @cached_property
    def tokens(self) -> Column:
        """The tokens of a micro-batch that get logits."""
        return self._layouts.tokens * self.token_share

    @cached_property
    def bytes_per_logit(self) -> Column:
        """The most that the loss holds at once."""
        return self._vocab_shards * self._by_kernel(lambda kernel: kernel.bytes_per_logit)

    @cached_property
    def gradient_bytes_per_logit(self) -> Column:
        """What the head's backward holds beside the gradient of its matrix."""
        return self._by_kernel(lambda kernel: kernel.gradient_bytes_per_logit)

    @cached_property
    def gathered_bytes(self) -> Column:
        """The size of the logits that the tp ranks all-gather, or 0 if each keeps to its own."""
        layouts, shards = self._layouts, self._vocab_shards
        return when(shards > 1, self.tokens * layouts.vocab * shards * layouts.compute_bytes)

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        """Return the seconds and operators of one micro-batch, beside the head's own matmuls."""
        total = Tally()
        for uses, kernel in self._kernels:
            total += kernel.cost(memory_bytes_per_s, head_forward_s).when(uses)
        return Tally(total, memory_bound=self._vocab_shards * total["memory_bound"])

    def forward_cost(self, memory_bytes_per_s: float) -> Tally:
        """Return the same for a pass that has no backward."""
        cost: Tally = self.cost(memory_bytes_per_s, head_forward_s=0.0) * FORWARD_SHARE
        return cost

    @property
    def _vocab_shards(self) -> Column:
        """How many ranks' shares of the vocabulary the loss of one rank works on."""
        return 1.0 if self._layouts.problem.framework.shards_logits else self._layouts.tp

    def _by_kernel(self, figure: Callable[[LossKernel], Column]) -> Column:
        figures = [figure(kernel) for _, kernel in self._kernels]
        if all(np.ndim(value) == 0 and value == figures[0] for value in figures):
            return figures[0]
        return sum(
            when(uses, value) for (uses, _), value in zip(self._kernels, figures, strict=True)
        )


def loss_of(layouts: "Layouts") -> Loss:
    """Return the loss of the job's task, with only the kernels that some recipe has."""
    kinds = _kinds_of_kernel(layouts)
    return Loss(layouts, [(uses, kind(layouts)) for uses, kind in kinds if np.any(uses)])


def _kinds_of_kernel(layouts: "Layouts") -> Iterator[tuple[Column, type[LossKernel]]]:
    """Yield each kind of kernel, with which recipes have it. A recipe has exactly one."""
    recipes, framework = layouts.recipes, layouts.problem.framework
    objective = layouts.problem.workload.objective
    if objective == "direct":
        yield np.True_, DirectLoss
        return
    # Only TRL's head gives the log-probabilities that DPO and GRPO need.
    fused = "tiled" if objective == "log_probs" else framework.loss_kernel
    is_unstated = recipes.have("loss_kernel", None)
    yield is_unstated & layouts.fused_loss, FUSED_KERNELS[fused]
    yield is_unstated & ~layouts.fused_loss, InPlaceLoss if framework.in_place_loss else Fp32Loss
    yield recipes.have("loss_kernel", "fp32"), Fp32Loss
    yield recipes.have("loss_kernel", "bf16"), Bf16Loss
    works_in_place = recipes.have("loss_kernel", "in_place")
    yield works_in_place & ~layouts.fused_loss, InPlaceLoss
    yield works_in_place & layouts.fused_loss, OverwritingLoss
    yield recipes.have("loss_kernel", "chunked"), CHUNKED_KERNELS.get(fused, LigerLoss)
