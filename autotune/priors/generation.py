"""The sizes of one rank's generation, as both the memory and the time model read them."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts
from autotune.workload.passes import Generation
from autotune.workload.stack import Layer

VLLM_ELEMENT_BYTES = 2


class GenerationSizes:
    """A rank generates all its sequences of a step at once, whatever the micro-batch."""

    def __init__(self, layouts: Layouts, generation: Generation) -> None:
        self._layouts = layouts
        self.generation = generation
        self.sequences = layouts.micro_batch * layouts.micro_batches

    @cached_property
    def weight_bytes(self) -> Column:
        """The size of one weight as transformers' `generate` finds it. FSDP gathers 16-bit ones."""
        layouts = self._layouts
        return np.where(self.gathers, layouts.compute_bytes, layouts.loaded_bytes)

    @cached_property
    def cache_element_bytes(self) -> Column:
        """The mean size of one element of the cache.

        Under autocast the values are 16-bit, but RoPE makes the keys as wide as the weights.
        """
        layouts = self._layouts
        if self.generation.uses_vllm:
            return VLLM_ELEMENT_BYTES
        return (layouts.compute_bytes + self.weight_bytes) / 2

    @cached_property
    def gathers(self) -> Column:
        """Whether the rank must fetch weights in order to generate."""
        layouts = self._layouts
        is_sharded = layouts.zero >= layouts.rl_sharding.shards_reference_from_zero
        return (is_sharded & (layouts.shards > 1)) | layouts.offloads("parameters")

    @cached_property
    def gathers_each_token(self) -> Column:
        """Whether it fetches every layer again for each token, and so never holds them all."""
        layouts = self._layouts
        if layouts.rl_sharding.gathers_once_to_generate or self.generation.uses_vllm:
            return np.False_
        return self.gathers & (layouts.zero == 3)

    def cache_bytes(self, layer: Layer, tokens: int) -> Column:
        """Return a layer's part of the cache, once every sequence has so many tokens."""
        shard = self._layouts.shard
        elements = sum(block.cached_elements(shard, tokens) for block in layer.blocks)
        return self.sequences * elements * self.cache_element_bytes

    def expanded_bytes(self, layer: Layer, tokens: int) -> Column:
        """Return a layer's keys and values for every query head, which transformers builds anew.

        A query does two FLOPs with each of those elements.
        """
        elements = layer.mixing_flops(tokens) / 2 / self._layouts.tp
        return self.sequences * elements * self.cache_element_bytes

    @cached_property
    def vllm_weights_bytes(self) -> float:
        """The size of vLLM's own copy of the weights on one device."""
        parameters = self._layouts.problem.workload.stack.parameters
        return parameters * VLLM_ELEMENT_BYTES / self.generation.vllm_tp

    @cached_property
    def vllm_bytes(self) -> Column:
        """All that vLLM takes of a device: its share, or else the least that it needs.

        A server has whole devices to itself.
        """
        share = self.generation.vllm_share or 1
        one_sequence = self.whole_cache_bytes(self.generation.seq_len) / self.sequences
        needed_bytes = self.vllm_weights_bytes + one_sequence
        return np.maximum(share * self._layouts.problem.cluster.memory_bytes, needed_bytes)

    def whole_cache_bytes(self, tokens: int) -> Column:
        """Return the cache of all layers, once every sequence has so many tokens."""
        counts = self._layouts.problem.workload.stack.decoding_layers.items()
        return sum(count * self.cache_bytes(layer, tokens) for layer, count in counts)
