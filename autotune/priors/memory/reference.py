"""The frozen reference model of DPO and GRPO: its weights, and what its pass gathers."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.stages import Stage


class ReferenceModel:
    """A second copy of one stage's weights, in bytes on one rank."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._layouts = stage.layouts
        self._library = stage.layouts.rl_sharding

    @cached_property
    def weights(self) -> Column:
        """What stays on the device for the whole step."""
        layouts, parameters = self._layouts, self._stage.parameters
        count = np.where(self._is_sharded, parameters.sharded(layouts), parameters.whole)
        stored = when(~layouts.offloads("parameters"), count * layouts.loaded_bytes)
        # FSDP frees a gathered unit after forward only under ZeRO-3, and no backward follows.
        return stored + when(self._is_sharded & (layouts.zero < 3), self._whole_copy)

    @cached_property
    def gathered(self) -> Column:
        """What its forward pass gathers or casts beside that."""
        layouts, stage = self._layouts, self._stage
        fetches = (self._is_sharded & (layouts.zero == 3)) | layouts.offloads("parameters")
        if self._library.reference_is_one_unit:
            # FSDP2 gathers into one buffer, and then copies each tensor out of it.
            window = 2 * self._whole_copy
        else:
            window = 2 * stage.largest_layer_bytes + stage.larger_end * layouts.compute_bytes
        is_cast = ~self._is_sharded & (layouts.loaded_bytes > layouts.compute_bytes)
        return when(fetches, window) + when(is_cast, stage.largest_matrix * layouts.compute_bytes)

    @cached_property
    def _is_sharded(self) -> Column:
        layouts = self._layouts
        return (layouts.zero >= self._library.shards_reference_from_zero) & (layouts.shards > 1)

    @cached_property
    def _whole_copy(self) -> Column:
        return self._stage.parameters.whole * self._layouts.compute_bytes
