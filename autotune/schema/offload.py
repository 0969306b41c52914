"""A recipe's `offload` value names what leaves the device, in words that are joined by +."""

from typing import Literal

from autotune.schema.errors import BadInput

OffloadPart = Literal["activations", "optimizer", "parameters", "disk"]
PARAMETERS_ONLY = "parameters_only"
"""In an `offload` value, this streams the parameters and leaves their optimizer on the device."""
WORDS = ("activations", "optimizer", "parameters", PARAMETERS_ONLY, "disk")
"""A value's one spelling has its words in this order."""


def offloaded(offload: str) -> frozenset[str]:
    """Return the parts that an `offload` value moves.

    Streamed parameters take their optimizer along, and `disk` alone takes both, unless the value
    says `parameters_only`.
    """
    parts = set(offload.split("+")) - {"none"}
    if PARAMETERS_ONLY in parts:
        return frozenset(parts - {PARAMETERS_ONLY} | {"parameters"})
    if "disk" in parts and "optimizer" not in parts:
        parts.add("parameters")
    if "parameters" in parts:
        parts.add("optimizer")
    return frozenset(parts)


def normal_offload(offload: str) -> str:
    """Return the one spelling of an `offload` value."""
    parts = offload.lower().replace(" ", "").split("+")
    if PARAMETERS_ONLY in parts and not {"optimizer", "parameters"}.isdisjoint(parts):
        raise BadInput(
            f"recipe.offload={offload} is not valid: {PARAMETERS_ONLY} leaves the optimizer on the "
            "device. Use parameters to offload both."
        )
    if parts != ["none"] and not set(parts) <= set(WORDS):
        raise BadInput(
            f"recipe.offload={offload} is not valid. "
            f"Use none, or join any of {', '.join(WORDS)} with +."
        )
    return "+".join(part for part in WORDS if part in parts) or "none"
