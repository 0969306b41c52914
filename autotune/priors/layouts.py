"""What follows from each recipe for one rank, as both the memory and the time model read it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from autotune.priors.columns import Column, Indices, Recipes
from autotune.priors.mechanisms.context_parallel import CONTEXT_PARALLEL
from autotune.priors.mechanisms.loss import loss_of
from autotune.priors.mechanisms.pipeline_runtime import PIPELINE_RUNTIMES
from autotune.priors.mechanisms.rl_sharding import RL_SHARDINGS
from autotune.priors.mechanisms.sharding import sharding_of
from autotune.schema.adapters import adapted
from autotune.schema.offload import OffloadPart, offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import expert_tp_size, fields_read_by
from autotune.schema.recompute_modules import recomputed_modules
from autotune.schema.routing import rank_imbalance
from autotune.schema.stages import STAGE_FIELDS
from autotune.schema.strategies import recomputed_layers
from autotune.workload.blocks.block import RecomputeModule
from autotune.workload.shard import FP32_BYTES, Shard
from autotune.workload.towers import Tower

# These attention kernels take padding and windows without a mask of every score.
MASKLESS_KERNELS = ("flash2", "flash3", "flash4", "flex")
# These send a token once to each node, however many of its experts lie there.
FUSED_DISPATCHERS = ("deepep", "hybridep", "flex")
CHUNK_FIELDS = ("pp", "vpp", "stage_layers")
PIPELINE_FIELDS = ("pp", "vpp", "pp_schedule", "bf16_last_layers", *STAGE_FIELDS)


class Layouts:
    """Many recipes of one problem. Each figure is a column, with one element for each recipe.

    If sequences differ in length, the figures are those of the longest micro-batch, or with
    `typical` those of an average one.
    """

    def __init__(self, problem: Problem, recipes: Recipes, *, typical: bool = False) -> None:
        self.problem = problem
        self.recipes = recipes
        self._typical = typical
        job, framework = problem.job, problem.framework

        self.tp = recipes.number("tp")
        self.cp = recipes.number("cp")
        self.pp = recipes.number("pp")
        self.vpp = recipes.number("vpp")
        self.ep = recipes.number("ep")
        self.zero = recipes.number("zero")
        examples = recipes.number("micro_batch")
        # The sequences in one micro-batch. A pair's two are padded and run together.
        self.micro_batch = examples * job.sequences_per_example
        # The ranks that hold the same weights: dp x cp.
        self.peers = problem.cluster.devices / (self.tp * self.pp)
        self.micro_batches = job.global_batch * self.cp / (examples * self.peers)

        self.has_master_weights = recipes.have("master_weights", True)
        self.steps_in_backward = recipes.have("optimizer_in_backward", True)
        self.compiled = recipes.have("compile", True)
        self.fused_loss = recipes.have("fused_loss", True)
        # The size of one weight or activation, and of one gradient.
        self.compute_bytes = np.where(recipes.have("precision", "fp32"), FP32_BYTES, 2.0)
        self.grad_bytes = np.where(recipes.have("grad_dtype", "fp32"), FP32_BYTES, 2.0)

        self.frozen = job.adapter != "none"
        self.on_cpu = problem.cluster.platform == "cpu"
        self.native_code = framework.model_code == "native"
        self.sharding = sharding_of(self)
        self.pipeline_runtime = PIPELINE_RUNTIMES[framework.pipeline_runtime]
        self.context_parallel = CONTEXT_PARALLEL[framework.context_parallel]
        self.loss = loss_of(self)
        self.rl_sharding = RL_SHARDINGS[self.sharding_backend or framework.rl_sharding]

    @cached_property
    def sharding_backend(self) -> str | None:
        """The library that the recipes name. They must all name the same, or none."""
        (backend,) = self.recipes.values_of("sharding_backend")
        return None if backend is None else str(backend)

    @property
    def sharding_library(self) -> str:
        """The library that shards: the one that the recipes name, or else the framework's own."""
        return self.sharding_backend or self.problem.framework.sharding

    @cached_property
    def seq_len(self) -> Column:
        """The length that a micro-batch is padded to."""
        job = self.problem.job
        if self._typical and job.padded and job.group_by_length:
            return job.padded.mean  # a batch's sequences are so alike that they need no padding
        if self._typical and job.padded:
            longest_of, sequences = job.padded.longest_of, job.sequences_per_example
            return self.recipes.map("micro_batch", lambda count: longest_of(count * sequences))
        return job.seq_len

    @cached_property
    def attended_len(self) -> Column:
        """The length of the sequence that a token attends within. Packing shortens it."""
        job = self.problem.job
        is_unpadded = job.packing or job.group_by_length
        return job.attended_len if self._typical and is_unpadded else self.seq_len

    @cached_property
    def tokens(self) -> Column:
        """A rank's tokens in one micro-batch, padding included."""
        return self.micro_batch * self.seq_len / self.cp

    @cached_property
    def loaded_bytes(self) -> Column:
        """The size of a weight in a model that is not being trained, such as the reference."""
        if self.frozen or not self.problem.framework.casts_weights:
            return self.compute_bytes
        keeps_dtype = (self.zero == 0) | self.rl_sharding.keeps_loaded_dtype
        return np.where(self.has_master_weights & keeps_dtype, FP32_BYTES, self.compute_bytes)

    @cached_property
    def stores_frozen_in_fp32(self) -> Column:
        """Whether the frozen weights are stored in fp32, though the run computes in 16 bits."""
        if not self.problem.fp32_frozen_weights:
            return np.False_
        return self.sharding.keeps_frozen_dtype & (self.compute_bytes < FP32_BYTES)

    @cached_property
    def autocasts_frozen(self) -> Column:
        """Whether operators see those weights in fp32. FSDP gathers them in 16 bits."""
        return self.stores_frozen_in_fp32 & (self.zero < 2)

    @cached_property
    def sequence_shards(self) -> Column:
        """The ranks that split the residual stream."""
        return np.where(self.recipes.have("sequence_parallel", True), self.tp, 1.0)

    @cached_property
    def vocab(self) -> Column:
        """A rank's share of the head's outputs, with the framework's padding."""
        return self.share_of_vocab(self.problem.workload.stack.head.vocab)

    def share_of_vocab(self, vocab: int) -> Column:
        """Return a rank's share of a vocabulary of this size, with the framework's padding."""
        multiple = self.problem.framework.vocab_multiple
        return np.ceil(vocab / self.tp / multiple) * multiple

    @cached_property
    def shards(self) -> Column:
        """The ranks that share one sharded copy of the dense weights."""
        over_all_peers = self.recipes.have("shard_group", None)
        return np.where(over_all_peers, self.peers, self.recipes.number("shard_group"))

    @cached_property
    def second_shards(self) -> Column:
        """The ranks that share the second copy of the weights, or 0 if there is none."""
        return self.recipes.number("secondary_shard_group")

    @cached_property
    def expert_tp(self) -> Column:
        """The ranks that split each expert. Unless stated, they are what ep leaves of tp's."""
        if np.all(self.recipes.have("expert_tp", None)):
            return np.maximum(1, self.tp / self.ep)
        return self.for_each_mix(("tp", "ep", "expert_tp"), expert_tp_size)

    @cached_property
    def expert_peers(self) -> Column:
        """The ranks that hold the same experts."""
        return self.peers * self.tp / (self.ep * self.expert_tp)

    @cached_property
    def expert_shards(self) -> Column:
        """The ranks that share one sharded copy of the experts."""
        return self.among_expert_peers(self.shards)

    def among_expert_peers(self, ranks: Column) -> Column:
        """Return how many of a group of so many peers hold the same experts."""
        if not self.problem.model.experts:
            return ranks
        # Experts are spread over the tp ranks of those peers too.
        devices, spread_over = ranks * self.tp, np.rint(self.ep * self.expert_tp)
        return devices / np.gcd(devices.astype(int), spread_over.astype(int))

    def offloads(self, part: OffloadPart) -> Column:
        """Return whether this part leaves the device."""
        return self._offloads_by_part[part]

    @cached_property
    def _offloads_by_part(self) -> dict[str, Column]:
        def moves(part: str, offload: str) -> bool:
            return part in offloaded(offload)

        parts = ("activations", "optimizer", "parameters", "disk")
        return {part: self.recipes.map("offload", partial(moves, part)) for part in parts}

    @cached_property
    def offloads_per_tensor(self) -> Column:
        """Whether a per-tensor offload of the optimizer takes the sharding library's place."""
        if self.problem.framework.offload_runtime != "per_tensor":
            return np.False_
        return self.offloads("optimizer") & (self.pp == 1)

    @cached_property
    def accumulates_in_flat_buffer(self) -> Column:
        """Whether matmuls add their weights' gradients straight to one buffer that lasts."""
        if not self.problem.framework.fused_gradient_accumulation or self.frozen:
            return np.False_
        return self.zero < 2

    @cached_property
    def shard(self) -> Shard:
        """What the blocks need to know of each recipe."""
        model, job, cluster = self.problem.model, self.problem.job, self.problem.cluster
        recipes, framework = self.recipes, self.problem.framework
        imbalance = job.expert_imbalance if model.experts else None
        always_fuses_norm = model.norm == "layernorm"
        # FlashAttention came with Ampere, as BF16 did.
        has_flash = cluster.platform == "cuda" and "bf16" in cluster.formats
        return Shard(
            tokens=self.tokens,
            seq_len=job.seq_len,
            tp=self.tp,
            cp=self.cp,
            ep=self.ep,
            expert_tp=self.expert_tp,
            sequence_shards=self.sequence_shards,
            expert_load=recipes.map("ep", partial(rank_imbalance, model.experts, imbalance)),
            kv_copies=partial(self.context_parallel.kv_copies, self.cp),
            compute_bytes=self.compute_bytes,
            compiled=self.compiled,
            fused_elementwise=self.compiled | framework.fused_elementwise,
            fused_norm=self.compiled | recipes.have("fused_norm", True) | always_fuses_norm,
            math_attention=recipes.have("attention_kernel", "math"),
            flex_attention=recipes.have("attention_kernel", "flex"),
            cudnn_attention=recipes.have("attention_kernel", "cudnn"),
            maskless_attention=recipes.have("attention_kernel", *MASKLESS_KERNELS),
            recomputes_attention=recipes.have("recompute", "attention"),
            gathers_tokens=recipes.have("moe_dispatcher", "allgather"),
            fused_dispatch=recipes.have("moe_dispatcher", *FUSED_DISPATCHERS) & (self.ep > 1),
            rounds_tokens=recipes.have("token_rounding", True),
            native_code=self.native_code,
            transformers_code=framework.model_code == "transformers",
            autocast=self.sharding.autocasts,
            norm_in_matmul=framework.layer_library == "transformer_engine",
            one_qkv_projection=not framework.casts_weights,
            keeps_gathered_inputs=framework.keeps_gathered_inputs,
            has_flash_window=has_flash & (self.compute_bytes < FP32_BYTES),
            on_cpu=self.on_cpu,
            packed=job.packing,
            padded=job.padded is not None,
            frozen=self.frozen,
            adapted_paths=frozenset(adapted(self.problem.workload.stack, job)),
            lora_rank=job.lora_rank,
            dora=job.adapter == "dora",
            upcast=self.problem.kbit_upcast,
            autocasts_frozen=self.autocasts_frozen,
        )

    @cached_property
    def recompute_share(self) -> Column:
        """The share of the layers that are recomputed.

        The built-in trainer rounds it to whole layers of each chunk. Megatron has one count for all
        its chunks, which is that of the largest.
        """
        if not self._rounds_recompute_share:
            return self.recipes.number("recompute_share")
        problem = self.problem

        def in_whole_layers(
            recompute_share: float, pp: int, vpp: int, stage_layers: str | None
        ) -> float:
            if self.native_code:
                sizes = [max(1, problem.model.layers // (pp * vpp))]
            else:
                sizes = [len(chunk) for chunk in problem.split_layers(pp * vpp, stage_layers)]
            count = recomputed_layers(recompute_share, max(sizes))
            return sum(min(count, size) for size in sizes) / sum(sizes)

        return self.for_each_mix(("recompute_share", *CHUNK_FIELDS), in_whole_layers)

    @cached_property
    def _rounds_recompute_share(self) -> bool:
        counts_layers = self.native_code or self.problem.framework.layer_library != "torch"
        return counts_layers and not np.all(self.recipes.have("recompute_share", 1))

    def recomputes(self, module: RecomputeModule) -> Column:
        """Return whether `recipe.recompute_modules` names this module."""
        return self.recipes.map(
            "recompute_modules", lambda text: module in recomputed_modules(text)
        )

    def by_recompute(self, *, none: Column, **by_mode: Column) -> Column:
        """Return a figure's mean over a stage's layers, given its value under each mode.

        Only `recompute_share` of the layers are recomputed. A mode that is left out is as `none`.
        """
        recomputed = none
        for mode, figure in by_mode.items():
            recomputed = np.where(self.recipes.have("recompute", mode), figure, recomputed)
        return none + self.recompute_share * (recomputed - none)

    def for_each_mix(self, fields: Sequence[str], figures: Callable[..., Any]) -> Column:
        """Call a function once for each mix of these fields, and return its results as columns."""
        rows, mixes = self.recipes.distinct(fields)
        table = np.array([figures(**self.recipes.row(row, fields)) for row in rows])
        return table[0] if len(table) == 1 else table[mixes].T

    @cached_property
    def layer_mixes(self) -> tuple["Layouts", Indices]:
        """One layout for each mix of what a layer's costs read, and the mix of every recipe."""
        fields = fields_read_by("layer")
        if self._rounds_recompute_share:
            fields += CHUNK_FIELDS
        if self.problem.framework.model_code == "transformers":
            fields += ("zero", "master_weights")
        return self.distinct(fields)

    @cached_property
    def pipeline_mixes(self) -> tuple[Indices, Indices]:
        """One row for each distinct pipeline, and the pipeline of every recipe."""
        return self.recipes.distinct(PIPELINE_FIELDS)

    @cached_property
    def without_recompute(self) -> "Layouts":
        """The layouts as a layer sees them that `recipe.stage_recompute` leaves out."""
        recipes = self.recipes.with_values({"recompute": "none", "recompute_modules": None})
        return Layouts(self.problem, recipes, typical=self._typical)

    def in_tower(self, tower: Tower) -> "Layouts":
        """Return the layouts as a tower sees them, with its own length of a sequence."""
        job = replace(
            self.problem.job,
            seq_len=tower.tokens,
            image_tokens=0,
            prompt_len=0,
            lengths=None,
            packing=False,
        )
        return Layouts(replace(self.problem, job=job), self.recipes)

    def distinct(self, fields: Sequence[str]) -> tuple["Layouts", Indices]:
        """Return one layout for each mix of these fields, and the mix of every recipe."""
        rows, mixes = self.recipes.distinct(fields)
        return Layouts(self.problem, self.recipes.take(rows), typical=self._typical), mixes
