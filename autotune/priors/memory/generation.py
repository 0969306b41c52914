"""The phases in which memory can peak while transformers' `generate` writes completions."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.generation import GenerationSizes
from autotune.priors.memory.activations import forward_bytes_per_token
from autotune.priors.memory.state import State
from autotune.priors.stages import Stage
from autotune.workload.shard import FP32_BYTES

# Sampling holds the last logits, their scores, their softmax and its noise in fp32.
SAMPLING_COPIES = 4


class GenerationPhases:
    """Each phase is what the rank holds, by category, beside its weights and optimizer state."""

    def __init__(self, stage: Stage, state: State, sizes: GenerationSizes) -> None:
        self._stage = stage
        self._state = state
        self._sizes = sizes
        self._layouts = stage.layouts

    def all(self) -> list[Tally]:
        """Return every phase."""
        return [self.prefill(), self.last_attention(), self.last_sampling()]

    def prefill(self) -> Tally:
        """Return what is held while the last layer reads all the prompts at once."""
        prompt_len = self._sizes.generation.prompt_len
        # A sliding window is at first a view of the whole prompt's keys, which keeps them all.
        state = self._cache_bytes(0)
        cache = state + prompt_len * (self._cache_bytes(1) - state)
        in_layer = self._sizes.sequences * prompt_len * forward_bytes_per_token(self._stage)
        return self._throughout + Tally(kv_cache=cache, activations=in_layer)

    def last_attention(self) -> Tally:
        """Return what is held while a layer attends for the last token."""
        sizes, seq_len = self._sizes, self._sizes.generation.seq_len
        expanded = self._stage.largest(lambda layer: sizes.expanded_bytes(layer, seq_len))
        return self._throughout + {"kv_cache": self._cache_bytes(seq_len) + expanded}

    def last_sampling(self) -> Tally:
        """Return what is held while the last token is drawn."""
        logits = self._sizes.sequences * self._layouts.vocab * FP32_BYTES * SAMPLING_COPIES
        cache = self._cache_bytes(self._sizes.generation.seq_len)
        return self._throughout + Tally(kv_cache=cache, logits=when(self._stage.last, logits))

    def _cache_bytes(self, tokens: int) -> Column:
        decoding = self._layouts.problem.workload.stack.decoding_layers
        return self._stage.total(
            lambda layer: self._sizes.cache_bytes(layer, tokens) if layer in decoding else 0
        )

    @cached_property
    def _throughout(self) -> Tally:
        gradients = when(~self._state.frees_gradients, self._state.gradients)
        return Tally(gradients=gradients, gathered=self._weights_copy)

    @cached_property
    def _weights_copy(self) -> Column:
        """The weights that are gathered, or that autocast casts and keeps for a forward pass."""
        stage, sizes, layouts = self._stage, self._sizes, self._layouts
        whole = stage.parameters.whole * stage.bytes_per_weight
        window = 2 * stage.largest_layer_bytes + stage.larger_end * layouts.compute_bytes
        is_cast = (sizes.weight_bytes > layouts.compute_bytes) & (not layouts.frozen)
        return np.where(sizes.gathers_each_token, window, when(sizes.gathers | is_cast, whole))
