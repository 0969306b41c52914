"""A set-up holds what the Trainer of a full trial, a trace or a slice is made from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autotune.schema.run import Run

from .launch import parsed_arguments
from .rows import SPECIAL_TOKENS, Row, rows_of


class Setup(NamedTuple):
    """This is what a Trainer is made from."""

    run: Run
    device: torch.device
    folder: str
    """The folder for its output."""
    load: Callable[..., Any]
    """It returns the model, or with `is_reference=True` the frozen one that is to score it."""
    micro_batches: int
    """How many a rank runs in a step. A proxy may leave some out."""

    def rows(self) -> list[Row]:
        """Return the rows of all the steps."""
        problem, recipe = self.run.problem, self.run.recipe
        step_rows = self.micro_batches * recipe.micro_batch * problem.cluster.devices
        vocab = max(problem.model.vocab, SPECIAL_TOKENS + 1)  # a model of images has none
        return rows_of(self.run, vocab, step_rows=step_rows)

    def arguments(self, kind: type, **flags: object) -> Any:
        """Return the run's arguments of this kind, with these flags beside the export's."""
        flags["gradient_accumulation_steps"] = self.micro_batches
        return parsed_arguments(kind, self.run, self.device, self.folder, flags)
