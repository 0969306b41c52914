"""Read the keys of a Hugging Face config.json, with errors that name the file and the key."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.inputs.config.typed import convert
from autotune.schema.errors import BadInput

# The value of `model.activation` for each name that transformers has.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
REQUIRED: Any = object()


@dataclass(frozen=True)
class HubConfig:
    """The contents of a config.json, and the `source` by which the user named it."""

    source: str
    values: dict[str, Any]

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Return the key's value as the type `kind`, or the default if it is absent or null."""
        if self.values.get(key) is not None:
            return convert(f"{self.source}: {key}", self.values[key], kind)
        if default is REQUIRED:
            raise BadInput(f"{self.source} does not state {key}.")
        return default

    def first_of(self, keys: tuple[str, ...], kind: Any) -> Any:
        """Return a required setting that goes by several keys, from the first that is stated."""
        stated = [key for key in keys if self.values.get(key) is not None]
        return self.get(stated[0] if stated else keys[-1], kind)

    def nullable(self, key: str, if_absent: int) -> int | None:
        """Return a size for which transformers gives null and absence different meanings."""
        if key not in self.values:
            return if_absent
        size: int | None = self.get(key, int, None)
        return size

    def activation(self, key: str, default: str) -> str:
        """Return the activation function that the key names, as `model.activation` spells it."""
        name = self.get(key, str, default)
        if name not in ACTIVATIONS:
            raise BadInput(
                f"{self.source}: {key}={name} is not supported. "
                f"Supported: {', '.join(ACTIVATIONS)}."
            )
        return ACTIVATIONS[name]

    def with_defaults(self, **defaults: Any) -> "HubConfig":
        """Return the config with these values for the keys that it lacks."""
        return replace(self, values=defaults | self.values)

    def unsupported(self, feature: str) -> BadInput:
        """Return the error for a feature of this model that no `model.*` key describes."""
        return BadInput(
            f"model={self.source} is a {self.values['model_type']} with {feature}, "
            "which cannot be estimated."
        )
