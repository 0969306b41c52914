"""The supervisor sends its worker a Case, and gets a Result back."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.outcome import Evidence, Status
from autotune.schema.run import Run

Work = Literal[
    "trial", "trial_on_full_cache", "slice", "trace", "calibration", "kernels", "transformers"
]


@dataclass(frozen=True, kw_only=True)
class Case:
    """A case is one piece of work on the device, and how it is expected to end."""

    name: str
    work: Work
    run: Run
    expected: Status = "ok"
    repeats: str | None = None  # an earlier case, whose loss and peak it must have
    skipped_because: str | None = None
    fault: Literal["hang", "kill"] | None = None  # a rehearsal does this in place of the work

    @property
    def has_row(self) -> bool:
        """Return whether it runs its recipe, and so belongs in the run table."""
        return self.work not in ("calibration", "kernels")


@dataclass(frozen=True, kw_only=True)
class Result:
    """A result says how a case ended, and has whichever figures it produced."""

    status: Status
    message: str = ""
    step_time_s: float | None = None
    time_evidence: Evidence = "measured"
    peak_bytes: int | None = None
    memory_evidence: Evidence = "measured"
    loss: float | None = None  # of the last step
    rates: dict[str, float] | None = None  # the cluster's settings, as a calibration fitted them
