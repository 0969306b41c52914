"""The quality gate: its settings, what it measured of a lossy choice, and the verdict that follows."""

import math
import statistics
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.model import Model
from autotune.schema.recipe import LEARNING_FIELDS, SIMPLEST, Optimizer, Recipe
from autotune.schema.run import Probe, check_entry

FULL_PRECISION: dict[Optimizer, Optimizer] = {"adamw8bit": "adamw", "galore8bit": "galore"}
FEWEST_STEPS = 4
CAVEAT = "A short run can reject a format, but cannot certify a long training"

Curve = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    steps: int = 200  # 0 turns it off
    seeds: int = 3  # of the reference
    tokens: int | None = None  # of a step. None goes by the device, here and in the next
    run_time_s: float | None = (
        None  # a model whose reference is predicted to take longer has a stand-in
    )
    loss_spreads: float = (
        3  # the loss may be worse by so many of the reference's standard deviations,
    )
    loss_tolerance: float = 0.005  # or by this share, if that is more
    max_angle_degrees: float = 30
    min_snr_db: float = 6
    entry: str = "autotune.trainers.gate.learn"

    def __post_init__(self) -> None:
        require_positive("gate", tokens=self.tokens, run_time_s=self.run_time_s)
        check_entry("gate", self.entry)
        if self.steps and self.steps < FEWEST_STEPS:
            raise BadInput(
                f"gate.steps={self.steps} must be at least {FEWEST_STEPS}, or 0 to turn the gate off."
            )
        if self.seeds < 2:
            raise BadInput(
                f"gate.seeds={self.seeds} must be at least 2, or the reference has no spread."
            )
        for name in ("loss_spreads", "loss_tolerance", "max_angle_degrees"):
            if not 0 <= getattr(self, name) < math.inf:
                raise BadInput(f"gate.{name}={getattr(self, name)} must be a number of at least 0.")
        if self.loss_tolerance > 1:
            raise BadInput(
                f"gate.loss_tolerance={self.loss_tolerance:g} must be at most 1: 0.005 is 0.5%."
            )
        if self.max_angle_degrees > 180:
            raise BadInput(
                f"gate.max_angle_degrees={self.max_angle_degrees:g} must be at most 180, as any angle is."
            )
        if not math.isfinite(self.min_snr_db):
            raise BadInput(f"gate.min_snr_db={self.min_snr_db} must be a number.")


def choice_of(recipe: Recipe) -> Recipe:
    """The recipe without its layout: all that decides what it learns."""
    choice = replace(SIMPLEST, **{field: getattr(recipe, field) for field in LEARNING_FIELDS})
    return choice if choice.master_weights else replace(choice, grad_dtype=recipe.grad_dtype)


def reference_of(recipe: Recipe) -> Recipe:
    """What the gate compares it with. GaLore and Muon want a learning rate of their own, so AdamW is no yardstick."""
    return replace(SIMPLEST, optimizer=FULL_PRECISION.get(recipe.optimizer, recipe.optimizer))


def needs_the_gate(recipe: Recipe) -> bool:
    """16 bits with master weights are ordinary training, and GaLore and Muon are their own reference."""
    return recipe.optimizer in FULL_PRECISION or bool(
        replace(recipe, optimizer="adamw").lossy_choices
    )


def choice_label(recipe: Recipe) -> str:
    return choice_of(recipe).label.partition(" ")[2]  # without the micro-batch


@dataclass(frozen=True, kw_only=True)
class GateFigures:
    """The losses are means over the second half of the steps."""

    loss: float
    reference_loss: float  # from the same seed
    reference_spread: float  # the standard deviation over the seeds
    allowed_gap: float
    angle_degrees: float
    snr_db: float | None  # None without any noise
    clipped_share: float

    @property
    def loss_gap(self) -> float:
        return self.loss - self.reference_loss


@dataclass(frozen=True, kw_only=True)
class GateResult:
    settings: GateSettings
    stand_in: Model | None  # None if the model itself was trained
    tokens_per_step: int
    losses: Curve
    reference_losses: tuple[Curve, ...]  # the first has the same seed
    probes: tuple[Probe, ...]
    divergence: str = ""  # how it ended, if a loss or a gradient was not finite

    @property
    def figures(self) -> GateFigures | None:
        if self.divergence or not self.probes:
            return None
        references, settings = [_late_mean(curve) for curve in self.reference_losses], self.settings
        spread = statistics.stdev(references)
        noise = statistics.fmean(probe.noise_to_signal for probe in self.probes)
        return GateFigures(
            loss=_late_mean(self.losses),
            reference_loss=references[0],
            reference_spread=spread,
            allowed_gap=max(
                settings.loss_spreads * spread, settings.loss_tolerance * references[0]
            ),
            angle_degrees=statistics.fmean(probe.angle_degrees for probe in self.probes),
            snr_db=-10 * math.log10(noise) if noise else None,
            clipped_share=statistics.fmean(probe.clipped_share for probe in self.probes),
        )

    @property
    def faults(self) -> list[str]:
        if (figures := self.figures) is None:
            return [
                f"it diverged. {self.divergence or 'Its gradients are not finite.'}".removesuffix(
                    "."
                )
            ]
        settings = self.settings
        snr_db = math.inf if figures.snr_db is None else figures.snr_db
        worse = figures.loss_gap > figures.allowed_gap
        checks = {
            f"it diverged, from a loss of {self.losses[0]:.3f} to {self.losses[-1]:.3f}": (
                worse and self.losses[-1] > max(self.losses[0], self.reference_losses[0][-1])
            ),
            f"its loss is {figures.loss_gap:.4f} above fp32's {figures.reference_loss:.4f}, and "
            f"{figures.allowed_gap:.4f} is allowed": worse,
            f"its gradient is {figures.angle_degrees:.1f} degrees from fp32's, and "
            f"gate.max_angle_degrees={settings.max_angle_degrees:g}": figures.angle_degrees
            > settings.max_angle_degrees,
            f"its gradient's signal-to-noise is {snr_db:.1f} dB, and gate.min_snr_db={settings.min_snr_db:g}": snr_db
            < settings.min_snr_db,
        }
        return [fault for fault, found in checks.items() if found]

    @property
    def verdict(self) -> Literal["passed", "rejected"]:
        return "rejected" if self.faults else "passed"

    @property
    def reason(self) -> str:
        """For a rejection."""
        return f"The quality gate found that {'; '.join(self.faults)}."

    @property
    def numbers(self) -> dict[str, float | None]:
        return (
            {**asdict(figures), "loss_gap": figures.loss_gap} if (figures := self.figures) else {}
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "faults": self.faults,
            **self.numbers,
            "steps": self.settings.steps,
            "tokens_per_step": self.tokens_per_step,
            "stand_in": self.stand_in
            and {"name": self.stand_in.name, "parameters": self.stand_in.parameters},
            "caveat": f"{CAVEAT}.",
        }


def _late_mean(curve: Curve) -> float:
    return statistics.fmean(curve[len(curve) // 2 :])
