"""Read the `model` section, and derive the sizes that it leaves out."""

import math
from itertools import product
from typing import Any

from autotune.inputs.config.typed import convert_fields, require_keys
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.model import Model
from autotune.schema.recipe import as_typed

# Null in one of these means that it follows from the other fields.
DERIVED_FIELDS = ("kv_heads", "head_dim", "ffn_hidden")
MAX_MODELS = 1000


def build_models(section: dict[str, Any]) -> tuple[list[Model], list[str]]:
    """Return a model for each legal combination of the listed values, and notes on the others."""
    axes = {name: section[name] for name in listed_fields(section)}
    _check_axes(axes)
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


def build_model(section: dict[str, Any]) -> Model:
    """Return the model of a section that has one value for each field."""
    has_dense_layers = not section.get("experts") or section.get("dense_layers")
    required = ["layers", "hidden", "heads", "ffn_hidden", "vocab"]
    if not has_dense_layers:
        required.remove("ffn_hidden")
    require_keys("model", section, required)

    stated = {
        name: value
        for name, value in section.items()
        if value is not None or name not in DERIVED_FIELDS
    }
    values = convert_fields(Model, "model", stated)
    hidden = values["hidden"]
    heads = values["heads"]
    require_positive("model", hidden=hidden, heads=heads)
    if "head_dim" not in values and hidden % heads:
        raise BadInput(
            f"model.heads={heads} must divide model.hidden={hidden}, unless model.head_dim is set."
        )
    values.setdefault("kv_heads", heads)
    values.setdefault("head_dim", hidden // heads)
    if not has_dense_layers:
        values["ffn_hidden"] = 0  # Hugging Face configs state one that no layer uses
    return Model(**values)


def _check_axes(axes: dict[str, list[Any]]) -> None:
    if not 0 < math.prod(map(len, axes.values())) <= MAX_MODELS:
        keys = ", ".join(f"model.{name}" for name in axes)
        raise BadInput(f"The lists in {keys} must give 1 to {MAX_MODELS:,} models.")
    for name in DERIVED_FIELDS:
        if None in axes.get(name, ()):
            raise BadInput(
                f"model.{name} has null in its list. Give numbers, or null alone to derive it."
            )
