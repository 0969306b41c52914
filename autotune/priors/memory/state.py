"""What a rank keeps of its parameters: weights, gradients and optimizer state, on the device and off it."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.stages import Share, Stage

# Values of state for each parameter. GaLore is taken at a rank of a quarter of the width.
MOMENTS = {"adamw": 2, "adamw8bit": 2, "galore": 0.7, "galore8bit": 0.7, "muon": 1.1}
HOST_STAGING = 1.15  # pinned buffers beside offloaded state


class State:
    """Bytes. FSDP-like frameworks store the master weights and cast them; the others store both."""

    def __init__(self, layouts: Layouts, stage: Stage) -> None:
        problem, recipes = layouts.problem, layouts.recipes
        self._layouts, frozen = layouts, problem.job.adapter != "none"

        master_bytes = FP32_BYTES * (layouts.master & (layouts.compute_bytes < FP32_BYTES))
        stores_master = layouts.casts & (master_bytes > 0) & (not frozen)
        stored = np.where(layouts.stores_shards, stage.parameters.sharded(layouts), stage.parameters.whole)
        weights = np.where(stores_master, FP32_BYTES, stage.weight_bytes) * stored
        self.second_copy = 0.0
        if np.any(second := layouts.second_shards):
            ranks, (dense, experts) = np.maximum(1, second), stage.parameters
            second_copy = (
                (second > 0) * stage.weight_bytes * (dense / ranks + experts / layouts.among_expert_peers(ranks))
            )
            # FSDP makes it in forward and uses it up in backward, and the head needs none. DeepSpeed's lasts.
            self.second_copy = (
                layouts.casts * second_copy * (1 - stage.table / np.maximum(stage.table, dense + experts))
            )
            weights = weights + ~layouts.casts * second_copy

        stepped = self._from(1, stage.trained)
        if not frozen:  # beside FSDP, ZeRO-1 deals out whole tensors, so the rank with a table may have more
            stepped = np.maximum(
                stepped, stage.table * (layouts.casts & (layouts.zero == 1) & (stage.first | stage.last))
            )
        moment_bytes = np.where(recipes.have("optimizer", "adamw8bit", "galore8bit"), 1, np.where(layouts.master, 4, 2))
        optimizer = stepped * (recipes.map("optimizer", MOMENTS.get) * moment_bytes + master_bytes * ~stores_master)

        self.grad_bytes = np.where(stores_master, FP32_BYTES, layouts.grad_bytes)  # of one element
        beside = 2 * (problem.framework.keeps_16_bit_gradients & (self.grad_bytes == FP32_BYTES))
        # A pipeline adds up whole gradients until the end of the step.
        whole_too = (layouts.zero >= 2) & (layouts.pp > 1) & (layouts.shards > 1)
        shards_too = ~whole_too | (not layouts.built_in)  # FSDP makes a unit's shard as it frees the whole
        grads = (self.grad_bytes + beside) * (
            shards_too * self._from(2, stage.trained) + whole_too * stage.trained.whole
        )
        grads = grads * recipes.have("optimizer_in_backward", False)

        self.weights = weights * ~layouts.host_parameters
        self.gradients = grads * ~layouts.host_optimizer
        self.optimizer = optimizer * ~layouts.host_optimizer
        self.step_scratch = (not problem.framework.fused_optimizer) * ~layouts.host_optimizer * stepped * moment_bytes
        # Torch's own gradients are freed after each step. The other frameworks keep a buffer for them.
        self.frees_gradients = layouts.casts | ~layouts.master

        moved = weights - self.weights + layouts.host_optimizer * (optimizer + self.grad_bytes * stepped)
        self.disk = moved * layouts.on_disk
        self.host = HOST_STAGING * np.where(layouts.on_disk, np.minimum(moved, 4 * 16 * stage.layer), moved)

    def _from(self, zero: int, share: Share) -> Column:
        """The parameters that a rank holds of something that is sharded from this ZeRO stage on."""
        return np.where(self._layouts.zero >= zero, share.sharded(self._layouts), share.whole)
