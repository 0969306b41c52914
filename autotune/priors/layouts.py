"""What follows from each recipe for one rank, as both the memory and the time model read it."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from autotune.priors.columns import Column, Indices, Recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import offloaded
from autotune.schema.routing import rank_imbalance
from autotune.schema.strategies import (
    FEWEST_LOSS_CHUNKS,
    MOST_TOKENS_OF_A_LOSS_CHUNK,
    recomputed_layers,
)

FP32_BYTES = 4
PIPELINE_FIELDS = ("pp", "vpp", "pp_schedule")


class Layouts:
    def __init__(self, problem: Problem, recipes: Recipes, *, typical: bool = False) -> None:
        """Where sequences differ in length, it is of the longest micro-batch unless it is `typical`."""
        self.problem, self.recipes, self._typical = problem, recipes, typical
        model, job, cluster, framework = (
            problem.model,
            problem.job,
            problem.cluster,
            problem.framework,
        )

        self.tp, self.cp, self.pp, self.vpp, self.ep = map(
            recipes.number, ("tp", "cp", "pp", "vpp", "ep")
        )
        self.built_in = framework.built_in
        self.zero_bubble = recipes.have("pp_schedule", "zero_bubble")
        self.equal_chunks = model.layers % (self.pp * self.vpp).astype(int) == 0
        self.micro_batch = recipes.number("micro_batch")
        self.seq_len = (
            recipes.map("micro_batch", job.padded.longest_of)
            if typical and job.padded
            else job.seq_len
        )
        self.attended_len = job.attended_len if typical and job.packing else self.seq_len
        self.tokens = (
            self.micro_batch * self.seq_len / self.cp
        )  # of one micro-batch, with its padding
        self.sequence_shards = np.where(recipes.have("sequence_parallel", True), self.tp, 1.0)
        self.peers = cluster.devices / (
            self.tp * self.pp
        )  # dp x cp: the ranks with the same weights
        self.micro_batches = job.global_batch * self.cp / (self.micro_batch * self.peers)

        # Expert parallelism takes over tp's ranks first, and what is left of tp splits each expert.
        self.expert_tp = np.maximum(1, self.tp / self.ep)
        self.expert_peers = self.peers * self.tp / (self.ep * self.expert_tp)
        self.routing_tokens = self.tokens * self.expert_tp / self.tp  # that a rank's router sees
        self.routed_tokens = (
            self.routing_tokens * model.experts_per_token
        )  # the copies of them that it sends
        imbalance = job.expert_imbalance if model.experts else None
        busiest = recipes.map("ep", partial(rank_imbalance, model.experts, imbalance))
        self.expert_tokens = self.routed_tokens * busiest  # that the busiest rank's experts get

        self.zero = recipes.number("zero")
        self.shards = np.where(
            recipes.have("shard_group", None), self.peers, recipes.number("shard_group")
        )
        self.expert_shards = self.among_expert_peers(self.shards)
        self.second_shards = recipes.number("secondary_shard_group")  # 0 without a second copy
        self.host_activations, self.host_optimizer, self.host_parameters, self.on_disk = (
            recipes.map("offload", lambda value: part in offloaded(value))  # noqa: B023
            for part in ("activations", "optimizer", "parameters", "disk")
        )
        self.offloads = ~recipes.have("offload", "none")
        # A pipeline gathers the weights once a step and keeps them, whatever the ZeRO stage.
        self.trainer_offloads = (
            self.built_in & self.host_optimizer & (self.pp == 1)
        )  # in FSDP's place
        self.reduces_each_micro_batch = (self.zero >= 2) & (self.pp == 1) | self.trainer_offloads
        self.steps_in_backward = recipes.have("optimizer_in_backward", True)
        self.sums_late = (self.zero == 1) & problem.framework.late_zero1_sum
        casts_again = self.built_in & self.steps_in_backward & (self.peers == 1)
        self.gathers_each_pass = ((self.zero == 3) | casts_again) & (
            self.pp == 1
        ) | self.host_parameters

        self.compute_bytes = np.where(
            recipes.have("precision", "fp32"), FP32_BYTES, 2.0
        )  # of a weight or activation
        self.grad_bytes = np.where(recipes.have("grad_dtype", "fp32"), FP32_BYTES, 2.0)
        self.master = recipes.have("master_weights", True)
        self.steps_8_bit_eagerly = self.built_in and cluster.platform == "cpu"
        self.casts = framework.casts_weights & ~self.host_optimizer
        self.stores_shards = self.zero >= np.where(self.casts, 2, 3)  # of the weights
        # FSDP computes on a copy, unless there is nothing to gather, to cast or to reduce.
        reduces = (self.master | self.built_in) & (cluster.devices > self.pp)
        self.copies = self.casts & (
            (self.zero >= 2) | self.master & (self.compute_bytes == 2) | reduces
        )

        # Frozen weights are stored as they compute, so they need a copy only to be gathered.
        gathered = self.stores_shards & (self.shards > 1) | self.host_parameters
        self.copies_every_weight = gathered | self.copies & (job.adapter == "none")

        self.compiled = recipes.have("compile", True)
        self.fused = self.compiled | framework.fused_elementwise
        self.fused_norm = (
            self.compiled | recipes.have("fused_norm", True) | (model.norm == "layernorm")
        )
        self.fused_loss = recipes.have("fused_loss", True)
        self.chunks_loss = self.fused_loss & self.built_in
        self.loss_chunks = np.maximum(
            FEWEST_LOSS_CHUNKS, np.ceil(self.tokens / MOST_TOKENS_OF_A_LOSS_CHUNK)
        )
        self.math_attention = recipes.have("attention_kernel", "math")
        # Where it has no kernel for a window, the built-in trainer masks blocks of keys.
        has_flash = (
            cluster.platform == "cuda" and "bf16" in cluster.formats
        )  # both came with Ampere
        has_kernel = (has_flash and model.suits_flash_window) & (self.compute_bytes < FP32_BYTES)
        self.masks_windows = self.built_in & ~has_kernel

        self.heads = model.heads / self.tp
        self.query_width = self.heads * model.qk_head_dim
        self.out_width = self.heads * model.head_dim
        # Keys and values. Latent attention rebuilds them for every head.
        kv_heads = self.heads if model.kv_lora_rank else np.maximum(1, model.kv_heads / self.tp)
        self.kv_heads = kv_heads
        self.key_width, self.value_width = kv_heads * model.qk_head_dim, kv_heads * model.head_dim
        self.vocab = (
            np.ceil(model.vocab / self.tp / framework.vocab_multiple) * framework.vocab_multiple
        )

    def among_expert_peers(self, ranks: Column) -> Column:
        """Of a group of so many peers, those that hold the same experts."""
        if not self.problem.model.experts:
            return ranks
        return ranks / np.gcd(ranks.astype(int), (self.ep * self.expert_tp / self.tp).astype(int))

    @cached_property
    def kv_copies(self) -> Column:
        """The built-in trainer's cp deals out the heads, and repeats keys and values if there are too few."""
        return self.cp / np.gcd(self.kv_heads.astype(int), self.cp.astype(int))

    @cached_property
    def pipelines(self) -> tuple[Indices, Indices]:
        return self.recipes.distinct(PIPELINE_FIELDS)

    def distinct(self, fields: Sequence[str]) -> tuple["Layouts", Indices]:
        """One layout for each mix of these fields, and for every recipe the number of its mix."""
        rows, mixes = self.recipes.distinct(fields)
        return Layouts(self.problem, self.recipes.take(rows), typical=self._typical), mixes

    @cached_property
    def recompute_share(self) -> Column:
        """The built-in trainer recomputes whole layers of each chunk."""
        if not self.built_in or np.all(self.recipes.have("recompute_share", 1)):
            return self.recipes.number("recompute_share")
        rows, mixes = self.recipes.distinct(("recompute_share", "pp", "vpp"))

        def in_whole_layers(recompute_share: float, pp: int, vpp: int) -> float:
            layers = max(1, self.problem.model.layers // (pp * vpp))
            return recomputed_layers(recompute_share, layers) / layers

        return np.array(
            [
                in_whole_layers(**self.recipes.row(row, ("recompute_share", "pp", "vpp")))
                for row in rows
            ]
        )[mixes]

    def by_recompute(
        self,
        *,
        none: Column,
        attention: Column,
        selective: Column,
        full: Column,
        mlp: Column = None,
    ) -> Column:
        """The mean over the layers, of which only `recompute_share` are recomputed."""
        mode: Column = np.where(self.recipes.have("recompute", "full"), full, none)
        mode = np.where(self.recipes.have("recompute", "selective"), selective, mode)
        mode = np.where(self.recipes.have("recompute", "attention"), attention, mode)
        mode = np.where(self.recipes.have("recompute", "mlp"), none if mlp is None else mlp, mode)
        return none + self.recompute_share * (mode - none)
