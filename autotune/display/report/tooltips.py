"""Describe a plan's recipes in the tooltips of its charts."""

from autotune.display.text.predictions import fit_cell, speed_cell
from autotune.planning.estimate import Estimate
from autotune.schema.units import format_bytes


def estimate_tooltip(heading: str, estimate: Estimate) -> str:
    """Return the lines of a tooltip: the heading, then the recipe and its figures."""
    peak = format_bytes(estimate.prediction.peak_bytes)
    figures = f"{speed_cell(estimate)} tokens/s/device, peak {peak}, {fit_cell(estimate)}"
    recipe = estimate.name
    return "\n".join(filter(None, [heading, recipe, figures]))
