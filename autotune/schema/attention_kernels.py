"""The attention kernels that a recipe can name, their packages, and the one that `flash` means."""

from typing import NamedTuple

from autotune.schema.cluster import AttentionPackage, Cluster
from autotune.schema.framework import Framework

NAMED_KERNELS = ("flash2", "flash3", "flash4", "cudnn", "flex")
"""Each of these values of `recipe.attention_kernel` is one kernel, in any framework."""
SIXTEEN_BIT_KERNELS = ("flash2", "flash3", "flash4", "cudnn")

# The major compute capabilities. Ada's is Ampere's, and Blackwell's desktop cards have their own.
AMPERE, HOPPER, BLACKWELL, BLACKWELL_DESKTOP = 8, 9, 10, 12


class KernelPackage(NamedTuple):
    """A kernel that torch does not bring comes in such a package."""

    name: AttentionPackage
    how_to_install: str


PACKAGES = {
    "flash2": KernelPackage("flash-attn", "`pip install flash-attn --no-build-isolation`"),
    "flash3": KernelPackage(
        "flash-attn-3",
        "`python setup.py install` in the hopper folder of Dao-AILab/flash-attention",
    ),
    "flash4": KernelPackage("flash-attn-4", "`pip install --pre flash-attn-4`"),
}


def package_of(kernel: str, framework: Framework) -> KernelPackage | None:
    """Return the package that the framework needs to run the kernel, if it needs one."""
    calls_the_package = framework.model_code == "transformers" or framework.layer_library != "torch"
    if kernel == "flash2" and not calls_the_package:
        return None  # torch has its own copy
    return PACKAGES.get(kernel)


def generation_of(cluster: Cluster) -> int:
    """Return an NVIDIA GPU's major compute capability, and 0 for any other device.

    If the cluster does not state it, it is taken from the formats that came with each generation.
    """
    if cluster.platform != "cuda":
        return 0
    if cluster.compute_capability:
        return int(cluster.compute_capability)
    if "mxfp8" in cluster.formats:
        return BLACKWELL if "mxfp4" in cluster.formats else BLACKWELL_DESKTOP
    if cluster.blockwise_fp8:
        return HOPPER
    return AMPERE if "bf16" in cluster.formats else AMPERE - 1


def default_varies(framework: Framework) -> bool:
    """Return whether the release and the recipe decide which named kernel `flash` runs.

    In torchtitan it is FlexAttention or the device's version of FlashAttention.
    """
    return framework.target == "torchtitan"


def default_kernel(framework: Framework, cluster: Cluster) -> str | None:
    """Return the named kernel that `flash` is taken to run, or None if it is the vendor's own."""
    if not framework.vendor_attention:
        return "flash2"
    if cluster.platform != "cuda":
        return None
    # Transformer Engine prefers cuDNN from Hopper on (`get_attention_backend`).
    return "cudnn" if generation_of(cluster) >= HOPPER else "flash2"
