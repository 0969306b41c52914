"""The work of writing a step's completions: one pass over the prompts, then a token at a time."""

from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.generation import VLLM_ELEMENT_BYTES, GenerationSizes
from autotune.priors.layouts import Layouts
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import NF4_BYTES
from autotune.priors.time.layer import LayerCosts
from autotune.workload.passes import FORWARD

# These three are assumed, since there are no runs to measure them on.
# Without autograd, the host issues an operator in this share of the time that it takes in training.
OPERATOR_SHARE_WITHOUT_AUTOGRAD = 0.5
# What `generate` issues for each token beside the layers: the mask, sampling and the stop check.
OPERATORS_PER_TOKEN = 60
# vLLM replays a CUDA graph for each token, so only its scheduler and its sampler take time.
VLLM_HOST_S_PER_TOKEN = 1e-3


class GenerationWork(NamedTuple):
    """The work of one rank in a whole step."""

    device_s: Column = 0.0
    operators: Column = 0.0
    network_s: Column = 0.0


def generation_work(layouts: Layouts) -> GenerationWork:
    """Return the work if some completion has the full length, since all the others wait for it."""
    generation = layouts.problem.workload.generation
    if generation is None:
        return GenerationWork()
    decoding = Decoding(layouts, GenerationSizes(layouts, generation))
    return decoding.in_vllm() if generation.uses_vllm else decoding.in_transformers()


class Decoding:
    """Each new token reads the weights and the cache, so memory or the host sets the pace."""

    def __init__(self, layouts: Layouts, sizes: GenerationSizes) -> None:
        self._layouts = layouts
        self._sizes = sizes
        self._generation = generation = sizes.generation
        self._stack = layouts.problem.workload.stack
        self._rates = achieved_rates(layouts.problem.cluster)
        self._mean_len = generation.prompt_len + generation.new_tokens // 2

    def in_transformers(self) -> GenerationWork:
        """Return the work of `generate`, which runs the training model's eager code."""
        layouts, sizes, tokens = self._layouts, self._sizes, self._generation.new_tokens
        weights_bytes = self._weights_met(sizes.sequences) / layouts.tp * self._weight_traffic()
        expanded_bytes = sum(
            count * sizes.expanded_bytes(layer, self._mean_len)
            for layer, count in self._stack.decoding_layers.items()
        )
        # The cache is copied to grow by a token, and is then written out for every head and read.
        cache_bytes = 2 * (sizes.whole_cache_bytes(self._mean_len) + expanded_bytes)
        rates = self._rates
        in_fp32 = layouts.compute_bytes > 2
        peak = np.where(in_fp32, rates.fp32_flops_per_s, rates.bf16_flops_per_s) * layouts.tp
        gathers = np.where(sizes.gathers_each_token, tokens, 1)
        return GenerationWork(
            device_s=self._device_s(weights_bytes, cache_bytes, peak),
            operators=tokens * self._operators_per_token() * OPERATOR_SHARE_WITHOUT_AUTOGRAD,
            network_s=gathers * self._gather_s() + self._tp_sums_s(layouts.tp, sizes.sequences),
        )

    def in_vllm(self) -> GenerationWork:
        """Return the work of vLLM, which takes sequences in waves if its cache cannot hold all."""
        sizes, generation = self._sizes, self._generation
        capacity_bytes = sizes.vllm_bytes - sizes.vllm_weights_bytes
        needed_bytes = sizes.whole_cache_bytes(generation.seq_len)
        waves = np.maximum(1, needed_bytes / np.maximum(1, capacity_bytes))
        # The ranks of one vLLM pool their sequences, and each holds a part of the weights.
        at_once = sizes.sequences * generation.vllm_tp / waves
        weights_bytes = waves * self._weights_met(at_once) * VLLM_ELEMENT_BYTES / generation.vllm_tp
        cache_bytes = sizes.whole_cache_bytes(self._mean_len)
        device_s = self._device_s(weights_bytes, cache_bytes, self._rates.bf16_flops_per_s)
        loading_s = 2 * sizes.vllm_weights_bytes / self._rates.memory_bytes_per_s
        return GenerationWork(
            device_s=device_s + loading_s + waves * generation.new_tokens * VLLM_HOST_S_PER_TOKEN,
            network_s=self._gather_s() + waves * self._tp_sums_s(generation.vllm_tp, at_once),
        )

    def _device_s(self, weights_bytes: Column, cache_bytes: Column, peak: Column) -> Column:
        """Return the time of the prompts and of all tokens, given the traffic of one token."""
        stack, generation, rates = self._stack, self._generation, self._rates
        flop_s = self._sizes.sequences / (peak * rates.gemm_efficiency)
        prefill_s = 0.0
        if generation.prompt_len:
            flops = FORWARD.flops_per_token(stack, generation.prompt_len, head_share=0)
            prefill_s = generation.prompt_len * flops * flop_s
        matmuls_s = np.maximum(
            weights_bytes / rates.memory_bytes_per_s, 2 * stack.active_weights * flop_s
        )
        token_s = matmuls_s + cache_bytes / rates.memory_bytes_per_s
        return prefill_s + generation.new_tokens * token_s

    def _weights_met(self, sequences: Column) -> Column:
        """Return the weights that the next tokens of so many sequences meet between them."""
        model = self._layouts.problem.model
        idle_share = 0.0
        if model.experts:
            idle_share = (1 - model.experts_per_token / model.experts) ** sequences
        in_layers = sum(
            count * (layer.parameters - idle_share * layer.expert_parameters)
            for layer, count in self._stack.decoding_layers.items()
        )
        return in_layers + self._stack.head.active_weights

    def _weight_traffic(self) -> Column:
        """Return the bytes that move for one weight. One that is cast is written and read again."""
        layouts = self._layouts
        if layouts.problem.job.adapter == "qlora":
            return NF4_BYTES + 2 * layouts.compute_bytes
        stored_bytes = self._sizes.weight_bytes
        is_cast = stored_bytes > layouts.compute_bytes
        return stored_bytes + when(is_cast, 2 * layouts.compute_bytes)

    def _operators_per_token(self) -> Column:
        mixed, mixes = self._layouts.layer_mixes
        costs = LayerCosts(mixed, self._rates, FORWARD)
        in_layers = sum(
            count * costs.of_layer(layer).take(mixes)["operators"]
            for layer, count in self._stack.decoding_layers.items()
        )
        return in_layers + OPERATORS_PER_TOKEN

    def _gather_s(self) -> Column:
        """Return the time to fetch all the weights once, from other ranks and from the host."""
        layouts = self._layouts
        is_quantised = layouts.problem.job.adapter == "qlora"
        element_bytes = NF4_BYTES if is_quantised else layouts.compute_bytes
        size_bytes = self._stack.parameters * element_bytes / layouts.tp
        group = Group(self._rates, layouts.shards, layouts.tp)
        ring_s = group.ring_s(size_bytes, len(self._stack.layers) + 2)
        streaming_s = size_bytes / layouts.shards / self._rates.host_bytes_per_s
        return when(self._sizes.gathers, ring_s) + when(layouts.offloads("parameters"), streaming_s)

    def _tp_sums_s(self, ranks: Column, sequences: Column) -> Column:
        """Return the time of the sums over tensor-parallel ranks, of which a layer has two."""
        calls = 2 * len(self._stack.layers) * self._generation.new_tokens
        size_bytes = calls * sequences * self._stack.hidden * VLLM_ELEMENT_BYTES
        return Group(self._rates, ranks).all_reduce_s(size_bytes, calls)
