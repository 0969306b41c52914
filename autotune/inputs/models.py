"""The `model` section, with the sizes that follow from the others."""

from typing import Any

from autotune.inputs.typed import convert_fields, require_keys
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.model import Model

DERIVED = ("kv_heads", "head_dim", "ffn_hidden")


def build_model(section: dict[str, Any]) -> Model:
    has_dense_layers = not section.get("experts") or section.get("dense_layers")
    require_keys(
        "model", section, ["layers", "hidden", "heads", *(["ffn_hidden"] if has_dense_layers else []), "vocab"]
    )
    stated = {key: value for key, value in section.items() if value is not None or key not in DERIVED}
    values = convert_fields(Model, "model", stated)
    hidden, heads = values["hidden"], values["heads"]
    require_positive("model", hidden=hidden, heads=heads)
    if "head_dim" not in values and hidden % heads:
        raise BadInput(f"model.heads={heads} must divide model.hidden={hidden}, unless model.head_dim is set.")
    if not has_dense_layers:
        values["ffn_hidden"] = 0  # Hugging Face configs state one that no layer uses
    return Model(**{"kv_heads": heads, "head_dim": hidden // heads, **values})
