"""Split a plan's lists on `job` keys and on a cluster's figures into requests that compare."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import product
from math import prod
from typing import Any

from autotune.inputs.config.keys import is_comparable, is_figure
from autotune.inputs.config.overrides import Overrides
from autotune.schema.errors import BadInput
from autotune.schema.recipe import as_typed
from autotune.schema.request import Request

MOST_MIXES = 32
MOST_PLANS = 256
# The cost model reads a measured rate in place of each of these rated ones.
MEASURED_RATES = {
    "cluster.link_gb_per_s": "link_busbw_gb_per_s",
    "cluster.nic_gbps_per_node": "nic_busbw_gb_per_s",
}

Load = Callable[[Overrides], list[Request]]
Mix = tuple[tuple[str, Any], ...]
"""One value from each list, with its key."""


@dataclass(frozen=True, kw_only=True)
class RefusedRequest(Request):
    """This stands for a mix of values that has no plan. Its problem is that of another mix."""

    reason: str


@dataclass(frozen=True, kw_only=True)
class ReferenceRequest(Request):
    """This holds a cluster with its own figures, in place of the listed ones. It gets no plan."""


def compared_requests(overrides: Overrides, load: Load) -> list[Request]:
    """Return what `load` gives for each mix of the listed values.

    A mix that is not valid gives a `RefusedRequest`. Raise BadInput if none is valid.
    """
    lists = _lists_in(overrides)
    single = {key: values[0] for key, values in lists.items() if len(values) == 1}
    overrides = replace(overrides, values=overrides.values | single)
    lists = {key: values for key, values in lists.items() if key not in single}
    if not lists:
        return load(overrides)

    mixes = _mixes_of(lists)
    loaded: dict[Mix, list[Request]] = {}
    errors: dict[Mix, BadInput] = {}
    for mix in mixes:
        try:
            loaded[mix] = load(_with_mix(overrides, mix))
        except BadInput as error:
            errors[mix] = error
            continue
        _check_size(len(mixes), clusters=len(loaded[mix]))
        _check_figures_count(loaded[mix], lists)
    if not loaded:
        raise errors[mixes[0]]

    valid_mix, valid = next(iter(loaded.items()))
    requests: list[Request] = []
    for mix in mixes:
        if mix in loaded:
            requests += [_with_notes_on_mix(request, loaded) for request in loaded[mix]]
        else:
            requests += [refused(request, mix, str(errors[mix])) for request in valid]
    return requests + _references(overrides, valid_mix, load)


def refused(like: Request, mix: Mix, reason: str) -> RefusedRequest:
    """Return the request that keeps a mix's place in a comparison, on the cluster of `like`."""
    return replace(RefusedRequest(**_fields_of(like), reason=reason), compared=mix, notes=())


def typed_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return compared settings as the words that a user types."""
    return [f"{key}={typed_value(key, value)}" for key, value in settings.items()]


def typed_value(key: str, value: Any) -> str:
    """Return a compared value as a user types it."""
    return "full" if (key, value) == ("job.adapter", "none") else as_typed(value)


def _lists_in(overrides: Overrides) -> dict[str, list[Any]]:
    """Return each list to compare, without its repeats."""
    lists = {}
    for key, values in overrides.values.items():
        if not is_comparable(key) or not isinstance(values, list):
            continue
        if not values:
            raise BadInput(f"{key} has no values. Give one, or several to compare.")
        if any(isinstance(value, list | dict) for value in values):
            raise BadInput(f"{key}={values} must be a list of plain values, such as [a,b].")
        lists[key] = list(dict.fromkeys(values))
    return lists


def _mixes_of(lists: Mapping[str, Sequence[Any]]) -> list[Mix]:
    count = prod(map(len, lists.values()))
    if count > MOST_MIXES:
        sizes = " x ".join(f"{len(values):,} of {key}" for key, values in lists.items())
        raise BadInput(
            f"The lists give {count:,} combinations ({sizes}), and a plan compares at most "
            f"{MOST_MIXES}. List fewer values, or compare one key at a time."
        )
    return [tuple(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _with_mix(overrides: Overrides, mix: Mix) -> Overrides:
    return replace(overrides, values=overrides.values | dict(mix), compared=dict(mix))


def _check_size(mixes: int, *, clusters: int) -> None:
    if mixes * clusters > MOST_PLANS:
        raise BadInput(
            f"{mixes} combinations on {clusters} clusters are {mixes * clusters:,} plans, and the "
            f"limit is {MOST_PLANS}. List fewer values or fewer clusters."
        )


def _check_figures_count(requests: Sequence[Request], lists: Mapping[str, Any]) -> None:
    """Raise BadInput if a listed figure would not reach the cost model."""
    for (key, measured), request in product(MEASURED_RATES.items(), requests):
        cluster = request.problem.cluster
        if key in lists and any(getattr(part, measured) for part in cluster.kinds):
            raise BadInput(
                f"{key} changes nothing on {cluster.label}, whose measured cluster.{measured} "
                f"takes its place. List values of cluster.{measured} instead."
            )


def _with_notes_on_mix(request: Request, loaded: Mapping[Mix, Sequence[Request]]) -> Request:
    """Return the request with each note that holds for only some mixes saying for which."""
    notes = []
    for note in request.notes:
        holders = [mix for mix, others in loaded.items() if any(note in r.notes for r in others)]
        shared = [setting for setting in holders[0] if all(setting in mix for mix in holders)]
        settings = " ".join(typed_settings(dict(shared)))
        if len(holders) < len(loaded) and settings not in note:
            notes.append(f"With {settings}: {note}")
        else:
            notes.append(note)
    return replace(request, notes=tuple(notes))


def _references(overrides: Overrides, valid_mix: Mix, load: Load) -> list[Request]:
    """Return each cluster as it is without the listed figures, if any figure is listed."""
    figures = [key for key, _ in valid_mix if is_figure(key)]
    if not figures:
        return []
    values = overrides.values | dict(valid_mix)
    own = {key: value for key, value in values.items() if key not in figures}
    with suppress(BadInput):  # A cluster that cannot do without the figure has none of its own.
        requests = load(replace(overrides, values=own))
        return [ReferenceRequest(**_fields_of(request)) for request in requests]
    return []


def _fields_of(request: Request) -> dict[str, Any]:
    return {field.name: getattr(request, field.name) for field in fields(Request)}
