"""This callback makes the Hugging Face Trainer and TRL print what `trainer=command` reads.

Use it as `Trainer(..., callbacks=[LogSteps()])`.
"""

import math
from typing import Any

from transformers import TrainerCallback

from .meter import Meter, has_non_finite_weights


class LogSteps(TrainerCallback):
    """This callback prints each optimizer step's time and the peak memory so far."""

    def __init__(self) -> None:
        self._meter = Meter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Print the step's line, with a loss of NaN if the training has diverged.

        The Trainer gives a callback no loss, and filters NaN out of its logs. But a NaN spreads to
        the weights, so it is looked for there.
        """
        model = kwargs.get("model")
        has_diverged = model is not None and has_non_finite_weights(model)
        self._meter.log_step(math.nan if has_diverged else None)
