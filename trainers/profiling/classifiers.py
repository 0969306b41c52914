"""Count the parameters of the class that gives a model a head of labels."""

from collections.abc import Mapping
from typing import Any

import torch

from autotune.schema.profile import ClassifierRecord, ModelKind

from .building import build, class_names
from .layers import count_parameters, linears_of


def classifier_of(
    model: Any, config: Mapping[str, Any], kind: ModelKind
) -> ClassifierRecord | None:
    """Return the model as a classifier, or None if transformers has none for its type."""
    if kind == "diffusion":
        return None
    if kind != "vision":
        name = class_names("SEQUENCE_CLASSIFICATION").get(model.config.model_type)
        if name is None:
            return None
        try:
            with torch.device("meta"):
                model = build(config, name)
        except Exception:  # The model is still good for its other tasks.
            return None
    head = model.get_submodule(list(linears_of(model))[-1])
    return {
        "other_parameters": count_parameters(model) - count_parameters(head),
        "width": head.weight.shape[-1],
        "has_bias": head.bias is not None,
    }
