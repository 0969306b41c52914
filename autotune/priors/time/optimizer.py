"""The time of the optimizer's step on the device."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.matrix_optimizers import mean_matrix
from autotune.priors.matrix_owners import BusiestRank, busiest_rank, stepped_in_matrices
from autotune.priors.network import Group
from autotune.priors.optimizer_state import host_share, moment_bytes, saved_master_bytes
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.schema.strategies import GALORE_RANK_SHARE, GALORE_STEPS_PER_BASIS
from autotune.workload.matrix_owners import NEWTON_SCHULZ_STEPS
from autotune.workload.shard import FP32_BYTES

# What the norm, the clip and AdamW read and write for one parameter.
FUSED_STEP_BYTES = 40
UNFUSED_STEP_BYTES = 100
# Two moments are read and written, each in one byte and not in four.
SAVED_BY_8_BIT_STATE_BYTES = 12
# On a CPU, torchao searches a table for every moment. It was measured as this much more traffic.
EAGER_8_BIT_STEP_BYTES = 1500
SHARE_STEPPED_IN_8_BITS = {"adamw8bit": 1, "galore8bit": GALORE_RANK_SHARE}
UPDATE_BYTES = 2  # Muon sends its updates in BF16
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
    stepped = stepped_parameters(stage)
    in_layers = stepped * stage.share_in_layers
    stepped = stepped + (stepped_in_matrices(stage, in_layers) - in_layers)
    moved_bytes = stepped * (step_bytes + in_8_bits * added_bytes) * width
    elementwise_s = moved_bytes / achieved_rates(stage.cluster).memory_bytes_per_s
    return (1 - host_share(layouts)) * elementwise_s + _matrix_step_s(stage, shard_group)


def _matrix_step_s(stage: Stage, shard_group: Group) -> Column:
    """Return the time of Muon's or GaLore's matmuls on the busiest rank, with Muon's traffic."""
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

    busiest = busiest_rank(stage)
    elements = stage.trained.whole * stage.share_in_layers
    flops = elements * np.where(
        is_muon, muon_flops * busiest.flops, galore_flops * busiest.elements
    )
    traffic_s = when(is_muon, _muon_traffic_s(stage, shard_group, elements, busiest))
    return when(steps_matrices, flops / (rates.gemm_efficiency * peak)) + traffic_s


def _muon_traffic_s(
    stage: Stage, shard_group: Group, elements: Column, busiest: BusiestRank
) -> Column:
    """Return the time to bring whole matrices to the ranks that step them, and the results back.

    ZeRO-1's gather of the stepped weights counts with the data-parallel traffic.
    """
    layouts, rates = stage.layouts, achieved_rates(stage.cluster)
    matrices = stage.total(lambda layer: len(layer.matrices))
    gather_s = shard_group.ring_s(UPDATE_BYTES * elements, matrices)
    if layouts.sharding_library == "deepspeed":
        return when(layouts.zero == 3, gather_s)  # its other stages reduce whole matrices to a rank

    whole_bytes = UPDATE_BYTES * elements * busiest.elements * layouts.tp
    over_tp_s = Group(rates, layouts.tp).ring_s(whole_bytes, matrices * busiest.elements)
    is_balanced = layouts.recipes.have("balanced_muon", True)
    if not np.any(is_balanced):
        return over_tp_s + when(layouts.zero >= 2, gather_s)

    expert_group = Group(rates, layouts.expert_shards, layouts.ep * layouts.expert_tp)
    weight_bytes = np.where(layouts.has_master_weights, FP32_BYTES, layouts.compute_bytes)
    dense, experts = (count * stage.share_in_layers * weight_bytes for count in stage.trained)
    broadcasts_s = shard_group.ring_s(dense, matrices) + expert_group.ring_s(experts, stage.layers)
    exchanges_s = _exchanges_s(stage, shard_group, elements * busiest.dense_elements)
    # An expert's owner holds it already, unless there are more ranks than experts.
    held_share = np.minimum(1, layouts.problem.model.experts / layouts.ep / layouts.expert_shards)
    in_experts = elements * (busiest.elements - busiest.dense_elements)
    exchanges_s = exchanges_s + _exchanges_s(stage, expert_group, in_experts * (1 - held_share))
    sharded_s = np.where(is_balanced, exchanges_s, gather_s)
    replicated_s = when(is_balanced & (layouts.zero == 0), broadcasts_s)
    return over_tp_s + np.where(layouts.zero >= 2, sharded_s, replicated_s)


def _exchanges_s(stage: Stage, group: Group, owned_elements: Column) -> Column:
    """Return the time for owners to get so many elements and return them, in several rounds."""
    rounds = np.ceil(owned_elements / np.maximum(1, stage.largest_matrix))
    return 2 * rounds * group.all_to_all_s(UPDATE_BYTES * owned_elements / np.maximum(1, rounds))
