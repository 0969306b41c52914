"""Time each optimizer step of a Hugging Face Trainer, and note its batches and its loss."""

import operator
import statistics
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from .clock import StepClock
from .counting import count
from .patching import wrap


class StepWatcher(TrainerCallback):
    """A subclass reports each step, and restarts the clock as training begins."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._clock = StepClock(trainer.args.device.type == "cuda")
        self._steps = 0
        # These are of the step that is under way.
        self._batches: list[Mapping[str, Any]] = []
        self._losses: list[Any] = []
        self._is_counted = False
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "compute_loss", self._compute_loss)

    def step_ended(self, figures: dict[str, Any]) -> None:
        """Report the step, of which the clock gave these figures. This is not timed."""
        raise NotImplementedError

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """End one step, and begin the next."""
        figures = self._clock.read()
        self._steps += 1
        self.step_ended(figures)
        self._batches, self._losses = [], []
        self._clock.restart()

    def step_losses(self) -> dict[str, float]:
        """Return the step's loss, and what it would be if each token had the same weight.

        The two differ if the Trainer takes a mean of each micro-batch, and then a mean of those.
        """
        losses = [float(loss.sum()) for loss in self._losses]
        targets = [count([batch])["targets"] for batch in self._batches]
        if (
            self._trainer.model_accepts_loss_kwargs
            or len(targets) != len(losses)
            or not any(targets)
        ):
            return {"loss": sum(losses)}
        token_loss = len(losses) * statistics.fmean(map(operator.mul, losses, targets))
        return {"loss": sum(losses), "token_loss": token_loss / statistics.fmean(targets)}

    def _training_step(
        self, original: Any, model: Any, batch: Any, *others: Any, **kwargs: Any
    ) -> Any:
        # GRPO's batch is only prompts, so its tokens are counted as they reach the loss.
        self._is_counted = isinstance(batch, Mapping)
        if self._is_counted:
            self._batches.append(dict(batch))  # The Trainer may pop the labels.
        loss = original(model, batch, *others, **kwargs)
        self._losses.append(loss)
        return loss

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        batch = args[1] if len(args) > 1 else kwargs.get("inputs")
        if not self._is_counted and isinstance(batch, Mapping):
            self._batches.append(dict(batch))
            self._is_counted = True
        return original(*args, **kwargs)
