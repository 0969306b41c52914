"""The peak while a model is built whole on each device, before it is sharded."""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.memory.state import State
from autotune.priors.stages import Stage
from autotune.workload.shard import FP32_BYTES


def loads_whole(layouts: Layouts) -> Column:
    """Return whether a rank holds weights at the start that it does not store afterwards."""
    return layouts.recipes.have("sharded_loading", False) & (layouts.zero == 3)


def loading_phase(stage: Stage, state: State) -> Tally:
    """Return how that moment differs from the lasting state, of which nothing is there yet."""
    layouts = stage.layouts
    element_bytes = stage.bytes_per_weight if layouts.frozen else layouts.loaded_bytes
    element_bytes = np.where(layouts.stores_frozen_in_fp32, FP32_BYTES, element_bytes)
    # Each unit's shard is copied out before the unit is freed.
    first_shard = np.maximum(stage.larger_end, stage.largest_layer) / layouts.shards
    return Tally(
        weights=element_bytes * stage.parameters.whole - state.weights,
        optimizer=-state.optimizer,
        buffers=element_bytes * first_shard - state.buffers,
    )
