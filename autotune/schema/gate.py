"""A gate result holds what the quality gate measured of a lossy choice, and judges it."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, Literal

from autotune.schema.gate_settings import GateSettings as GateSettings
from autotune.schema.model import Model
from autotune.schema.run import Probe

CAVEAT = "A short run can reject a format, but cannot certify a long training"
TECHNIQUE_CAVEAT = (
    "A short run asks whether a technique learns as fp32 does, from random weights and at the same "
    "learning rate. It cannot certify a long training"
)

Curve = tuple[float, ...]
"""The loss at each step of a run."""


@dataclass(frozen=True, kw_only=True)
class GateFigures:
    """The gate judges by these figures. Each loss is a mean over the second half of the steps."""

    loss: float
    reference_loss: float
    """The loss of the reference run that has the same seed."""
    reference_spread: float
    """The standard deviation of the reference's loss over its seeds."""
    allowed_gap: float
    """How far the loss may be above the reference's."""
    angle_degrees: float | None
    """It is None if no gradient was probed, and so are the next two."""
    snr_db: float | None
    """The gradient's signal-to-noise ratio, or None if it has no noise at all."""
    clipped_share: float | None

    @property
    def loss_gap(self) -> float:
        """Return how far the loss is above the reference's."""
        return self.loss - self.reference_loss


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """A result keeps the raw losses and probes, from which the verdict is derived."""

    settings: GateSettings
    stand_in: Model | None
    """The reduced model that was trained, or None if the model itself was."""
    tokens_per_step: int
    losses: Curve
    reference_losses: tuple[Curve, ...]
    """One curve for each seed. The first has the same seed as the lossy run."""
    probes: tuple[Probe, ...]
    divergence: str = ""
    """How the run ended, if a loss or a gradient was not finite."""
    by_loss_alone: bool = False
    """Whether a plug-in's technique left no gradient to compare with fp32's."""

    @property
    def figures(self) -> GateFigures | None:
        """Return the figures to judge by, or None if the run diverged."""
        if self.divergence or not (self.probes or self.by_loss_alone):
            return None
        references = [_second_half_mean(curve) for curve in self.reference_losses]
        spread = statistics.stdev(references)
        allowed_gap = max(
            self.settings.loss_spreads * spread, self.settings.loss_tolerance * references[0]
        )
        noise = _mean([probe.noise_to_signal for probe in self.probes])
        return GateFigures(
            loss=_second_half_mean(self.losses),
            reference_loss=references[0],
            reference_spread=spread,
            allowed_gap=allowed_gap,
            angle_degrees=_mean([probe.angle_degrees for probe in self.probes]),
            snr_db=-10 * math.log10(noise) if noise else None,
            clipped_share=_mean([probe.clipped_share for probe in self.probes]),
        )

    @property
    def faults(self) -> list[str]:
        """Return a clause for each check that the choice failed."""
        return list(self.faults_by_check.values())

    @property
    def faults_by_check(self) -> dict[str, str]:
        """Return those clauses by the short name of their check."""
        figures = self.figures
        if figures is None:
            detail = self.divergence or "Its gradients are not finite."
            return {"divergence": f"it diverged. {detail.removesuffix('.')}"}
        faults = {}
        if figures.loss_gap > figures.allowed_gap:
            first_loss, last_loss = self.losses[0], self.losses[-1]
            if last_loss > max(first_loss, self.reference_losses[0][-1]):
                faults["divergence"] = (
                    f"it diverged, from a loss of {first_loss:.3f} to {last_loss:.3f}"
                )
            faults["loss"] = (
                f"its loss is {figures.loss_gap:.4f} above fp32's {figures.reference_loss:.4f}, "
                f"and {figures.allowed_gap:.4f} is allowed"
            )
        if figures.angle_degrees and figures.angle_degrees > self.settings.max_angle_degrees:
            faults["angle"] = (
                f"its gradient is {figures.angle_degrees:.1f} degrees from fp32's, "
                f"and gate.max_angle_degrees={self.settings.max_angle_degrees:g}"
            )
        if figures.snr_db is not None and figures.snr_db < self.settings.min_snr_db:
            faults["SNR"] = (
                f"its gradient's signal-to-noise is {figures.snr_db:.1f} dB, "
                f"and gate.min_snr_db={self.settings.min_snr_db:g}"
            )
        return faults

    @property
    def verdict(self) -> Literal["passed", "rejected"]:
        """Return "passed" if the choice failed no check."""
        return "rejected" if self.faults else "passed"

    @property
    def reason(self) -> str:
        """Return the sentence that explains a rejection."""
        basis = ", by the loss alone," if self.by_loss_alone else ""
        return f"The quality gate found{basis} that {'; '.join(self.faults)}."

    @property
    def numbers(self) -> dict[str, float | None]:
        """Return the figures by their names in JSON and MLflow. A run that diverged has none."""
        figures = self.figures
        if figures is None:
            return {}
        return {
            "loss": figures.loss,
            "reference_loss": figures.reference_loss,
            "reference_spread": figures.reference_spread,
            "allowed_gap": figures.allowed_gap,
            "angle_degrees": figures.angle_degrees,
            "snr_db": figures.snr_db,
            "clipped_share": figures.clipped_share,
            "loss_gap": figures.loss_gap,
        }

    def to_json(self, technique: str | None = None) -> dict[str, Any]:
        """Return the `gate` object in a sweep's JSON, of a trial with this technique."""
        stand_in = None
        if self.stand_in:
            stand_in = {"name": self.stand_in.name, "parameters": self.stand_in.parameters}
        return {
            "verdict": self.verdict,
            "faults": self.faults,
            "by_loss_alone": self.by_loss_alone,
            **self.numbers,
            "steps": self.settings.steps,
            "tokens_per_step": self.tokens_per_step,
            "stand_in": stand_in,
            "caveat": f"{caveat_for(technique)}.",
        }


def caveat_for(technique: str | None) -> str:
    """Return what the gate cannot show of a choice with this value of `recipe.technique`."""
    return TECHNIQUE_CAVEAT if technique else CAVEAT


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _second_half_mean(curve: Curve) -> float:
    return statistics.fmean(curve[len(curve) // 2 :])
