"""`recipe.collective_dtype=int8` is two keys of ZeRO++. They are read and written here."""

from collections.abc import Mapping
from typing import Any, Literal

from autotune.frameworks.cautions import Caution
from autotune.frameworks.limits import Limit
from autotune.schema.problem import Problem

QUANTISED_KEYS = ("zero_quantized_weights", "zero_quantized_gradients")
"""The keys in the config's `zero_optimization`. Only stage 3 acts on them."""
QUANTISER_BUILD = (
    "Give each node the GPU's compiler, with which DeepSpeed builds its quantiser at the start, "
    "or install DeepSpeed with DS_BUILD_QUANTIZER=1."
)

QUANTISATION_LIMITS = (
    Limit(
        "ZeRO++ has its quantiser only for NVIDIA and AMD GPUs",
        lambda problem, collective_dtype: (
            collective_dtype is None or problem.cluster.platform in ("cuda", "rocm")
        ),
    ),
    Limit(
        "Muon does not go with quantised gradients",
        lambda _, optimizer, collective_dtype: collective_dtype is None or optimizer != "muon",
    ),
)
QUANTISATION_CAUTIONS = (
    Caution(
        "On one node, DeepSpeed quantises only the weights, and reduces gradients as usual. "
        "Before you use its config on several, set communication_data_type to fp16.",
        lambda problem, recipe: recipe.collective_dtype and problem.cluster.nodes == 1,
    ),
    Caution(
        "DeepSpeed's gradient quantiser reads only fp16, so communication_data_type is fp16. "
        "Nothing scales the loss in this precision, so gradients under 3e-8 are lost, and the "
        "quality gate does not see that. For norms, and for matrices whose size is no multiple of "
        "2 x the devices, the limit is 3e-8 x the devices. recipe.precision=fp16 has a loss scale.",
        lambda problem, recipe: (
            recipe.collective_dtype and problem.cluster.nodes > 1 and recipe.precision != "fp16"
        ),
    ),
)


def quantiser_input(problem: Problem) -> dict[str, str]:
    """Return the key that casts gradients for the quantiser, which runs only on several nodes.

    It takes whatever it is given for fp16, and would misread the bits of bf16 or fp32.
    """
    return {"communication_data_type": "fp16"} if problem.cluster.nodes > 1 else {}


def quantised_keys(zero_section: Mapping[str, Any]) -> list[str]:
    """Return the keys that a config's `zero_optimization` turns on."""
    return [key for key in QUANTISED_KEYS if _is_on(zero_section.get(key))]


def lacks_reduce_scatter(zero_section: Mapping[str, Any]) -> bool:
    """Return whether the config turns off `reduce_scatter`, which quantised gradients need."""
    return not _is_on(zero_section.get("reduce_scatter", True))


def _is_on(value: object) -> bool:
    """Return whether DeepSpeed's parser, pydantic, takes the value for true."""
    return str(value).lower() in ("true", "1", "yes", "on", "t", "y")


def collective_dtype_of(stage: object, zero_section: Mapping[str, Any]) -> Literal["int8"] | None:
    """Return the recipe's value for a config."""
    has_both = len(quantised_keys(zero_section)) == len(QUANTISED_KEYS)
    return "int8" if stage == 3 and has_both else None


def half_quantised_notes(stage: object, zero_section: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a note if the config has only one of the two keys, which no recipe can say."""
    keys = quantised_keys(zero_section)
    if stage != 3 or len(keys) != 1:
        return ()
    (lacking,) = set(QUANTISED_KEYS).difference(keys)
    return (
        f"DeepSpeed's config has {keys[0]} without {lacking}, and recipe.collective_dtype=int8 "
        "means both. So it is estimated with neither, and an export has neither unless you ask.",
    )


def misread_gradient_notes(config: Mapping[str, Any], precision: str | None) -> tuple[str, ...]:
    """Return a note if the user's own config gives the gradients' quantiser anything but fp16."""
    zero_section = config.get("zero_optimization")
    if not isinstance(zero_section, dict) or zero_section.get("stage") != 3:
        return ()
    sent = config.get("communication_data_type") or precision
    if sent in (None, "fp16") or not _is_on(zero_section.get("zero_quantized_gradients")):
        return ()
    return (
        f"DeepSpeed's config has zero_quantized_gradients, and sends gradients in {sent}. On "
        "several nodes, the quantiser of DeepSpeed 0.20 reads them as fp16, and so misreads them. "
        "Set communication_data_type to fp16 there.",
    )
