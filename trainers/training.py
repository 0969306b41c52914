"""A model with a recipe applied, and its optimizer step."""

import time
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

from autotune.schema.quantised import passed_over
from autotune.schema.run import Run

from .adapters.lora import apply_adapters
from .blocks.core import Core
from .blocks.experts import Experts
from .compile import apply_compile
from .data import MicroBatch, local_batch, micro_batches, tokenize
from .device import trained_dtype
from .internals import random_state_not_replayed
from .kernels import apply_kernels
from .lengths import varied_micro_batches
from .loss import apply_fused_loss
from .offload.activations import apply_activation_offload
from .offload.host import Host
from .offload.optimizer import HostOptimizer
from .optimizer import Optimizer, hidden_matrices
from .parallel.context import apply_cp
from .parallel.data import apply_dp, prepare_micro_batch
from .parallel.expert import apply_ep, routed_positions
from .parallel.meshes import Meshes
from .parallel.pipeline import Pipeline, build_chunks
from .parallel.tensor import apply_tp
from .precision.layers import apply_precision
from .precision.loss_scale import LossScale
from .recompute import apply_recompute
from .routing import apply_routing
from .weights import local, materialize

Batch = Tensor | list[MicroBatch]
"""A rank's rows, or its micro-batches if their shapes differ."""


class Training:
    """One rank's share of a run. Build it inside a process group, then call `materialize`."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        *,
        kept_in_bf16: Collection[str] | None = None,
        layers: Collection[int] | None = None,
        uncut: bool = False,
        host: Host | None = None,
    ) -> None:
        """A proxy builds only some `layers`. `uncut` gives it both ends of the model and no pipeline."""
        problem, recipe, job = run.problem, run.recipe, run.problem.job
        if kept_in_bf16 is None:
            kept_in_bf16 = passed_over(
                problem, recipe.tp, recipe.ep, recipe.precision, recipe.scaling
            )
        self.loss_scale = LossScale(recipe)
        self.overflowed_s = 0.0  # of the last step, in attempts that were thrown away
        self._problem, self._recipe, self._device = problem, recipe, device
        self.host, self._warmup_steps = host or Host(problem.cluster), run.warmup_steps
        self._tokens = tokenize(run.text, problem.model.vocab)
        self.meshes = meshes = Meshes(problem, recipe, device.type)
        length = job.seq_len // recipe.cp
        self._positions = range(meshes.cp_rank * length, (meshes.cp_rank + 1) * length)
        routed_S = torch.tensor(
            routed_positions(self._positions, recipe, meshes.tp_rank), device=device
        )

        cut = replace(recipe, pp=1, vpp=1) if uncut else recipe
        self.chunks = build_chunks(problem, cut, meshes.stage, layers)
        self.decoder = self.chunks[0]  # without a pipeline, the whole model
        for chunk in self.chunks:
            apply_routing(chunk, job, recipe, routed_S)
            apply_kernels(chunk, recipe)
            apply_fused_loss(chunk, recipe)
            apply_tp(chunk, recipe, meshes.tp)
            apply_cp(chunk, meshes.cp, self._positions)
            apply_ep(chunk, recipe, meshes.ep, meshes.expert_tp)
            apply_adapters(chunk, job, trained_dtype(recipe), device)
            apply_precision(chunk, recipe, problem.cluster, kept_in_bf16)
            apply_recompute(chunk, recipe)
            apply_compile(chunk, recipe, meshes.tp)
            apply_activation_offload(chunk, recipe, self.host, device)
            apply_dp(chunk, recipe, meshes.dense.weights, meshes.dense.second_copy, meshes.experts)
        self.pipeline = None
        if meshes.pp is not None and not uncut:
            self.pipeline = Pipeline(self.chunks, problem, recipe, meshes.pp, device)

    def materialize(self) -> None:
        torch.manual_seed(self._problem.job.seed + dist.get_rank())  # of stochastic rounding
        self._optimizer = (
            HostOptimizer(self.decoder, self._problem, self._recipe, self.host, self._device)
            if self._recipe.steps_on_host
            else self._materialize_on_device()
        )

    def _materialize_on_device(self) -> Optimizer:
        job, meshes, chunks = self._problem.job, self.meshes, self.chunks
        for chunk in chunks:
            materialize(chunk, self._device, job.seed)
        routed = [
            each
            for chunk in chunks
            for experts in chunk.each(Experts)
            for each in experts.parameters()
        ]
        return Optimizer(
            (parameter for chunk in chunks for parameter in chunk.parameters()),
            job,
            self._recipe,
            meshes.dense.optimizer_state,
            experts=None if meshes.experts is None else (routed, meshes.experts.optimizer_state),
            tied=None if self.pipeline is None else self.pipeline.tied_table(),
            matrices={
                matrix: stacked
                for chunk in chunks
                for matrix, stacked in hidden_matrices(chunk).items()
            },
        )

    def batch(self, step: int) -> Batch:
        """This rank's rows and stretch of them, with the token that follows it. Warm-up has the longest ones."""
        job, recipe, dp_rank = self._problem.job, self._recipe, self.meshes.dp_rank
        rows = local_batch(self._tokens, job, step, dp_rank, self._problem.dp(recipe))
        rows = rows[:, self._positions.start : self._positions.stop + 1].to(self._device)
        if job.lengths is None:
            return rows
        longest = step <= self._warmup_steps
        return varied_micro_batches(
            rows, job, recipe.micro_batch, step=step, dp_rank=dp_rank, longest=longest
        )

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a loss whose mean over the ranks is the job's, and the gradient's norm.

        An fp16 step that overflows is not skipped but done again, so that it trains on the tokens that all others do.
        """
        self.overflowed_s, start_s = 0.0, time.perf_counter()
        while True:
            loss = self.forward_backward(batch)
            if (
                grad_norm := self._optimizer.step_if(self.loss_scale.accepts, self.loss_scale.value)
            ) is not None:
                return loss, grad_norm
            self.overflowed_s = time.perf_counter() - start_s

    def forward_backward(self, batch: Batch) -> Tensor:
        """The gradients that it leaves have the loss scale in them."""
        recipe, scale = self._recipe, self.loss_scale.value
        with (
            loss_parallel() if recipe.tp > 1 else nullcontext(),
            random_state_not_replayed() if recipe.compile else nullcontext(),
        ):
            if self.pipeline is None:
                parts = (
                    micro_batches(batch, recipe.micro_batch) if isinstance(batch, Tensor) else batch
                )
                return self._accumulate(parts, scale) / scale
            assert isinstance(batch, Tensor)
            [whole] = micro_batches(batch, len(batch))
            return (
                recipe.pp
                * self.pipeline.forward_backward(whole.tokens_BS, whole.targets_BS, scale)
                / scale
            )

    def _accumulate(self, parts: list[MicroBatch], scale: float) -> Tensor:
        mean_loss = torch.zeros((), device=self._device)
        for index, part in enumerate(parts, start=1):
            prepare_micro_batch(self.decoder, self._recipe, last=index == len(parts))
            for core in self.decoder.each(Core) if part.documents else ():
                core.documents = part.documents
            loss = self.decoder(part.tokens_BS, part.targets_BS) * (part.share * scale)
            loss.backward()
            mean_loss += local(loss)
        return mean_loss
