"""The time of the optimizer's step on the device."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.matrix_optimizers import mean_matrix
from autotune.priors.network import Group
from autotune.priors.optimizer_state import host_share, moment_bytes, saved_master_bytes
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.schema.strategies import GALORE_RANK_SHARE, GALORE_STEPS_PER_BASIS
from autotune.workload.shard import FP32_BYTES

# What the norm, the clip and AdamW read and write for one parameter.
FUSED_STEP_BYTES = 40
UNFUSED_STEP_BYTES = 100
# Two moments are read and written, each in one byte and not in four.
SAVED_BY_8_BIT_STATE_BYTES = 12
# On a CPU, torchao searches a table for every moment. It was measured as this much more traffic.
EAGER_8_BIT_STEP_BYTES = 1500
SHARE_STEPPED_IN_8_BITS = {"adamw8bit": 1, "galore8bit": GALORE_RANK_SHARE}
NEWTON_SCHULZ_STEPS = 5
# For each m^3 of an eigendecomposition: 10 FLOPs, at an assumed fiftieth of a matmul's rate.
EIGH_FLOPS = 500


def stepped_parameters(stage: Stage) -> Column:
    """Return how many parameters one rank steps."""
    layouts = stage.layouts
    return np.where(layouts.zero >= 1, stage.trained.sharded(layouts), stage.trained.whole)


def optimizer_s(stage: Stage, shard_group: Group) -> Column:
    """Return the time of one step, without the part that runs on the host."""
    layouts = stage.layouts
    step_bytes = (
        FUSED_STEP_BYTES if layouts.problem.framework.fused_optimizer else UNFUSED_STEP_BYTES
    )
    # Both moments and the master weight are read, and written again.
    saved_bytes = 2 * (FP32_BYTES - moment_bytes(layouts)) + saved_master_bytes(layouts)
    step_bytes = step_bytes - 2 * saved_bytes
    is_eager = layouts.native_code and layouts.on_cpu
    added_bytes = EAGER_8_BIT_STEP_BYTES if is_eager else -SAVED_BY_8_BIT_STATE_BYTES
    in_8_bits = layouts.recipes.map("optimizer", lambda name: SHARE_STEPPED_IN_8_BITS.get(name, 0))
    # Without master weights, everything is half as wide.
    width = np.where(layouts.has_master_weights, 1, 0.5)
    moved_bytes = stepped_parameters(stage) * (step_bytes + in_8_bits * added_bytes) * width
    elementwise_s = moved_bytes / achieved_rates(stage.cluster).memory_bytes_per_s
    return (1 - host_share(layouts)) * elementwise_s + _matrix_step_s(stage, shard_group)


def _matrix_step_s(stage: Stage, shard_group: Group) -> Column:
    """Return the time of Muon's or GaLore's matmuls, and of gathering Muon's sharded matrices."""
    layouts, rates = stage.layouts, achieved_rates(stage.cluster)
    steps_matrices = layouts.recipes.have("optimizer", *MATRIX_OPTIMIZERS)
    if not np.any(steps_matrices):
        return 0.0
    is_muon = layouts.recipes.have("optimizer", "muon")

    # The FLOPs for each element of a matrix.
    side, aspect = mean_matrix(layouts.problem.workload.stack)
    muon_flops = NEWTON_SCHULZ_STEPS * side * (4 + 2 * aspect)
    new_basis_flops = side * (2 + EIGH_FLOPS * aspect)
    galore_flops = 4 * GALORE_RANK_SHARE * side + new_basis_flops / GALORE_STEPS_PER_BASIS

    lacks_bf16 = not (rates.asynchronous and "bf16" in stage.cluster.formats)
    projects_master_weights = ~is_muon & layouts.has_master_weights & layouts.native_code
    in_fp32 = projects_master_weights | lacks_bf16
    peak = np.where(in_fp32, rates.fp32_flops_per_s, rates.bf16_flops_per_s)

    # Only ZeRO-1 deals out whole matrices. Under the other stages each rank steps them all.
    parameters = np.where(layouts.zero == 1, stepped_parameters(stage), stage.trained.whole)
    elements = parameters * stage.share_in_layers
    flops = elements * np.where(is_muon, muon_flops, galore_flops)
    matrices = stage.total(lambda layer: len(layer.matrices))
    gather_s = when(is_muon & (layouts.zero >= 2), shard_group.ring_s(2 * elements, matrices))
    return when(steps_matrices, flops / (rates.gemm_efficiency * peak)) + gather_s
