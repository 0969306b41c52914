"""`framework.context_parallel`: what attention sends when ranks split the sequence."""

from abc import ABC, abstractmethod

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.costs import PassCosts, elementwise_cost, exposed_s
from autotune.workload.kernels import DotProductAttention, Elementwise
from autotune.workload.shard import Shard

OPERATORS_PER_RING_STEP = 12
OPERATORS_OF_THE_EXCHANGES = 24


class ContextParallel(ABC):
    """A way to let each query meet the keys that other ranks hold."""

    @abstractmethod
    def kernel_len(self, cp: Column, seq_len: Column) -> Column:
        """Return how many keys one call of the attention kernel sees."""

    @abstractmethod
    def kv_copies(self, cp: Column, kv_heads: Column) -> Column:
        """Return how many times a rank's keys and values are repeated."""

    @abstractmethod
    def cost(
        self, rates: Rates, shard: Shard, kernel: DotProductAttention, attention: PassCosts
    ) -> PassCosts:
        """Return what it adds to one layer, given the cost of the attention that it runs beside."""


class Ring(ContextParallel):
    """Keys and values go round a ring beside attention. Backward sends their gradients too."""

    def kernel_len(self, cp: Column, seq_len: Column) -> Column:
        return seq_len / cp

    def kv_copies(self, cp: Column, kv_heads: Column) -> Column:
        return 1

    def cost(
        self, rates: Rates, shard: Shard, kernel: DotProductAttention, attention: PassCosts
    ) -> PassCosts:
        width = kernel.kv_heads * (kernel.qk_head_dim + kernel.v_head_dim)
        size_bytes = shard.tokens * shard.cp * width * shard.compute_bytes
        ring_s = Group(rates, shard.cp, shard.tp).ring_s(size_bytes)
        forward_s = exposed_s(rates, ring_s, attention.forward["attention"])
        backward_s = exposed_s(rates, 2 * ring_s, attention.backward["attention"])
        operators = OPERATORS_PER_RING_STEP * (shard.cp - 1)
        return PassCosts(
            Tally(cp=forward_s, operators=operators), Tally(cp=backward_s, operators=operators)
        )


class AllToAll(ContextParallel):
    """Ranks trade their stretch of the sequence for a few heads and back, as in DeepSpeed-Ulysses.

    Nothing runs beside the exchanges.
    """

    def kernel_len(self, cp: Column, seq_len: Column) -> Column:
        return seq_len

    def kv_copies(self, cp: Column, kv_heads: Column) -> Column:
        # If cp does not divide the key heads, they are repeated until it does.
        return cp / np.gcd(np.asarray(kv_heads, int), np.asarray(cp, int))

    def cost(
        self, rates: Rates, shard: Shard, kernel: DotProductAttention, attention: PassCosts
    ) -> PassCosts:
        kv_heads = kernel.kv_heads * self.kv_copies(shard.cp, kernel.kv_heads)
        # One exchange each carries the queries, the keys, the output and the values.
        sizes_bytes = [
            shard.tokens * heads * head_dim * shard.compute_bytes
            for head_dim in (kernel.qk_head_dim, kernel.v_head_dim)
            for heads in (kernel.heads, kv_heads)
        ]
        group = Group(rates, shard.cp, shard.tp)
        exchanges = Tally(cp=sum(map(group.all_to_all_s, sizes_bytes)))
        packing = Elementwise(3 * sum(sizes_bytes), OPERATORS_OF_THE_EXCHANGES)
        return PassCosts(exchanges, exchanges) + elementwise_cost(rates, packing).when(shard.cp > 1)


CONTEXT_PARALLEL = {"ring": Ring(), "all_to_all": AllToAll()}
