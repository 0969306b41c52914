"""List the config's sections and keys, and refuse any other."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from autotune.inputs.config.presets import Presets
from autotune.inputs.config.typed import unknown_key
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, suggest
from autotune.schema.framework import Framework
from autotune.schema.gate import GateSettings
from autotune.schema.job import Job
from autotune.schema.launcher import LauncherSettings
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe
from autotune.schema.request import PlanSettings, RaySettings, SearchSettings
from autotune.schema.trainer import TrainerSettings

Config = dict[str, Any]
"""A whole config as plain data, by section."""

SECTIONS = {
    "model": Model,
    "job": Job,
    "cluster": Cluster,
    "framework": Framework,
    "baseline": Recipe,
    "recipe": Recipe,
    "plan": PlanSettings,
    "search": SearchSettings,
    "trainer": TrainerSettings,
    "gate": GateSettings,
    "ray": RaySettings,
    "launcher": LauncherSettings,
}
# A size is typed with its unit, so its key has none.
KEYS = (
    "out",
    "baseline",
    "baseline.kept",
    "model.reduced",
    "cluster.nccl_tests",
    "cluster.only_pool",
    *(
        f"{name}.{field.name.removesuffix('_bytes')}"
        for name, kind in SECTIONS.items()
        for field in fields(kind)
    ),
)
POOL_PREFIX = "cluster.pools."
TRUST_KEY = "model.trust_remote_code"
TECHNIQUE_KEYS = ("recipe.technique", "baseline.technique")
KEYS_OF_LISTS = (
    "cluster.attention_packages",
    "cluster.driver_names",
    "cluster.formats",
    "cluster.nccl_tests",
    "framework.aliases",
    "job.lora_targets",
    "job.stated",
    "search.objective",
    "trainer.batch_flags",
)
WHAT_TAKES_LISTS = (
    "only recipe.* fields take lists, as do model.* in `autotune sweep`, "
    "and cluster=, cluster.devices=, job.* and a cluster's sizes and rates in `autotune plan`"
)
TIER_KEY = re.compile(r"cluster\.host_tiers\.(?P<tier>[^.]+)\.(?P<figure>capacity|gb_per_s)")
SIZE_FIGURES = ("memory", "host_memory", "disk")
# More of each of these is better hardware, so a plan can say where more stops helping.
FIGURE_KEYS = (
    *(f"cluster.{name}" for name in (*SIZE_FIGURES, "link_domain")),
    *(
        key
        for key in KEYS
        if key.startswith("cluster.") and key.endswith(("_tflops", "_gb_per_s", "_gbps_per_node"))
    ),
)


def is_figure(key: str) -> bool:
    """Return whether the key is a size or a rate of the hardware, which a plan can vary."""
    return key in FIGURE_KEYS or TIER_KEY.fullmatch(key) is not None


def is_comparable(key: str) -> bool:
    """Return whether a plan takes a list on this key as alternatives to set side by side."""
    is_of_the_job = key.startswith("job.") and key in KEYS
    return is_figure(key) or (is_of_the_job and key not in KEYS_OF_LISTS)


def check_sections(config: Config, presets: Presets) -> None:
    """Raise `BadInput` if a section is missing, or a section or a key is unknown."""
    for name, section in config.items():
        if name == "out":
            continue
        if name not in (*SECTIONS, "cases"):
            message = f"The config has no section called {name}. {suggest(name, SECTIONS)}"
            if name in presets:
                message += " A preset of recipe fields starts with the line `# @package recipe`."
            raise BadInput(message)
        if not isinstance(section, dict):
            raise BadInput(f"{name} must hold keys and their values, not {section}.")
        if name == "cases":  # Its keys are the user's own names.
            continue
        for key in section:
            if f"{name}.{key}" not in (
                *KEYS,
                "baseline.accumulation_steps",
                "baseline.where_legal",
            ):
                raise unknown_key(f"{name}.{key}", KEYS)
    for name in SECTIONS:
        if name not in config:
            raise BadInput(f"The chosen presets leave the config without a {name} section.")


def check_override(key: str, value: Any, presets: Presets) -> None:
    """Raise `BadInput` if the key is unknown, or no command takes this value for it."""
    if key.startswith(POOL_PREFIX):  # It is checked once the cluster's pools are known.
        return
    if is_comparable(key):
        return
    if key not in KEYS:
        raise unknown_key(key, [*KEYS, *presets])
    if key == "cluster.device":  # Alone, it would put one device's name on another's figures.
        raise BadInput(
            f"cluster.device cannot be overridden. Use cluster={value}, or a cluster's YAML file."
        )
    takes_a_list = key.startswith(("recipe.", "model.")) or key in KEYS_OF_LISTS
    if isinstance(value, list) and not takes_a_list:
        raise BadInput(
            f"{key} takes one value, not the list {','.join(map(str, value))}: "
            f"{WHAT_TAKES_LISTS}. Write a number without commas."
        )


def check_nothing_to_compare(values: Mapping[str, Any]) -> None:
    """Raise `BadInput` if a key has a list that only a plan can compare."""
    for key, value in values.items():
        if not isinstance(value, list):
            continue
        listed = ",".join(map(str, value))
        if is_comparable(key):
            raise BadInput(
                f"{key} takes one value here, not the list {listed}. "
                "Compare them with `autotune plan`, and then give the one that you choose."
            )
        if key.startswith(POOL_PREFIX) and is_figure(f"cluster.{key.rpartition('.')[2]}"):
            raise BadInput(f"{key} takes one value, not the list {listed}. Plan with each in turn.")
