"""What a rank keeps of its parameters: weights, gradients and optimizer state, on the device and off it."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.stages import Share, Stage, mean_matrix
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.schema.strategies import GALORE_RANK_SHARE

# Values of state for each element of a layer's matrices. All else has AdamW's two.
MOMENTS = {
    "adamw": 2,
    "adamw8bit": 2,
    "galore": 2 * GALORE_RANK_SHARE,
    "galore8bit": 2 * GALORE_RANK_SHARE,
    "muon": 1,
}
# Bytes for each element of the matrix that is being stepped: a Gram matrix and its vectors, or Newton-Schulz's terms.
STEP_SCRATCH = {"galore": 4, "galore8bit": 4, "muon": 9}
HOST_STAGING = 1.15  # pinned buffers beside offloaded state


class State:
    """Bytes. FSDP-like frameworks store the master weights and cast them; the others store both."""

    def __init__(self, layouts: Layouts, stage: Stage) -> None:
        problem, recipes = layouts.problem, layouts.recipes
        self._layouts, frozen = layouts, problem.job.adapter != "none"

        master_bytes = FP32_BYTES * (layouts.master & (layouts.compute_bytes < FP32_BYTES))
        stores_master = layouts.casts & (master_bytes > 0) & (not frozen)
        stored = np.where(
            layouts.stores_shards, stage.parameters.sharded(layouts), stage.parameters.whole
        )
        weights = np.where(stores_master, FP32_BYTES, stage.weight_bytes) * stored
        self.second_copy = 0.0
        if np.any(second := layouts.second_shards):
            ranks, (dense, experts) = np.maximum(1, second), stage.parameters
            second_copy = (
                (second > 0)
                * stage.weight_bytes
                * (dense / ranks + experts / layouts.among_expert_peers(ranks))
            )
            # FSDP makes it in forward and uses it up in backward, and the head needs none. DeepSpeed's lasts.
            self.second_copy = (
                layouts.casts
                * second_copy
                * (1 - stage.table / np.maximum(stage.table, dense + experts))
            )
            weights = weights + ~layouts.casts * second_copy

        stepped = self._from(1, stage.trained)
        of_matrices = recipes.have("optimizer", *MATRIX_OPTIMIZERS) * stage.share_in_layers
        in_matrices, others = stepped * of_matrices, stepped * (1 - of_matrices)
        if (
            not frozen
        ):  # beside FSDP, ZeRO-1 deals out whole tensors, so the rank with a table may have more
            others = np.maximum(
                others,
                stage.table * (layouts.casts & (layouts.zero == 1) & (stage.first | stage.last)),
            )
        stepped, wide_bytes = in_matrices + others, np.where(layouts.master, FP32_BYTES, 2)
        moment_bytes = np.where(recipes.have("optimizer", "adamw8bit", "galore8bit"), 1, wide_bytes)
        basis = (
            GALORE_RANK_SHARE * mean_matrix(problem.model)[1]
        )  # the rank, for each row of the shorter side
        basis_bytes = recipes.have("optimizer", "galore", "galore8bit") * wide_bytes * basis
        optimizer = (
            in_matrices * (recipes.map("optimizer", MOMENTS.get) * moment_bytes + basis_bytes)
            + others * 2 * moment_bytes
            + stepped * master_bytes * ~stores_master
        )

        self.grad_bytes = np.where(stores_master, FP32_BYTES, layouts.grad_bytes)  # of one element
        beside = 2 * (problem.framework.keeps_16_bit_gradients & (self.grad_bytes == FP32_BYTES))
        # A pipeline adds up whole gradients until the end of the step.
        whole_too = (layouts.zero >= 2) & (layouts.pp > 1) & (layouts.shards > 1)
        shards_too = ~whole_too | (
            not layouts.built_in
        )  # FSDP makes a unit's shard as it frees the whole
        grads = (self.grad_bytes + beside) * (
            shards_too * self._from(2, stage.trained) + whole_too * stage.trained.whole
        )
        grads = grads * ~layouts.steps_in_backward

        self.weights = weights * ~layouts.host_parameters
        self.gradients = grads * ~layouts.host_optimizer
        self.optimizer = optimizer * ~layouts.host_optimizer
        self.step_scratch = (
            (not problem.framework.fused_optimizer)
            * ~layouts.host_optimizer
            * stepped
            * moment_bytes
        )
        self.matrix_scratch = stage.matrix * recipes.map(
            "optimizer", lambda name: STEP_SCRATCH.get(name, 0)
        )
        # Torch's own gradients are freed after each step. The other frameworks keep a buffer for them.
        self.frees_gradients = layouts.casts | ~layouts.master

        # The host steps the master weights, or else a copy of those that it does not have already.
        own_copy = layouts.compute_bytes * ((master_bytes == 0) & ~layouts.host_parameters)
        beside_moments = own_copy + self.grad_bytes * ~layouts.steps_in_backward
        moved = (
            weights - self.weights + layouts.host_optimizer * (optimizer + beside_moments * stepped)
        )
        self.disk = moved * layouts.on_disk
        # On its way to the disk: four layers' state, or in the built-in trainer a few gradients of the largest tensor.
        passing = np.where(
            layouts.trainer_offloads,
            16 * np.maximum(stage.table, stage.matrix),
            4 * 16 * stage.layer,
        )
        self.host = HOST_STAGING * np.where(layouts.on_disk, np.minimum(moved, passing), moved)

    def _from(self, zero: int, share: Share) -> Column:
        """The parameters that a rank holds of something that is sharded from this ZeRO stage on."""
        return np.where(self._layouts.zero >= zero, share.sharded(self._layouts), share.whole)
