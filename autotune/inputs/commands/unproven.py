"""A plan or a trace turns on no knob unasked whose gain only a timed trial can show."""

from collections.abc import Collection
from dataclasses import replace

from autotune.inputs.commands.stack import Reading
from autotune.inputs.config.axes import AUTO
from autotune.schema.recipe import SETTLED_BY_TRIAL, SIMPLEST


def without_unproven_knobs(reading: Reading, typed_keys: Collection[str]) -> Reading:
    """Return the reading with each such knob either off or as the command has it, and a note."""
    axes, left_off = dict(reading.axes), []
    for field in SETTLED_BY_TRIAL:
        if axes.get(field) != AUTO or f"recipe.{field}" in typed_keys:
            continue
        off = getattr(SIMPLEST, field)
        axes[field] = list(dict.fromkeys([off, reading.baseline.get(field, off)]))
        if reading.baseline.get(field) == off:  # A dense model's baseline has no dispatcher.
            left_off.append(field)
    if not left_off:
        return replace(reading, axes=axes)
    note = f"A timed sweep also tries {', '.join(left_off)}, whose gain only a trial can show."
    return replace(reading, axes=axes, notes=(*reading.notes, note))
