"""Keep a `model` section's profile true of its sizes, when the user changes those."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from autotune.inputs.config.keys import Config
from autotune.inputs.config.reduced import reduced
from autotune.inputs.config.typed import convert, convert_fields
from autotune.inputs.huggingface.reader import read_section
from autotune.schema.errors import BadInput
from autotune.schema.model import Model
from autotune.schema.profile import RESIZABLE, Profile, parse_profile
from autotune.schema.profile_blocks import profiled_stack
from autotune.schema.recipe import as_typed

Section = dict[str, Any]


def with_current_profile(section: Section) -> Section:
    """Return the section, read again from its config.json if that must take changed sizes.

    A model that the flat keys describe goes on without its profile.
    """
    profile = _profile_of(section)
    if profile is None:
        return section
    stated = {
        key: value for key, value in section.items() if value is not None or key not in RESIZABLE
    }
    changed = profile.changed_keys(Model, convert_fields(Model, "model", stated))
    if not changed:
        return section
    others = {key: value for key, value in changed.items() if key not in RESIZABLE}
    if others and section.get("architecture"):
        key, value = next(iter(others.items()))
        raise BadInput(
            f"model.{key}={as_typed(value)} cannot be set for a {profile.architecture}. Edit its "
            f"config.json, or set one of these: {', '.join(RESIZABLE)}."
        )
    if others and profile.towers:  # The profile still describes those.
        return section
    if others or not _needs_its_config(section, profile):
        return section | {"profile": None}

    sizes = changed | _derived_sizes(section, profile.keys | changed, changed)
    resized = _read_again(section, profile, sizes=sizes)
    for key, size in changed.items():
        if resized.get(key) != size:
            raise BadInput(
                f"model.{key}={size} cannot be set for a {profile.architecture}, which has no "
                "such size or derives it from others. Edit its config.json."
            )
    return resized


def reduced_section(section: Section) -> Section:
    """Return the section of the same architecture, small enough to train on a laptop."""
    profile = _profile_of(section)
    if profile is None or not _needs_its_config(section, profile):
        return reduced(section)
    small = _read_again(section, profile, is_reduced=True)
    return small | {"name": f"{small['name']}-reduced"}


def with_new_profile(model: Model, earlier_profile: str) -> Model:
    """Return a resized flat model with a profile, if its config.json can take just those sizes."""
    profile = parse_profile(earlier_profile)
    sizes = profile.changed_keys(Model, vars(model))
    if profile.remote_source or not sizes.keys() <= set(RESIZABLE):
        return model
    with suppress(BadInput):  # The formulas also cover sizes that transformers refuses.
        read = read_section(model.name, profile.config, sizes=sizes)
        profiled = replace(model, profile=read["profile"])
        if profiled.profiled and not read["architecture"]:
            return profiled
    return model


def runs_transformers_code(config: Config) -> bool:
    """Return whether the config's framework runs the code that a profile is of."""
    return bool(config["framework"].get("model_code") == "transformers")


def _derived_sizes(section: Section, sizes: Section, changed: Section) -> Section:
    """Return the sizes that the section leaves to follow from those that have changed."""
    if changed.keys().isdisjoint({"hidden", "heads"}) or not sizes["heads"]:
        return {}
    derived = {"kv_heads": sizes["heads"], "head_dim": sizes["hidden"] // sizes["heads"]}
    return {key: size for key, size in derived.items() if section.get(key) is None}


def _needs_its_config(section: Section, profile: Profile) -> bool:
    """Return whether the model is more than the flat keys can resize."""
    return bool(section.get("architecture") or profile.towers or section.get("layer_pattern"))


def _read_again(section: Section, profile: Profile, **changes: Any) -> Section:
    name = section.get("name", Model.name)
    if profile.remote_source:
        raise BadInput(
            f"The sizes of {name} cannot be changed here, since code of its own reads its config. "
            "Edit its config.json."
        )
    return {"name": name, **read_section(name, profile.config, **changes)}


@cache
def _profile_type() -> TypeAdapter[Profile]:
    return TypeAdapter(Profile)


def _profile_of(section: Section) -> Profile | None:
    text = convert("model.profile", section.get("profile"), str | None)
    if text is None:
        if section.get("architecture"):
            raise BadInput(
                f"model.architecture={section['architecture']} is set by reading a config.json, "
                "together with model.profile. Name that file with model=."
            )
        return None
    try:
        _profile_type().validate_json(text)
        profile = parse_profile(text)
        profiled_stack(profile)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise BadInput(
            "model.profile is damaged. Name the model's config.json with model= to read it again."
        ) from error
    return profile
