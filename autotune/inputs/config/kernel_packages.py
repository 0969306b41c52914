"""Say when transformers would run a block's slow torch fallback, for want of a kernel package."""

from collections.abc import Iterator
from importlib.util import find_spec

from autotune.schema.problem import Problem

# The names that pip knows them by.
DISTRIBUTIONS = {
    "mamba_ssm": "mamba-ssm",
    "fla": "flash-linear-attention",
    "causal_conv1d": "causal-conv1d",
}


def kernel_package_notes(problem: Problem, *, is_this_machine: bool) -> Iterator[str]:
    """Yield a note on the kernels that the estimate counts on, unless they are known to be here."""
    if problem.framework.model_code != "transformers":
        return
    layers = problem.workload.stack.layer_counts
    named = {block.kernel_package for layer in layers for block in layer.blocks}
    packages = sorted(filter(None, named))
    on_cpu = problem.cluster.platform == "cpu"
    if is_this_machine and not on_cpu:
        packages = [package for package in packages if find_spec(package) is None]
    if not packages:
        return

    names = " and ".join(DISTRIBUTIONS.get(package, package) for package in packages)
    fallback = "a torch fallback, which is much slower and needs more memory"
    if on_cpu:
        yield (
            f"The kernels of {names} need a GPU, so transformers runs {fallback}. "
            "The estimate is for that fallback."
        )
    elif is_this_machine:
        yield (
            f"This Python lacks {names}, so transformers would run {fallback}. "
            "The estimate is for the fused kernels: install them first."
        )
    else:
        yield (
            f"The estimate assumes the fused kernels of {names}. "
            f"Without them, transformers runs {fallback}."
        )
