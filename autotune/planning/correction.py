"""Describe how earlier runs have changed an estimate."""

from dataclasses import dataclass, replace

from autotune.priors.account import Account, StageAccount
from autotune.priors.columns import Column
from autotune.priors.predict import PriorEstimates
from autotune.priors.uncertainty import Uncertainty
from autotune.schema.prediction import Prediction

# These follow from the number of parameters, so an error is seldom theirs.
COUNTED_MEMORY = ("weights", "gradients", "optimizer", "reference")


@dataclass(frozen=True, kw_only=True)
class CorrectedEstimates(PriorEstimates):
    """These are the prior's estimates after `search.history` has corrected them."""

    speed_error: Column
    """The standard deviation of log(measured / predicted) that is left."""
    runs: Column
    """The number of runs that corrected them."""


@dataclass(frozen=True)
class Correction:
    """A correction says how many runs stand behind one estimate, and what error is left."""

    runs: int
    speed_error: float

    @property
    def uncertainty(self) -> Uncertainty:
        """How far the corrected speed can be trusted."""
        return Uncertainty(self.speed_error, unlike=())


def correction_of(estimates: PriorEstimates, row: int) -> Correction | None:
    """Return the correction of one row, or None if the estimates are the prior's own."""
    if not isinstance(estimates, CorrectedEstimates):
        return None
    return Correction(int(estimates.runs[row]), float(estimates.speed_error[row]))


def corrected_account(account: Account, prediction: Prediction) -> Account:
    """Return the prior's account of a recipe, scaled to add up to its corrected prediction."""
    time_factor = prediction.step_time_s / sum(account.time_s.values())
    memory_factor = prediction.peak_bytes / account.fullest.peak_bytes
    return replace(
        account,
        stages=[_with_peak(stage, memory_factor * stage.peak_bytes) for stage in account.stages],
        time_s={name: time_factor * part_s for name, part_s in account.time_s.items()},
    )


def _with_peak(stage: StageAccount, peak_bytes: float) -> StageAccount:
    """Return the stage with this peak. Its state stays as counted, if the peak has room for it."""
    kept = {name: stage.memory_bytes[name] for name in COUNTED_MEMORY}
    if sum(kept.values()) >= min(peak_bytes, stage.peak_bytes):
        kept = {}
    kept_bytes = sum(kept.values())
    factor = (peak_bytes - kept_bytes) / (stage.peak_bytes - kept_bytes)
    scaled = {name: factor * size_bytes for name, size_bytes in stage.memory_bytes.items()}
    return replace(stage, memory_bytes=scaled | kept)
