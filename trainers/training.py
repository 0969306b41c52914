"""A Training is a model with a recipe applied to it, and its optimizer."""

import time
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.parallel import loss_parallel

from autotune.schema.quantised import passed_over
from autotune.schema.rank_pools import cluster_of_rank
from autotune.schema.run import Run

from .adapters.lora import apply_adapters
from .blocks.core import CoreAttention
from .blocks.experts import Experts
from .compile import apply_compile
from .data import MicroBatch, local_batch, micro_batches, tokenize
from .device import trained_dtype
from .internals.compiler import random_state_not_replayed
from .kernels import apply_kernels
from .lengths import varied_micro_batches
from .loss import apply_fused_loss
from .model import Decoder
from .offload.activations import apply_activation_offload
from .offload.host import Host
from .offload.optimizer import HostOptimizer
from .optimizer import DeviceOptimizer, hidden_matrices
from .parallel.context import apply_cp
from .parallel.data import apply_dp, prepare_micro_batch
from .parallel.expert import apply_ep, routed_positions
from .parallel.meshes import Meshes
from .parallel.pipeline import Pipeline, build_chunks
from .parallel.quantised import apply_quantised_collectives
from .parallel.tensor import apply_tp
from .plugins.model import apply_technique
from .plugins.optimizer import ForwardOnlyOptimizer, GradientOptimizer, gradient_optimizer
from .precision.layers import apply_precision
from .precision.loss_scale import LossScale
from .recompute import apply_recompute
from .routing import apply_routing
from .weights import local_shard, materialize

Batch = Tensor | list[MicroBatch]
"""It is a rank's rows, or its micro-batches if their shapes differ."""


def as_micro_batches(batch: Batch, size: int) -> list[MicroBatch]:
    """Return the batch's micro-batches, which have `size` rows unless it is already split."""
    return micro_batches(batch, size) if isinstance(batch, Tensor) else batch


class Training:
    """This is one rank's share of a run. Build it in a process group, then call `materialize`."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        *,
        kept_in_bf16: Collection[str] | None = None,
        layers: Collection[int] | None = None,
        without_pipeline: bool = False,
        host: Host | None = None,
    ) -> None:
        """Build this rank's chunks of the model on the meta device, and apply the recipe.

        `kept_in_bf16` overrules which matrices a low precision leaves alone. The other options are
        for proxies: they build only some `layers`, `without_pipeline` gives them both ends of the
        model, and `host` stands in for the real one.
        """
        problem, recipe = run.problem, run.recipe
        self._run = run
        self._problem = problem
        self._recipe = recipe
        self._device = device
        self._warmup_steps = run.warmup_steps
        self._tokens = tokenize(run.text, problem.model.vocab)
        self.has_backward = problem.technique_cost(recipe.technique).has_backward
        self.loss_scale = LossScale(recipe)
        self.overflowed_s = 0.0  # the time that the last step lost to attempts that overflowed
        self.host = host or Host(cluster_of_rank(problem, recipe, dist.get_rank()))
        self.meshes = meshes = Meshes(problem, recipe, device.type)
        length = problem.job.seq_len // recipe.cp
        self._positions = range(meshes.cp_rank * length, (meshes.cp_rank + 1) * length)

        if kept_in_bf16 is None:
            kept_in_bf16 = passed_over(
                problem, recipe.tp, recipe.ep, recipe.precision, recipe.scaling
            )
        routed = routed_positions(self._positions, recipe, meshes.tp_rank)
        routed_S = torch.tensor(routed, device=device)
        layout = recipe
        if without_pipeline:
            layout = replace(recipe, pp=1, vpp=1, stage_layers=None, stage_recompute=None)
        self.chunks = build_chunks(problem, layout, meshes.stage, layers)
        self.decoder = self.chunks[0]  # without a pipeline, the whole model
        recomputed = problem.recomputed(layout, "flops")[meshes.stage :: layout.pp]
        for chunk, recomputed_layers in zip(self.chunks, recomputed, strict=True):
            self._apply_techniques(chunk, routed_S, kept_in_bf16, recomputed_layers)
        self.pipeline = None
        if meshes.pp is not None and not without_pipeline:
            self.pipeline = Pipeline(self.chunks, problem, recipe, meshes.pp, device)

    def _apply_techniques(
        self, chunk: Decoder, routed_S: Tensor, kept_in_bf16: Collection[str], recomputed: range
    ) -> None:
        """Apply every technique in order. Each does nothing unless the recipe or job asks."""
        job, recipe, meshes = self._problem.job, self._recipe, self.meshes
        apply_routing(chunk, job, recipe, routed_S)
        apply_kernels(chunk, recipe)
        apply_fused_loss(chunk, recipe)
        apply_technique(chunk, self._run)
        apply_tp(chunk, recipe, meshes.tp)
        apply_cp(chunk, meshes.cp, self._positions)
        apply_ep(chunk, recipe, meshes.ep, meshes.expert_tp)
        apply_adapters(chunk, job, trained_dtype(recipe), self._device)
        apply_precision(chunk, recipe, self._problem.cluster, kept_in_bf16)
        apply_recompute(chunk, recipe, recomputed)
        apply_compile(chunk, recipe, meshes.tp)
        apply_activation_offload(chunk, recipe, self.host, self._device)
        if self.has_backward:  # or else there are no gradients to reduce
            apply_dp(chunk, recipe, meshes.dense.weights, meshes.dense.secondary, meshes.experts)
        apply_quantised_collectives(chunk, recipe, meshes)

    def materialize(self) -> None:
        """Give the model its initial weights, and build the optimizer."""
        torch.manual_seed(self._problem.job.seed + dist.get_rank())  # for stochastic rounding
        self._optimizer: HostOptimizer | DeviceOptimizer | GradientOptimizer | ForwardOnlyOptimizer
        if not self.has_backward:
            self._optimizer = ForwardOnlyOptimizer(self.decoder, self._run, self.host, self._device)
        elif self._recipe.steps_on_host:
            self._optimizer = HostOptimizer(
                self.decoder, self._problem, self._recipe, self.host, self._device
            )
        else:
            self._optimizer = self._materialize_on_device()

    def _materialize_on_device(self) -> DeviceOptimizer | GradientOptimizer:
        job, meshes = self._problem.job, self.meshes
        parameters: list[nn.Parameter] = []
        matrices: dict[nn.Parameter, int] = {}
        for chunk in self.chunks:
            materialize(chunk, self._device, job.seed)
            parameters += chunk.parameters()
            matrices |= hidden_matrices(chunk)
        if of_plugin := gradient_optimizer(self.decoder, self._run):
            return of_plugin
        experts = None
        if meshes.experts is not None:
            experts = self.expert_parameters(), meshes.experts.optimizer_state
        return DeviceOptimizer(
            parameters,
            job,
            self._recipe,
            meshes.dense.optimizer_state,
            experts=experts,
            tied=None if self.pipeline is None else self.pipeline.tied_embedding(),
            matrices=matrices,
        )

    def expert_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the routed experts that this rank holds."""
        parameters: list[nn.Parameter] = []
        for chunk in self.chunks:
            for experts in chunk.modules_of(Experts):
                parameters += experts.parameters()
        return parameters

    def batch(self, step: int) -> Batch:
        """Return this rank's batch for a step.

        It has this rank's stretch of its rows, with the token that follows it. If lengths vary,
        warm-up steps get the longest sequences.
        """
        job, recipe, dp_rank = self._problem.job, self._recipe, self.meshes.dp_rank
        rows = local_batch(self._tokens, job, step, dp_rank, self._problem.dp(recipe))
        rows = rows[:, self._positions.start : self._positions.stop + 1].to(self._device)
        if job.lengths is None:
            return rows
        longest = step <= self._warmup_steps
        return varied_micro_batches(
            rows, job, recipe.micro_batch, step=step, dp_rank=dp_rank, longest=longest
        )

    def step(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Train one optimizer step, and return this rank's loss and the gradient's norm.

        The mean of the ranks' losses is the job's. An fp16 step that overflows is done again and
        not skipped, so that every recipe trains on the same tokens. A step without backward has no
        gradient, and so no norm.
        """
        if isinstance(self._optimizer, ForwardOnlyOptimizer):
            parts = as_micro_batches(batch, self._recipe.micro_batch)
            return self._optimizer.step(partial(self._accumulate, parts, 1.0)), None
        self.overflowed_s = 0.0
        start_s = time.perf_counter()
        while True:
            loss = self.forward_backward(batch)
            grad_norm = self._optimizer.step_if(self.loss_scale.accepts, self.loss_scale.value)
            if grad_norm is not None:
                return loss, grad_norm
            self.overflowed_s = time.perf_counter() - start_s

    def forward_backward(self, batch: Batch) -> Tensor:
        """Run every micro-batch, and return this rank's loss.

        The gradients that it leaves have the loss scale in them.
        """
        recipe = self._recipe
        scale = self.loss_scale.value
        with (
            loss_parallel() if recipe.tp > 1 else nullcontext(),
            random_state_not_replayed() if recipe.compile else nullcontext(),
        ):
            if self.pipeline is None:
                parts = as_micro_batches(batch, recipe.micro_batch)
                return self._accumulate(parts, scale) / scale
            assert isinstance(batch, Tensor)
            [whole] = micro_batches(batch, len(batch))
            loss = self.pipeline.forward_backward(whole.tokens_BS, whole.targets_BS, scale)
            # Only the last stage has a loss, and the mean over the ranks takes in all stages.
            loss = recipe.pp * loss
            return loss / scale

    def _accumulate(self, parts: list[MicroBatch], scale: float) -> Tensor:
        """Accumulate the micro-batches' gradients, if any, and return their scaled mean loss."""
        mean_loss = torch.zeros((), device=self._device)
        for number, part in enumerate(parts, start=1):
            prepare_micro_batch(self.decoder, self._recipe, last=number == len(parts))
            if part.documents:
                for core in self.decoder.modules_of(CoreAttention):
                    core.documents = part.documents
            loss = self.decoder(part.tokens_BS, part.targets_BS) * (part.share * scale)
            if self.has_backward:
                loss.backward()
            mean_loss += local_shard(loss)
        return mean_loss
