"""What backward repeats of a layer's forward pass, under activation (gradient) checkpointing."""

from collections.abc import Callable

import numpy as np

from autotune.priors.columns import Tally
from autotune.priors.layouts import Layouts
from autotune.priors.time.costs import DEVICE_CATEGORIES, filed_under
from autotune.workload.kernels import Kernel
from autotune.workload.stack import Layer

PARTS_OF_MOE = ("moe_act", "shared_experts")
# The share of forward's matmul time that selective recompute repeats.
SELECTIVE_MATMUL_SHARE = 0.4
# Torch's checkpoint passes every saved tensor through Python hooks. With them, a layer of
# transformers costs the host as much as so many more forward passes, as measured on a CPU.
CHECKPOINTED_OPERATORS = 5


def repeated_by_mode(layouts: Layouts, forward: Tally, mlp: Tally) -> Tally:
    """Return what `recompute` repeats, given the forward costs of the layer and of its MLP."""
    by_recompute = layouts.by_recompute
    # Selective recompute keeps attention, every other matmul and the reduce-scatters.
    selective_s = SELECTIVE_MATMUL_SHARE * forward.total_of("matmul")
    selective_s = selective_s + forward.total_of("scan", "memory_bound", "quantisation")
    kernels_s = by_recompute(
        none=0.0,
        attention=forward.total_of("attention"),
        mlp=mlp.total_of(*DEVICE_CATEGORIES),
        selective=selective_s,
        full=forward.total_of(*DEVICE_CATEGORIES),
    )
    # It also asks a Python policy about every operator, in forward and again in backward.
    with_policy = np.where(layouts.compiled, 1, 4)
    # The built-in trainer's policy does not keep what cp and ep exchange.
    exchanges = 1 if layouts.native_code else 0
    framework = layouts.problem.framework
    has_hooks = layouts.shard.transformers_code and not framework.reentrant_recompute
    with_hooks = np.where(has_hooks & ~layouts.compiled, CHECKPOINTED_OPERATORS, 1)
    repeated_shares = {
        "operators": by_recompute(
            none=0, attention=0.3, mlp=0.4, selective=with_policy, full=with_hooks
        ),
        "tp": by_recompute(none=0, selective=0.5, full=1),
        "cp": by_recompute(none=0, selective=exchanges, full=1),
        "ep": by_recompute(none=0, mlp=1, selective=exchanges, full=1),
    }
    repeated = {
        category: forward[category] * share
        for category, share in repeated_shares.items()
        if category in forward
    }
    # Named modules take the place of the selective policy, and are costed apart.
    has_policy = layouts.recipes.have("recompute_modules", None)
    is_by_mode = has_policy | layouts.recipes.have("recompute", "full")
    return Tally(repeated, recompute=kernels_s).when(is_by_mode)


def repeated_modules(
    layouts: Layouts, layer: Layer, forward_cost: Callable[[Kernel], Tally]
) -> Tally:
    """Return what backward repeats of the modules that `recompute_modules` names."""
    repeated = Tally()
    if np.all(layouts.recipes.have("recompute_modules", None)):
        return repeated
    for block in layer.blocks:
        for module, kernels in block.repeated_kernels(layouts.shard).items():
            is_repeated = layouts.recomputes(module)
            if module in PARTS_OF_MOE:
                is_repeated = is_repeated & ~layouts.recomputes("moe")
            for kernel in kernels:
                repeated += forward_cost(kernel).when(is_repeated)
    return filed_under("recompute", repeated)
