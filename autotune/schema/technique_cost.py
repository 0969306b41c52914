"""A plug-in states its cost as changes to the work and the memory of plain training."""

import math
from dataclasses import dataclass, fields

from autotune.schema.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The defaults change nothing. The first group applies to the technique's `matrices`."""

    forward_share: float = 1.0
    """The time of the forward matmul, as a share of the plain one's."""
    input_gradient_share: float = 1.0
    """The same, for the matmul that gives the input's gradient."""
    weight_gradient_share: float = 1.0
    """The same, for the matmul that gives the weight's gradient."""
    moved_bytes_per_weight: float = 0.0
    """What its casts and masks read and write for each weight, in one micro-batch. Half of it is
    taken to fall in the forward pass, which recompute repeats."""
    moved_bytes_per_activation: float = 0.0
    """The same, for each value that goes into or comes out of a matrix."""
    weight_share: float = 1.0
    """The parameters that it trains, as a share of the plain matrices'."""
    saved_bytes_per_weight: float = 0.0
    """What else it keeps of each weight from forward until backward, such as a rounded copy."""
    saved_bytes_per_input: float = 0.0
    """What it keeps of each input value beyond the plain matmul. A saving is negative. An input
    that several matrices read counts once."""

    optimizer_bytes_per_weight: float | None = None
    """Its optimizer's state for each trained weight. None means as much as the recipe's own."""
    optimizer_moved_bytes_per_weight: float | None = None
    """What a step of its optimizer reads and writes for each. None means the same."""
    has_backward: bool = True
    """Without a backward pass, there are no gradients and no saved activations."""
    forward_passes: int = 1
    """How often a step runs each micro-batch forward."""
    resident_layers: int | None = None
    """The layers on the device at once, if the host keeps them all. It needs a step without
    backward. The embedding and the head stay on the device. Two fewer remain during the loss."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_unstated = value is None and field.default is None
            if not is_unstated and (rule := _broken_rule(field.name, value)):
                raise BadInput(f"Cost({field.name}={value!r}) must be {rule}.")
        if self.resident_layers is not None and self.has_backward:
            raise BadInput(
                f"Cost(resident_layers={self.resident_layers}) needs has_backward=False. "
                "To stream layers through a backward pass, use recipe.offload=parameters."
            )


def _broken_rule(name: str, value: object) -> str | None:
    """Return what the value of this field must be, if it is not that."""
    if name in ("forward_passes", "resident_layers"):
        return None if isinstance(value, int) and value >= 1 else "a whole number above 0"
    if not (isinstance(value, int | float) and math.isfinite(value)):
        return "a finite number"
    return None if value >= 0 or name == "saved_bytes_per_input" else "at least 0"
