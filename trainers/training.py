"""A model with a recipe applied, and its optimizer step."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel

from autotune.schema.run import Run

from .data import local_batch, tokenize
from .model import Decoder
from .optimizer import Optimizer
from .parallel.data import apply_dp, prepare_micro_batch
from .parallel.tensor import apply_tp
from .recompute import apply_recompute
from .weights import local, materialize


class Training:
    """One rank's share of a run. Build it inside a process group, then call `materialize`."""

    def __init__(self, run: Run, device: torch.device) -> None:
        problem, recipe = run.problem, run.recipe
        self._job, self._recipe, self._device = problem.job, recipe, device
        self._tokens = tokenize(run.text, problem.model.vocab)
        # tp is the inner dimension: its ranks are consecutive, and so share a node.
        mesh = init_device_mesh(device.type, (problem.dp(recipe), recipe.tp), mesh_dim_names=("dp", "tp"))
        self._dp_mesh = mesh["dp"]

        with torch.device("meta"):
            self.decoder = Decoder(problem.model)
        apply_tp(self.decoder, recipe, mesh["tp"])
        apply_recompute(self.decoder, recipe)
        apply_dp(self.decoder, recipe, self._dp_mesh)

    def materialize(self) -> None:
        materialize(self.decoder, self._device, self._job.seed)
        self._optimizer = Optimizer(self.decoder.parameters(), self._job, self._recipe, self._dp_mesh)

    def batch(self, step: int) -> Tensor:
        rows = local_batch(self._tokens, self._job, step, self._dp_mesh.get_local_rank(), self._dp_mesh.size())
        return rows.to(self._device)

    def step(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's mean loss and the whole gradient's norm, without waiting for the device."""
        micro_batches = batch.split(self._recipe.micro_batch)
        mean_loss = torch.zeros((), device=self._device)
        for index, rows in enumerate(micro_batches, start=1):
            prepare_micro_batch(self.decoder, self._recipe, last=index == len(micro_batches))
            with loss_parallel() if self._recipe.tp > 1 else nullcontext():
                loss = self._loss(rows) / len(micro_batches)
                loss.backward()
            mean_loss += local(loss)
        return mean_loss, self._optimizer.step()

    def _loss(self, rows: Tensor) -> Tensor:
        # Rebinding frees the 16-bit logits before the loss allocates its own.
        logits = self.decoder(rows[:, :-1])
        logits = logits.flatten(0, 1).float()
        return F.cross_entropy(logits, rows[:, 1:].flatten())
