"""The quality gate's figures and thresholds."""

import math
from dataclasses import replace

import pytest

from autotune.schema.gate import GateResult
from autotune.schema.gate_settings import GateSettings
from autotune.schema.lossy_choices import choice_label, choice_of
from autotune.schema.recipe import Recipe
from autotune.schema.run import Probe

PROBE = Probe(step=4, angle_degrees=4, noise_to_signal=0.01, clipped_share=0.02)


def result(*late_losses, spread=0.1, probe=PROBE, **settings):
    references = tuple((7, 6, 4 + offset, 4 + offset) for offset in (0, -spread, spread))
    return GateResult(
        settings=GateSettings(**settings),
        stand_in=None,
        tokens_per_step=512,
        losses=(7, 6.5, *(late_losses or (4, 4))),
        reference_losses=references,
        probes=(probe, replace(probe, noise_to_signal=3 * probe.noise_to_signal)),
    )


def test_the_figures_are_of_the_second_half():
    assert result(4.3, 4.1).numbers == pytest.approx(
        {
            "loss": 4.2,
            "reference_loss": 4,
            "loss_gap": 0.2,
            "reference_spread": 0.1,
            "allowed_gap": 0.3,
            "angle_degrees": 4,
            "snr_db": -10 * math.log10(0.02),
            "clipped_share": 0.02,
        }
    )


@pytest.mark.parametrize(
    ("judged", "faults"),
    [
        (result(4.29, 4.29), []),
        (result(3, 3), []),
        (result(probe=replace(PROBE, noise_to_signal=0)), []),
        (result(4.31, 4.31), ["0.3100 above fp32's 4.0000, and 0.3000 is allowed"]),
        (result(4.31, 4.31, loss_spreads=4), []),
        (result(4.019, 4.019, spread=0), []),
        (result(4.021, 4.021, spread=0), ["0.0200 is allowed"]),
        (result(4.021, 4.021, spread=0, loss_tolerance=0.01), []),
        (result(5, 9), ["diverged, from a loss of 7.000 to 9.000", "above fp32's"]),
        (
            result(max_angle_degrees=3.9),
            ["4.0 degrees from fp32's, and gate.max_angle_degrees=3.9"],
        ),
        (result(min_snr_db=17.5), ["17.0 dB, and gate.min_snr_db=17.5"]),
        (
            replace(result(), divergence="At step 3 the loss is nan."),
            ["diverged. At step 3 the loss is nan"],
        ),
        (replace(result(), probes=()), ["not finite"]),
    ],
)
def test_each_threshold_rejects_by_itself(judged, faults):
    assert judged.verdict == ("rejected" if faults else "passed")
    assert all(words in fault for words, fault in zip(faults, judged.faults, strict=True))


def test_a_choice_is_the_same_in_every_layout():
    lossy = Recipe(precision="fp8", scaling="rowwise", bf16_last_layers=2, optimizer="adamw8bit")
    laid_out = replace(lossy, tp=2, zero=3, micro_batch=4, compile=True, grad_dtype="bf16")
    assert choice_of(laid_out) == lossy
    assert choice_label(lossy) == "adamw8bit fp8-rowwise last2-bf16"
