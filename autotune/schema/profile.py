"""A profile is what transformers' own code showed of a model. It is stored as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

ModelKind = Literal["decoder", "encoder", "encoder_decoder", "vision", "diffusion"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    """One model, as the library that builds it showed it."""

    config: dict[str, Any]
    """The config.json that builds it."""
    architecture: str
    """The name of its class."""
    kind: ModelKind
    keys: dict[str, Any]
    """The flat `model.*` keys that were read from it."""

    def changed_keys(self, section: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of a `model` section's keys that are no longer as they were read."""
        return {key: section[key] for key, read in self.keys.items() if section[key] != read}


@lru_cache(maxsize=64)
def parse_profile(text: str) -> Profile:
    """Return the profile that `model.profile` holds."""
    return Profile(**json.loads(text))
