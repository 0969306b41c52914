"""The keys of a Hugging Face config.json, with errors that name the file and the key."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.inputs.config.typed import convert
from autotune.schema.errors import BadInput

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
    source: str
    values: dict[str, Any]

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A null counts as absent."""
        if self.values.get(key) is not None:
            return convert(f"{self.source}: {key}", self.values[key], kind)
        if default is REQUIRED:
            raise BadInput(f"{self.source} does not state {key}.")
        return default

    def first(self, keys: tuple[str, ...], kind: Any) -> Any:
        """For a setting that has several names."""
        return self.get(
            next((key for key in keys if self.values.get(key) is not None), keys[-1]), kind
        )

    def nullable(self, key: str, absent: int) -> int | None:
        """For the keys where transformers gives null and absence different meanings."""
        size: int | None = self.get(key, int, None) if key in self.values else absent
        return size

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, str, default)
        if name not in ACTIVATIONS:
            raise BadInput(
                f"{self.source}: {key}={name} is not supported. Supported: {', '.join(ACTIVATIONS)}."
            )
        return ACTIVATIONS[name]

    def with_defaults(self, **defaults: Any) -> "HubConfig":
        return replace(self, values=defaults | self.values)

    def unsupported(self, what: str) -> BadInput:
        return BadInput(
            f"model={self.source} is a {self.values['model_type']} with {what}, which cannot be priced."
        )
