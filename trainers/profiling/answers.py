"""Turn a request for a config.json into its `model` section, or into the reason for a refusal."""

from collections.abc import Mapping
from typing import Any

from autotune.schema.errors import BadInput

from .describe import describe, one_line
from .resizing import reduced, resized


def answer(
    config: Mapping[str, Any],
    remote_source: str | None = None,
    sizes: Mapping[str, int] | None = None,
    is_reduced: bool = False,
) -> dict[str, Any]:
    """Return `{"section": ...}` for the config with these changes, or `{"refusal": ...}`."""
    try:
        if is_reduced:
            config = reduced(config)
        if sizes:
            config = resized(config, sizes)
        return {"section": describe(config, remote_source, is_resized=is_reduced or bool(sizes))}
    except BadInput as error:
        return {"refusal": str(error)}
    except Exception as error:  # A config that makes no sense can fail anywhere in its library.
        return {"refusal": f"building it failed with {one_line(error)}"}
