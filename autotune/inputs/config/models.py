"""Read the `model` section, and derive the sizes that it leaves out."""

import math
from itertools import product
from typing import Any

from autotune.inputs.config.profiles import with_current_profile, with_new_profile
from autotune.inputs.config.typed import convert, convert_fields, require_keys
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.layer_pattern import ATTENTION, MAMBA, MLP, check_letters
from autotune.schema.model import Model
from autotune.schema.recipe import as_typed

# Null in one of these means that it follows from the other fields.
DERIVED_FIELDS = ("layers", "heads", "kv_heads", "head_dim", "ffn_hidden")
MAX_MODELS = 1000


def build_models(
    section: dict[str, Any], *, needs_profile: bool = False
) -> tuple[list[Model], list[str]]:
    """Return a model for each legal combination of the listed values, and notes on the others."""
    axes = {name: section[name] for name in listed_fields(section)}
    _check_axes(axes)
    if not axes:  # Reading a config.json again for each of many shapes would take too long.
        return [build_model(section, needs_profile=needs_profile)], []
    models = []
    errors = {}
    for values in product(*axes.values()):
        shape = dict(zip(axes, values, strict=True))
        try:
            models.append(build_model(section | shape))
        except BadInput as error:
            label = " ".join(f"{name}={as_typed(value)}" for name, value in shape.items())
            errors[label] = error
    if not models:
        raise next(iter(errors.values()))
    notes = [f"Left out: {label}. {error}" for label, error in errors.items()]
    return list(dict.fromkeys(models)), notes


def listed_fields(section: dict[str, Any]) -> list[str]:
    """Return the fields that have a list of values to search."""
    return [name for name, values in section.items() if isinstance(values, list)]


def build_model(section: dict[str, Any], *, needs_profile: bool = False) -> Model:
    """Return the model of a section that has one value for each field.

    If it `needs_profile`, a config.json is read again even for sizes that formulas could take.
    """
    model = _model_of(with_current_profile(section))
    if needs_profile and section.get("profile") and model.profile is None:
        return with_new_profile(model, section["profile"])
    return model


def _model_of(section: dict[str, Any]) -> Model:
    stated = {
        name: value
        for name, value in section.items()
        if value is not None or name not in DERIVED_FIELDS
    }
    pattern = convert("model.layer_pattern", stated.get("layer_pattern"), str | None)
    if pattern is None:
        has_attention = True
        has_mlp = not stated.get("experts") or stated.get("dense_layers")
    else:
        check_letters(pattern)
        stated.setdefault("layers", len(pattern))
        has_attention, has_mlp = ATTENTION in pattern, MLP in pattern
    required = ["layers", "hidden", "heads", "ffn_hidden", "vocab"]
    if not has_attention:
        required.remove("heads")
    if not has_mlp:
        required.remove("ffn_hidden")
    require_keys("model", stated, required)

    values = convert_fields(Model, "model", stated)
    require_positive("model", hidden=values["hidden"])
    if has_attention:
        values = _attention_sizes(values) | values
    else:
        values = {"heads": 0, "kv_heads": 0, "head_dim": 0} | values
    if pattern and MAMBA in pattern:
        values |= _mamba_sizes(values)
    if not has_mlp:
        values["ffn_hidden"] = 0  # Hugging Face configs state one that no layer uses
    return Model(**values)


def _attention_sizes(values: dict[str, Any]) -> dict[str, int]:
    """Return the sizes that attention has unless they are stated."""
    hidden, heads = values["hidden"], values["heads"]
    require_positive("model", heads=heads)
    if "head_dim" not in values and hidden % heads:
        raise BadInput(
            f"model.heads={heads} must divide model.hidden={hidden}, unless model.head_dim is set."
        )
    return {"kv_heads": heads, "head_dim": hidden // heads}


def _mamba_sizes(values: dict[str, Any]) -> dict[str, int]:
    """Return Mamba-2's sizes, with Megatron's defaults for those that are not stated."""
    head_dim = values.get("mamba_head_dim") or 64
    heads = values.get("mamba_heads") or 2 * values["hidden"] // head_dim
    return {
        "mamba_head_dim": head_dim,
        "mamba_heads": heads,
        "mamba_state": values.get("mamba_state") or 128,
        "mamba_groups": values.get("mamba_groups") or math.gcd(8, heads),
    }


def _check_axes(axes: dict[str, list[Any]]) -> None:
    if not 0 < math.prod(map(len, axes.values())) <= MAX_MODELS:
        keys = ", ".join(f"model.{name}" for name in axes)
        raise BadInput(f"The lists in {keys} must give 1 to {MAX_MODELS:,} models.")
    for name in DERIVED_FIELDS:
        if None in axes.get(name, ()):
            raise BadInput(
                f"model.{name} has null in its list. Give numbers, or null alone to derive it."
            )
