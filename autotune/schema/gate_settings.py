"""The `gate` section sets up the quality gate, which judges a sweep's lossy choices."""

import math
from dataclasses import dataclass

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.run import check_entry

MIN_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """The gate trains each lossy choice beside an fp32 reference, and holds it to these limits."""

    steps: int = 200
    """The optimizer steps of each run. `0` turns the gate off."""
    seeds: int = 3
    """The number of runs of the fp32 reference, with seeds from `job.seed` on."""
    tokens: int | None = None
    """The tokens in each step. By default they are 512, or what token rounding needs; on a GPU
    they are up to 4,096, if `job.data` lasts for one pass."""
    run_time_s: float | None = None
    """The most seconds that one reference run may be predicted to take, beyond which a reduced
    model stands in. By default it is 30 on a CPU and 120 on a GPU."""
    loss_spreads: float = 3
    """The loss may be above the reference's by this many of the reference's standard deviations."""
    loss_tolerance: float = 0.005
    """The loss may be above the reference's by this share, if that allows more than
    `gate.loss_spreads` does."""
    max_angle_degrees: float = 30
    """The largest angle between the gradient and fp32's, in degrees."""
    min_snr_db: float = 6
    """The lowest signal-to-noise ratio of the gradient against fp32's, in dB."""
    train_rejected: bool = False
    """Whether a choice that the gate rejects still gets a trial. That trial cannot win."""
    entry: str = "autotune.trainers.gate.learn"
    """The dotted name of the trainer for the gate's runs."""

    def __post_init__(self) -> None:
        require_positive("gate", tokens=self.tokens, run_time_s=self.run_time_s)
        check_entry("gate", self.entry)
        if self.steps and self.steps < MIN_STEPS:
            raise BadInput(
                f"gate.steps={self.steps} must be at least {MIN_STEPS}, or 0 to turn the gate off."
            )
        if self.seeds < 2:
            raise BadInput(
                f"gate.seeds={self.seeds} must be at least 2, or the reference has no spread."
            )
        for name in ("loss_spreads", "loss_tolerance", "max_angle_degrees"):
            limit = getattr(self, name)
            if not 0 <= limit < math.inf:
                raise BadInput(f"gate.{name}={limit} must be a number of at least 0.")
        if self.loss_tolerance > 1:
            raise BadInput(
                f"gate.loss_tolerance={self.loss_tolerance:g} must be at most 1: 0.005 is 0.5%."
            )
        if self.max_angle_degrees > 180:
            raise BadInput(
                f"gate.max_angle_degrees={self.max_angle_degrees:g} must be at most 180, "
                "as any angle is."
            )
        if not math.isfinite(self.min_snr_db):
            raise BadInput(f"gate.min_snr_db={self.min_snr_db} must be a number.")
