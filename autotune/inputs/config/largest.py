"""With `max`, a request leaves its sequence length or micro-batch for a plan to choose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from autotune.inputs.config.axes import AUTO, as_list
from autotune.inputs.config.compose import Composed
from autotune.inputs.config.maximum import KEYS_WITH_MAX, MAX, SEQ_LEN_KEY, is_max
from autotune.inputs.config.typed import convert
from autotune.schema.errors import BadInput
from autotune.schema.request import Request

Settings = Mapping[str, Any]
"""Values by their dotted keys. A key with no dot replaces a whole section."""
STAND_IN_MULTIPLE = 1024  # A length that it divides suits most degrees of tp and cp.


@dataclass(frozen=True, kw_only=True)
class OpenRequest(Request):
    """This request has some valid size, which only stands in for the largest that fits."""

    key: str
    """The setting that is `max`."""
    with_settings: Callable[[Settings], Request] = field(compare=False, repr=False)
    """It returns the request as if these settings had been typed too, or raises BadInput."""
    has_own_batch: bool
    """Whether the user's settings or files state the global batch."""


def with_open_size(composed: Composed, assemble: Callable[[Composed], Request]) -> Request:
    """Return the request that `assemble` gives, with a stand-in for any `max`."""
    key = _open_key(composed)
    if key is None:
        return assemble(composed)
    config = composed.config
    stand_in = {key: _stand_in_seq_len(config["job"]) if key == SEQ_LEN_KEY else AUTO}
    with_settings = partial(_assembled, composed, assemble, stand_in)  # It can be pickled.
    request = with_settings({})
    if request.search.min_fit_probability == 0:
        raise BadInput(
            f"{key}={MAX} has no answer with search.min_fit_probability=0, at which any size "
            "counts as fitting. Leave that out, or give a chance such as 0.5."
        )
    values = {part.name: getattr(request, part.name) for part in fields(request)}
    values["notes"] = ()  # Those of the size that is chosen are the ones to show.
    has_own_batch = (
        config["job"]["global_batch"] != AUTO or "accumulation_steps" in config["baseline"]
    )
    return OpenRequest(**values, key=key, with_settings=with_settings, has_own_batch=has_own_batch)


def _assembled(
    composed: Composed,
    assemble: Callable[[Composed], Request],
    stand_in: Settings,
    settings: Settings,
) -> Request:
    return assemble(_changed(composed, {**stand_in, **settings}))


def _open_key(composed: Composed) -> str | None:
    """Return the one setting that is `max`, if there is one."""
    keys = []
    for key in KEYS_WITH_MAX:
        section, name = key.split(".")
        values = as_list(composed.config[section].get(name))
        if not any(map(is_max, values)):
            continue
        if len(values) > 1:
            raise BadInput(f"{key} has {MAX} in a list. Give {key}={MAX} alone, or only numbers.")
        keys.append(key)
    if len(keys) > 1:
        raise BadInput(
            f"{keys[0]}={MAX} and {keys[1]}={MAX} compete for the same memory. Give a number for "
            "one of them, or leave it out."
        )
    return keys[0] if keys else None


def _stand_in_seq_len(job: dict[str, Any]) -> int | str:
    """Return the default length, or a longer one if a prompt or images may not fit in that."""
    fixed_tokens: int = max(
        convert(f"job.{name}", job.get(name, 0), int) for name in ("prompt_len", "image_tokens")
    )
    if fixed_tokens < STAND_IN_MULTIPLE:
        return AUTO
    return (fixed_tokens // STAND_IN_MULTIPLE + 1) * STAND_IN_MULTIPLE


def _changed(composed: Composed, settings: Settings) -> Composed:
    config = dict(composed.config)
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config[section] = config[section] | {name: value} if name else value
    return replace(composed, config=config)
