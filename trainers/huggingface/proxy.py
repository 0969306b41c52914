"""A proxy runs the real Trainer on a shallow model, as one rank without its peers."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest import mock

import torch
from transformers import TrainerCallback

from autotune.rules.proxies import PROXY_MICRO_BATCHES
from autotune.schema.run import Run

from ..proxies.segments import Mark, Place
from .full import check_in_force
from .launch import RAM_EFFICIENT_LOADING, launched
from .nf4 import quantise
from .replicas import Replica
from .setup import Setup
from .shallow import ShallowModel, mark_steps
from .tasks import make_trainer
from .weights import materialize


class Proxy(TrainerCallback):
    """A subclass says what happens at each mark and around each step."""

    def __init__(self, run: Run, device: torch.device, layers: Collection[int]) -> None:
        self.run = run
        self.trainer: Any = None
        self.trained_elements: dict[Place, int] = {}
        self._device = device
        self._layers = layers
        self._models: list[ShallowModel] = []
        self._around_step = ExitStack()
        job, self.micro_batches = run.problem.job, run.problem.accumulation_steps(run.recipe)
        # Rows of different lengths must all run, and GRPO generates for all micro-batches at once.
        if job.lengths is None and job.task != "grpo":
            self.micro_batches = min(self.micro_batches, PROXY_MICRO_BATCHES)

    def mark(self, mark: Mark) -> None:
        """Note that a segment begins."""
        raise NotImplementedError

    def step(self, number: int) -> AbstractContextManager[None]:
        """Return the context of the step with this number, from its first micro-batch on."""
        raise NotImplementedError

    def give_weights(self, model: Any) -> None:
        """Give an empty model its weights."""
        materialize(model, self._device)
        quantise(model, self.run, self._device)

    def make_trainer(self, setup: Setup) -> Any:
        """Return the Trainer, before it has wrapped the model."""
        return make_trainer(setup)

    def train(self, steps: int) -> None:
        """Train so many steps. Call it inside a fake process group."""
        with (
            launched(self.run, self._device) as folder,
            mock.patch.object(torch.nn.parallel, "DistributedDataParallel", Replica),
            self._around_step,
        ):
            if RAM_EFFICIENT_LOADING in os.environ:  # there is no rank to load the weights from
                os.environ[RAM_EFFICIENT_LOADING] = "false"
            setup = Setup(self.run, self._device, folder, self._load, self.micro_batches)
            self.trainer = self.make_trainer(setup)
            self.trainer.args.max_steps = steps
            self.trainer.add_callback(self)
            self.trainer.train()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Hook the model, now that it is wrapped and sharded."""
        check_in_force(self.trainer, self.run)
        for model in self._models:
            model.mark_layers(self._mark)
        mark_steps(self.trainer, self.micro_batches, self._mark)
        self.trained_elements = self._models[0].trained_elements()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Enter the step's context."""
        self._around_step.enter_context(self.step(state.global_step + 1))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Leave the step's context."""
        self._around_step.close()

    def _mark(self, mark: Mark) -> None:
        if isinstance(self.trainer.model_wrapped, Replica):
            self.trainer.model_wrapped.reduce_ready()
        self.mark(mark)

    def _load(self, *, is_reference: bool = False) -> Any:
        shallow = ShallowModel(self.run, self._layers)
        self.give_weights(shallow.model)
        self._models.append(shallow)
        return shallow.model
