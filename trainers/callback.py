"""For the Hugging Face Trainer and TRL: `Trainer(..., callbacks=[LogSteps()])` prints what `trainer=command` reads."""

from typing import Any

from transformers import TrainerCallback

from .meter import Meter


class LogSteps(TrainerCallback):
    def __init__(self) -> None:
        self._meter = Meter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._meter.log_step()
