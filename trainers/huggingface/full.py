"""Train the whole job in the Trainer for a few steps, and measure them as a user's command is."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotune.frameworks.legality import check_recipe
from autotune.schema.errors import AutotuneError
from autotune.schema.run import Event, Rank, Run, Step

from ..attach.in_force import settings_in_force
from ..attach.patching import wrap
from ..attach.steps import StepWatcher
from ..device import synchronize
from ..failures import diverged
from ..full import started
from ..group import from_every_rank, process_group
from ..internals.compiler import graphs_compiled
from ..lifecycle import run_on_device
from ..memory import MemoryMeter, memory_meter
from ..weights import local_shard
from .launch import launched
from .model import whole_model
from .setup import Setup
from .stepwise import stepwise
from .tasks import make_trainer
from .weights import show_weights


def train(run: Run, rank: Rank) -> Iterator[Event]:
    """Train one rank of a run, and yield its events.

    Every rank of the worker group must read this to its end.
    """
    check_recipe(run.problem, run.recipe, for_trials=True)
    devices = run.problem.cluster.devices
    join_group = partial(process_group, rank, devices, with_the_host=run.recipe.steps_on_host)
    yield from run_on_device(run, rank, join_group, _events)


def _events(run: Run, device: torch.device) -> Iterator[Event]:
    yield started(run, device)
    yield from stepwise(partial(_train, run, device))


def _train(run: Run, device: torch.device, emit: Callable[[Event], None]) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has a current device of its own
    meter = memory_meter(device, run.problem.cluster.memory_bytes)
    with launched(run, device) as folder, ExitStack() as watching:
        load = partial(whole_model, run, device)
        setup = Setup(run, device, folder, load, run.problem.accumulation_steps(run.recipe))
        trainer = make_trainer(setup)
        trainer.add_callback(_Measurement(trainer, run, meter, watching, emit))
        trainer.train()


def check_in_force(trainer: Any, run: Run) -> None:
    """Raise unless the Trainer really runs the recipe. It passes over some settings in silence."""
    recipe = run.recipe
    in_force = {"zero": 0, "offloads_optimizer": False}
    in_force |= settings_in_force(trainer, has_own_optimizer=False)
    wanted = {
        "micro_batch": recipe.micro_batch,
        "zero": recipe.zero,
        "offloads_optimizer": recipe.steps_on_host,
        "checkpointing": recipe.recompute == "full",
        "compile": recipe.compile,
        "precision": recipe.precision,
        "sync_each_batch": recipe.sync_each_batch and recipe.zero > 0,
    }
    for name, value in wanted.items():
        if in_force[name] != value:
            raise AutotuneError(
                f"The Trainer runs this model with {name}={in_force[name]}, "
                f"and not the recipe's {value}."
            )


class _Measurement(StepWatcher):
    """This emits each step with the figures of all ranks. Memory is watched during warm-up."""

    def __init__(
        self,
        trainer: Any,
        run: Run,
        meter: MemoryMeter,
        watching: ExitStack,
        emit: Callable[[Event], None],
    ) -> None:
        super().__init__(trainer)
        self._run = run
        self._meter = meter
        self._watching = watching
        self._emit = emit
        self._device = trainer.args.device
        self._graphs = graphs_compiled()
        self._grad_norm: Tensor | None = None
        wrap(trainer.accelerator, "clip_grad_norm_", self._note_grad_norm)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Check the settings, now that all of them have taken effect, and begin the first step."""
        check_in_force(self._trainer, self._run)
        self._watching.enter_context(self._meter.watching())
        show_weights(self._trainer)
        self._clock.restart()

    def step_ended(self, figures: dict[str, Any]) -> None:
        """Emit the step, or a failure if it has diverged."""
        if self._steps == self._run.warmup_steps:
            self._watching.close()
        new_graphs, self._graphs = graphs_compiled() - self._graphs, graphs_compiled()
        loss = self.step_losses()["loss"]
        own = [loss, figures["time_s"], self._meter.peak_bytes, new_graphs, self._host_bytes()]
        losses, times_s, peaks_bytes, graphs, host_bytes = from_every_rank(own, self._device)
        step = Step(
            number=self._steps,
            loss=losses.mean().item(),
            grad_norm=self._read_grad_norm(),
            time_s=times_s.max().item(),
            warmup=self._steps <= self._run.warmup_steps or bool(graphs.any()),
            peak_bytes=int(peaks_bytes.max()),
            host_bytes=int(host_bytes.max()),
        )
        failure = diverged(step)
        self._emit(failure or step)
        if failure:
            self._trainer.control.should_training_stop = True
        dist.barrier()  # the ranks have waited for the driver for different times
        synchronize(self._device)

    def _note_grad_norm(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._grad_norm = original(*args, **kwargs)
        return self._grad_norm

    def _read_grad_norm(self) -> float | None:
        """Return the gradient's norm, or None if fp16's loss scale is still too high for one."""
        if self._grad_norm is None:
            return None
        norm = self._grad_norm
        value = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        return None if self._run.recipe.precision == "fp16" and not math.isfinite(value) else value

    def _host_bytes(self) -> int:
        """Return the size of the weights, gradients and optimizer state that FSDP offloads."""
        if not self._run.recipe.steps_on_host:
            return 0
        weights = list(self._trainer.model.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        states = self._trainer.optimizer.state.values()
        moments = [tensor for state in states for tensor in state.values()]
        return _local_bytes([*weights, *trained, *moments])


def _local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local_shard(tensor).nbytes for tensor in tensors)
