"""What the weights cost a rank: adding up gradients, data-parallel traffic, the optimizer and offload."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.network import Group
from autotune.priors.pipeline import GATHERED_CHUNKS
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Share, Stage, mean_matrix
from autotune.schema.quantised import matrices
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.schema.strategies import GALORE_RANK_SHARE, GALORE_STEPS_PER_BASIS

# The recipe fields that this module reads. It runs once for each mix of them.
WEIGHT_FIELDS = (
    *(
        "tp",
        "cp",
        "pp",
        "vpp",
        "ep",
        "micro_batch",
        "offload",
        "zero",
        "shard_group",
        "secondary_shard_group",
    ),
    *("optimizer", "optimizer_in_backward", "precision", "master_weights", "grad_dtype"),
)

FUSED_STEP_BYTES = 40  # for each parameter: the norm, the clip and AdamW, read and written
UNFUSED_STEP_BYTES = 100
SAVED_BY_8_BIT_STATE_BYTES = 12  # two moments, read and written, each in one byte and not four
EAGER_8_BIT_STEP_BYTES = 1500  # on top: it searches a table for every moment; measured on a CPU
SHARE_IN_8_BITS = {
    "adamw8bit": 1,
    "galore8bit": GALORE_RANK_SHARE,
}  # of the elements, those stepped so
HOST_STEP_BYTES = 28
DISK_STEP_BYTES = 30  # 16 read and 14 written
BUCKET_BYTES = 160e6  # of gradients, where they are not reduced layer by layer
NEWTON_SCHULZ_STEPS = 5
EIGH_FLOPS = (
    500  # for each m^3, at a matmul's rate: the 10 that it takes, at a fiftieth of that. Assumed
)


class Weights:
    def __init__(self, layouts: Layouts, stage: Stage) -> None:
        self._layouts, self._stage, self._rates = (
            layouts,
            stage,
            achieved_rates(layouts.problem.cluster),
        )
        self._stepped = np.where(
            layouts.zero >= 1, stage.trained.sharded(layouts), stage.trained.whole
        )
        # Torch keeps only a few chunks gathered, so each round of pp micro-batches gathers the others again.
        regathered = (
            layouts.built_in
            * np.maximum(0, 1 - GATHERED_CHUNKS / layouts.vpp)
            * layouts.stores_shards
        )
        once_a_step = 1 + regathered * (2 * layouts.micro_batches / layouts.pp - 1)
        self._gathers = np.where(layouts.gathers_each_pass, 2 * layouts.micro_batches, once_a_step)
        self._reductions = np.where(layouts.reduces_each_micro_batch, layouts.micro_batches, 1)
        self._groups = [
            (Group(self._rates, layouts.shards, layouts.tp), layouts.shards, layouts.peers)
        ]
        if layouts.problem.model.experts:
            experts = Group(self._rates, layouts.expert_shards, layouts.ep * layouts.expert_tp)
            self._groups.append((experts, layouts.expert_shards, layouts.expert_peers))

    def traffic_s(self) -> Column:
        """On the device, in a whole step: adding up gradients, and copying into and out of the collectives' buffers."""
        layouts, stage = self._layouts, self._stage
        # A fused matmul adds a gradient up as it computes it, mostly in the shadow of its arithmetic.
        fused = layouts.problem.framework.fused_elementwise
        adding = layouts.grad_bytes / 2 if fused else layouts.compute_bytes + 2 * layouts.grad_bytes
        adding = adding * layouts.micro_batches * ~layouts.reduces_each_micro_batch
        in_units = layouts.copies | (layouts.zero >= 2)
        reducing = in_units * self._reductions * (layouts.compute_bytes + 2 * layouts.grad_bytes)
        gathering = layouts.copies_every_weight * self._gathers * stage.weight_bytes * 2
        moved_bytes = stage.trained.whole * (adding + reducing) + stage.parameters.whole * gathering
        return moved_bytes / self._rates.memory_bytes_per_s

    def optimizer_s(self) -> Column:
        layouts, problem, rates = self._layouts, self._layouts.problem, self._rates
        step_bytes = FUSED_STEP_BYTES if problem.framework.fused_optimizer else UNFUSED_STEP_BYTES
        saved_bytes = (
            -EAGER_8_BIT_STEP_BYTES if layouts.steps_8_bit_eagerly else SAVED_BY_8_BIT_STATE_BYTES
        )
        in_8_bits = layouts.recipes.map("optimizer", lambda name: SHARE_IN_8_BITS.get(name, 0))
        step_s = (
            (step_bytes - in_8_bits * saved_bytes)
            * np.where(layouts.master, 1, 0.5)
            / rates.memory_bytes_per_s
        )
        return self._stepped * step_s * ~layouts.host_optimizer + self._matrices_s()

    def _matrices_s(self) -> Column:
        """Muon's and GaLore's matmuls. Only ZeRO-1 deals out whole matrices: of shards, each rank steps the whole."""
        layouts, stage, rates = self._layouts, self._stage, self._rates
        model, muon = layouts.problem.model, layouts.recipes.have("optimizer", "muon")
        if not np.any(chosen := layouts.recipes.have("optimizer", *MATRIX_OPTIMIZERS)):
            return 0.0
        # For each element of a matrix whose shorter side is m and whose longer is n.
        m, m_over_n = mean_matrix(model)
        orthogonalising = NEWTON_SCHULZ_STEPS * m * (4 + 2 * m_over_n)
        projecting = m * (
            4 * GALORE_RANK_SHARE + (2 + EIGH_FLOPS * m_over_n) / GALORE_STEPS_PER_BASIS
        )
        in_bf16 = rates.asynchronous and "bf16" in layouts.problem.cluster.formats
        in_fp32 = np.where(muon, not in_bf16, layouts.master & layouts.built_in | (not in_bf16))
        flops_per_s = rates.gemm_efficiency * np.where(
            in_fp32, rates.fp32_flops_per_s, rates.bf16_flops_per_s
        )
        elements = np.where(layouts.zero == 1, self._stepped, stage.trained.whole)
        elements = elements * stage.share_in_layers
        gather_s = (
            muon
            * (layouts.zero >= 2)
            * self._groups[0][0].ring_s(2 * elements, stage.layers * len(matrices(model)))
        )
        return (
            chosen * elements * np.where(muon, orthogonalising, projecting) / flops_per_s + gather_s
        )

    def dp_s(self) -> Column:
        """All of a step's data-parallel collectives, before any overlap."""
        layouts, stage, rates = self._layouts, self._stage, self._rates
        layer_by_layer = layouts.copies | (layouts.zero >= 2)
        calls = np.where(
            layer_by_layer,
            stage.layers + 2,
            np.ceil(stage.trained.whole * layouts.grad_bytes / BUCKET_BYTES),
        )
        if np.any(layouts.trainer_offloads):  # it sends each tensor by itself
            model = layouts.problem.model
            calls = np.where(
                layouts.trainer_offloads,
                stage.layers * (len(matrices(model)) + model.layer_norms),
                calls,
            )
        # Gloo has no reduce-scatter of its own, and FSDP's replicas have no use for one.
        all_reduces = (
            (layouts.zero == 0) | layouts.copies & (layouts.zero == 1) | (not rates.asynchronous)
        )
        all_reduces = all_reduces | layouts.sums_late
        total_s = self._gather_s(calls)
        for (group, shards, peers), trained in zip(self._groups, stage.trained, strict=False):
            size_bytes = trained * layouts.grad_bytes
            reduce_s = np.where(
                all_reduces, group.all_reduce_s(size_bytes, calls), group.ring_s(size_bytes, calls)
            )
            total_s = total_s + self._reductions * reduce_s
            # Under hybrid sharding, each shard is also summed over its copies, once a step.
            if np.any((replicas := peers / shards) > 1):
                across = Group(
                    rates,
                    np.maximum(1, replicas),
                    layouts.problem.cluster.devices / layouts.pp / replicas,
                )
                total_s = total_s + across.all_reduce_s(size_bytes / shards, calls)
        return total_s

    def _gather_s(self, calls: Column) -> Column:
        layouts, stage = self._layouts, self._stage
        # Weights that are stored in shards are all gathered. Otherwise only the updated ones are, as they are stored.
        updated_bytes = np.where(
            layouts.copies & (layouts.zero == 1) & layouts.master, FP32_BYTES, layouts.compute_bytes
        )
        sizes = Share(
            *(
                np.where(layouts.stores_shards, every * stage.weight_bytes, trained * updated_bytes)
                for every, trained in zip(stage.parameters, stage.trained, strict=True)
            )
        )
        once_s = sum(
            group.ring_s(size, calls)
            for (group, *_), size in zip(self._groups, sizes, strict=False)
        )
        total_s = (layouts.zero > 0) * self._gathers * once_s
        if np.any(near := layouts.second_shards):  # backward gathers from the second copy
            ranks = np.maximum(1, near)
            experts = Group(
                self._rates, layouts.among_expert_peers(ranks), layouts.ep * layouts.expert_tp
            )
            near_s = Group(self._rates, ranks, layouts.tp).ring_s(
                sizes.dense, calls
            ) + experts.ring_s(sizes.experts, calls)
            total_s = np.where(
                (near > 0) & layouts.gathers_each_pass,
                self._gathers / 2 * (once_s + near_s),
                total_s,
            )
        return total_s

    def host_link_s(self) -> Column:
        """Under an offloaded optimizer, gradients go down and weights come back, while the device waits."""
        layouts = self._layouts
        # The built-in trainer sends gradients beside backward, and streamed weights come back as they are needed.
        ways = np.where(layouts.trainer_offloads, 1 * ~layouts.host_parameters, 2)
        return (
            layouts.host_optimizer
            * self._stepped
            * ways
            * layouts.compute_bytes
            / self._rates.host_bytes_per_s
        )

    def host_step_s(self) -> Column:
        layouts, rates = self._layouts, self._rates
        # It also reads the gradient for its norm, and writes the weights that compute.
        step_bytes = HOST_STEP_BYTES + layouts.trainer_offloads * (
            layouts.grad_bytes + 4 + layouts.compute_bytes
        )
        cpu_s = step_bytes * layouts.problem.cluster.devices_on_a_node / rates.host_step_bytes_per_s
        disk_bytes = DISK_STEP_BYTES - layouts.steps_in_backward * layouts.grad_bytes
        return (
            layouts.host_optimizer
            * self._stepped
            * np.maximum(cpu_s, layouts.on_disk * disk_bytes / rates.disk_bytes_per_s)
        )

    def streaming_s(self) -> Column:
        """What runs beside the compute: offloaded weights come up for each pass."""
        layouts, stage, rates = self._layouts, self._stage, self._rates
        bytes_per_s = np.minimum(
            rates.host_bytes_per_s, np.where(layouts.on_disk, rates.disk_bytes_per_s, np.inf)
        )
        size_bytes = stage.parameters.sharded(layouts) * stage.weight_bytes
        # In the built-in trainer every micro-batch's gradients go down too, and the host adds them up.
        grad_bytes = np.where(layouts.peers > 1, layouts.grad_bytes, layouts.compute_bytes)
        adding_s = (
            3
            * layouts.grad_bytes
            * layouts.problem.cluster.devices_on_a_node
            / rates.host_step_bytes_per_s
        )
        adding_s = np.maximum(
            adding_s, layouts.on_disk * layouts.grad_bytes / rates.disk_bytes_per_s
        )
        gradients_s = self._stepped * np.maximum(
            grad_bytes / rates.host_bytes_per_s, adding_s * ~layouts.steps_in_backward
        )
        weights_s = layouts.host_parameters * self._gathers * size_bytes / bytes_per_s
        return weights_s + layouts.trainer_offloads * layouts.micro_batches * gradients_s
