"""A plug-in states its cost as changes to the work and the memory of plain training."""

from dataclasses import dataclass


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
    """What its casts and masks read and write for each weight, in one micro-batch."""
    moved_bytes_per_activation: float = 0.0
    """The same, for each value that goes into or comes out of a matrix."""
    weight_share: float = 1.0
    """The parameters that it trains, as a share of the plain matrices'."""
    saved_bytes_per_weight: float = 0.0
    """What else it keeps of each weight from forward until backward, such as a rounded copy."""
    saved_bytes_per_input: float = 0.0
    """What it keeps of each input value beyond the plain matmul. A saving is negative."""

    optimizer_bytes_per_weight: float | None = None
    """Its optimizer's state for each trained weight. None means the recipe's own optimizer."""
    has_backward: bool = True
    """Without a backward pass, there are no gradients and no saved activations."""
    forward_passes: int = 1
    """How often a step runs each micro-batch forward."""
    resident_layers: int | None = None
    """The layers on the device at once, if it streams the others from the host."""
