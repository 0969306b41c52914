"""The `model` section, with the sizes that follow from the others."""

import math
from itertools import product
from typing import Any

from autotune.inputs.config.typed import convert_fields, require_keys
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.model import Model
from autotune.schema.recipe import as_typed

DERIVED = ("kv_heads", "head_dim", "ffn_hidden")
MOST_MODELS = 1000


def build_models(section: dict[str, Any]) -> tuple[list[Model], list[str]]:
    """One for each legal mix of the fields that have a list of values, and notes on the other mixes."""
    axes = {name: values for name, values in section.items() if isinstance(values, list)}
    if not 0 < math.prod(map(len, axes.values())) <= MOST_MODELS:
        raise BadInput(
            f"The lists in {', '.join(f'model.{name}' for name in axes)} must give 1 to {MOST_MODELS:,} models."
        )
    for name in DERIVED:
        if None in axes.get(name, ()):
            raise BadInput(
                f"model.{name} has null in its list. Give numbers, or null alone to derive it."
            )
    models, errors = [], {}
    for values in product(*axes.values()):
        shape = dict(zip(axes, values, strict=True))
        try:
            models.append(build_model(section | shape))
        except BadInput as error:
            errors[" ".join(f"{name}={as_typed(value)}" for name, value in shape.items())] = error
    if not models:
        raise next(iter(errors.values()))
    return list(dict.fromkeys(models)), [
        f"Left out: {shape}. {error}" for shape, error in errors.items()
    ]


def build_model(section: dict[str, Any]) -> Model:
    has_dense_layers = not section.get("experts") or section.get("dense_layers")
    require_keys(
        "model",
        section,
        ["layers", "hidden", "heads", *(["ffn_hidden"] if has_dense_layers else []), "vocab"],
    )
    stated = {
        key: value for key, value in section.items() if value is not None or key not in DERIVED
    }
    values = convert_fields(Model, "model", stated)
    hidden, heads = values["hidden"], values["heads"]
    require_positive("model", hidden=hidden, heads=heads)
    if "head_dim" not in values and hidden % heads:
        raise BadInput(
            f"model.heads={heads} must divide model.hidden={hidden}, unless model.head_dim is set."
        )
    if not has_dense_layers:
        values["ffn_hidden"] = 0  # Hugging Face configs state one that no layer uses
    return Model(**{"kv_heads": heads, "head_dim": hidden // heads, **values})
