"""The rate of each named attention kernel, forward and backward, by the device's generation.

A cluster has two rates of its own: `attention_efficiency` is that of the kernel that was written
for the device, and `flash2_share` is FlashAttention-2's share of that. The others are set against
one of these. docs/benchmarks.md checks them against the published figures that are not used here.
"""

from typing import NamedTuple

from autotune.schema.attention_kernels import (
    BLACKWELL,
    HOPPER,
    default_kernel,
    default_varies,
    generation_of,
)
from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework


class KernelRate(NamedTuple):
    """These are a kernel's rates, as shares of another kernel's in the same pass."""

    forward: float
    backward: float
    is_assumed: bool = False
    """No published figure was found for it on this generation."""

    def times(self, share: float) -> "KernelRate":
        """Return both rates multiplied by the share."""
        return self._replace(forward=share * self.forward, backward=share * self.backward)


SAME = KernelRate(1.0, 1.0)
# FlashAttention-1's rate, as a share of the default kernel's. It is assumed.
FLASH1_SHARE = 0.5

# These are shares of the kernel that was written for the device.
OF_THE_BEST = {
    HOPPER: {
        # The catalogue's efficiency is fitted to vLLM's kernel, which is this one on Hopper.
        "flash3": SAME,
        # Transformer Engine prefers FlashAttention-3 on Hopper, as the more mature.
        "flash4": KernelRate(0.9, 0.9, is_assumed=True),
        # Forward, 529 TFLOP/s against 602 (Dao-AILab/flash-attention's H100 chart). Its backward
        # has 0.84 of that rate on an H200 (NVIDIA/cudnn-frontend), where the best is given 0.83.
        "cudnn": KernelRate(0.88, 0.89),
        # PyTorch's blog gave 0.85 forward and 0.76 backward, and later about 0.6 as
        # FlashAttention-3 improved. This is the later figure, in the earlier proportion.
        "flex": KernelRate(0.6, 0.54),
    },
    BLACKWELL: {
        # Its backward has 0.85 of forward's rate on a GB200 and 0.77 on a GB300 (cudnn-frontend).
        "cudnn": KernelRate(1.0, 0.97),
        # Its paper's best is 1,613 TFLOP/s, or 0.717 of a B200's peak. cuDNN's best is 1,783, or
        # 0.713 of a GB200's. Backward is taken to be in the usual proportion.
        "flash4": KernelRate(1.01, 1.01),
        # On FlashAttention-4 it is 1.6-3.2 times as fast forward as on Triton, and 1.85-2.3 times
        # backward (PyTorch's blog). These are the geometric means.
        "flex": KernelRate(0.44, 0.48),
    },
}
# On any other device, these are shares of FlashAttention-2.
OF_FLASH2 = {
    "flex": KernelRate(0.9, 0.85),  # on an A100 (PyTorch's blog, "FlexAttention")
    # Transformer Engine prefers FlashAttention-2 before Hopper.
    "cudnn": KernelRate(0.9, 0.9, is_assumed=True),
    "flash4": KernelRate(1.0, 1.0, is_assumed=True),
}
A100_CAPABILITY = 8.0


def kernel_rate(
    kernel: str, framework: Framework, cluster: Cluster, *, dropout: bool = False
) -> KernelRate:
    """Return a fused kernel's rates, as shares of the one that was written for the device."""
    flash2 = SAME.times(cluster.flash2_share)
    # FlashAttention-3 and -4 have no dropout. What does have it is assumed to be as slow as -2.
    default = SAME if framework.vendor_attention and not dropout else flash2
    if kernel == "flash1":
        return default.times(FLASH1_SHARE)
    # One kernel has one rate under both its names. Unfused attention has a formula of its own.
    if kernel in ("flash", "math", default_kernel(framework, cluster)):
        return default
    if kernel == "flex" and default_varies(framework):  # It is `flash` in torchtitan 0.3.
        return default
    if kernel == "flash2":
        return flash2
    if dropout and kernel == "cudnn":
        return flash2._replace(is_assumed=True)
    of_the_best = OF_THE_BEST.get(generation_of(cluster), {})
    if kernel in of_the_best:
        return of_the_best[kernel]
    # The pools of a mixed cluster are all estimated, so this answers for any kernel.
    rate = OF_FLASH2.get(kernel, SAME).times(cluster.flash2_share)
    return rate._replace(
        is_assumed=rate.is_assumed or cluster.compute_capability != A100_CAPABILITY
    )
