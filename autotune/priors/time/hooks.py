"""What a sharding library's hooks cost the host, in operators."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.layouts import Layouts
from autotune.workload.stack import Layer

# These are for one layer's micro-batch. The first is assumed.
OPERATORS_PER_UNIT = 30
# Transformers' operators are cheaper, so the same hooks count for more of them. These three are
# from scripts/benchmark_host.py.
OPERATORS_BY_FSDP = {"fsdp1": 100, "fsdp2": 150}
ZERO3_OPERATORS_PER_MATRIX = 130
MATRICES_PER_EXPERT = 3


def hook_operators(layouts: Layouts, layer: Layer) -> Column:
    """Return the work of the hooks that gather a layer's weights and reduce its gradients."""
    by_unit = when(layouts.sharding.works_in_units, OPERATORS_PER_UNIT)
    if not layouts.shard.transformers_code:
        return by_unit
    backend = layouts.sharding_library
    if backend != "deepspeed":
        return np.where(layouts.zero >= 2, OPERATORS_BY_FSDP.get(backend, by_unit), by_unit)
    # ZeRO-3 fetches and frees each module's weights by itself. Looped experts are modules too.
    matrices = layer.tensors
    if layer.expert_parameters:
        loops = layouts.recipes.have("expert_kernel", "loop")
        matrices += when(loops, MATRICES_PER_EXPERT * layouts.problem.model.experts)
    return np.where(layouts.zero == 3, matrices * ZERO3_OPERATORS_PER_MATRIX, by_unit)
