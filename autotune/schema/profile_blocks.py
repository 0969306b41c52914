"""Build the blocks that a profile describes."""

from typing import TYPE_CHECKING

from autotune.schema.framework import ModelCode
from autotune.schema.model_blocks import flat_stack
from autotune.workload.stack import Stack

if TYPE_CHECKING:
    from autotune.schema.model import Model


def stack_of(model: "Model", model_code: ModelCode) -> Stack:
    """Return the blocks of a model that has a profile, as they are when that code runs them."""
    return flat_stack(model)
