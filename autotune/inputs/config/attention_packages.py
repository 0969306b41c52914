"""Find out which attention kernels are installed where trials run, and say what a plan assumes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from autotune.frameworks.legality import legal_values
from autotune.inputs.config.keys import Config
from autotune.inputs.machine import host
from autotune.inputs.machine.torch_probe import UnusableGpu
from autotune.rules.fields.attention import torch_may_pick_cudnn, why_missing, why_unsuited
from autotune.schema.attention_kernels import NAMED_KERNELS, package_of
from autotune.schema.attention_rates import kernel_rate
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Axes


def with_installed_kernels(
    cluster: Cluster, config: Config, node: host.Node | None, *, here: bool
) -> Cluster:
    """Return the cluster with its `attention_packages`, if they are unstated and can be known.

    `node` is what cluster=local stands for. With `here`, any trials would run on this machine.
    """
    if cluster.attention_packages is not None or cluster.platform == "cpu":
        return cluster
    if node is not None:
        return replace(cluster, attention_packages=node.attention_packages)
    # It takes seconds to ask torch for the GPUs, so that is done only where the answer matters.
    asked = config["recipe"].get("attention_kernel")
    if here and (config["cases"] or asked not in (None, "flash", "flash1", "math")):
        with suppress(UnusableGpu):
            if host.gpus_of_kind(cluster) >= cluster.devices:
                return replace(cluster, attention_packages=host.attention_packages())
    return cluster


def attention_kernel_notes(problem: Problem, axes: Axes) -> Iterator[str]:
    """Yield what `auto` leaves out for want of a package, and what is assumed of the others."""
    asked = axes["attention_kernel"]
    if asked == ():
        return
    legal = legal_values(problem, "attention_kernel", SIMPLEST.values, limited=True)
    wanted = (legal.searched or ()) if asked is None else asked
    kernels = [kernel for kernel in NAMED_KERNELS if kernel in wanted]
    if asked is None:  # the space has a note of its own on each value that was listed
        for kernel in kernels:
            if not why_unsuited(problem, kernel) and (missing := why_missing(problem, kernel)):
                yield f"Left out: {missing}."

    kernels = [kernel for kernel in kernels if legal.allows(kernel)]
    if kernels and "flash" in wanted and torch_may_pick_cudnn(problem):
        yield (
            "attention_kernel=flash is estimated as flash2, but here torch may run it as cudnn. "
            "Other kernels would then gain less over it than is predicted."
        )
    pools = problem.cluster.kinds
    packages = filter(None, (package_of(kernel, problem.framework) for kernel in kernels))
    names = " and ".join(package.name for package in packages)
    if names and any(pool.attention_packages is None for pool in pools):
        yield (
            f"The estimate assumes that the cluster has {names} installed. "
            "cluster.attention_packages lists those that it has."
        )
    for pool in pools:
        assumed = [
            name for name in kernels if kernel_rate(name, problem.framework, pool).is_assumed
        ]
        if assumed:
            yield (
                f"The rate of {' and '.join(assumed)} on {pool.device} is assumed, for want of a "
                "published one. A sweep measures it."
            )
