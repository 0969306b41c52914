"""The fitted coefficients of the time model, and the runs that each applies to.

A coefficient moves some quantities, on a log scale, for all the runs in a group. The groups nest,
so a framework or a kind of device with few runs stays near what all the others show.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping
from autotune.priors.columns import Column
from autotune.schema.cluster import Cluster
from autotune.schema.framework import Framework

# Every fit starts from these round figures, and never from an earlier fit, which saw every table.
PROFILE_STARTS = {
    "kernel_factor": 1.0,
    "traffic_factor": 1.0,
    "launch_us": 25.0,
    "network_factor": 1.0,
    "exposed_share": 0.5,
}
# Transformers' operators are torch's own. One costs the host 4 to 6 us (benchmark_host.py), and
# launching its kernel is assumed to add as much.
TRANSFORMERS_LAUNCH_US = 10.0
DEVICE_STARTS = {
    "sustained_share": 0.9,
    "sustained_low_precision_share": 0.9,
    "flash2_share": 1.0,
    "grouped_share": 0.8,
    "pcie_share": 0.8,
    "nic_share": 0.8,
}
# FlashAttention-2 was written for Ampere. On an H100 it has 333 TFLOP/s to FlashAttention-3's 602
# (Dao-AILab/flash-attention). The other two shares are assumed.
FLASH2_STARTS = {"Hopper": 0.55, "Blackwell": 0.4, "rocm": 0.7}
QUANTITIES = (*PROFILE_STARTS, *DEVICE_STARTS)

SUSTAINED = ("sustained_share", "sustained_low_precision_share")
LIMIT_SHARPNESS = 16
# For each kind of group: the quantities that a coefficient moves, and how far it is expected to be
# from 0, as a standard deviation.
SPREADS: dict[str, dict[tuple[str, ...], float]] = {
    "all": {
        SUSTAINED: 0.2,
        ("sustained_low_precision_share",): 0.1,
        ("grouped_share",): 0.25,
        ("pcie_share",): 0.4,
        ("nic_share",): 0.4,
        ("kernel_factor",): 0.07,
        ("traffic_factor",): 0.4,
        ("network_factor",): 0.2,
        ("exposed_share",): 1.0,
    },
    # The round figure for a launch is corrected only in the profiles that start from it.
    "unmeasured host": {("launch_us",): 0.4},
    "generation": {
        SUSTAINED: 0.08,
        ("sustained_low_precision_share",): 0.12,
        ("flash2_share",): 0.15,
    },
    "profile": {
        ("kernel_factor",): 0.07,
        ("traffic_factor",): 0.25,
        ("launch_us",): 0.3,
        ("network_factor",): 0.2,
        ("exposed_share",): 1.0,
    },
    # These take up what is peculiar to one table's cluster and release. They are never shipped.
    "table": {
        ("kernel_factor",): 0.06,
        ("traffic_factor",): 0.15,
        ("launch_us",): 0.25,
        ("network_factor",): 0.15,
        ("pcie_share",): 0.5,
        ("nic_share",): 0.4,
    },
}


class Group(NamedTuple):
    """The runs of one table, profile or generation of devices, or all the runs."""

    kind: str
    name: str


class Coefficient(NamedTuple):
    """An offset to some quantities, for the runs in a group."""

    group: Group
    quantities: tuple[str, ...]

    @property
    def spread(self) -> float:
        """How far it is expected to be from 0."""
        return SPREADS[self.group.kind][self.quantities]


ALL = Group("all", "")


def coefficients_of(groups: Iterable[Group]) -> list[Coefficient]:
    """Return every coefficient that these groups have."""
    return [Coefficient(group, names) for group in groups for names in SPREADS[group.kind]]


def quantity(name: str, start: Column, offset: Column) -> Column:
    """Return a quantity, given the sum of the coefficients that apply to it. No share passes 1."""
    if name == "exposed_share":
        return expit(logit(start) + offset)
    figure = start * np.exp(offset)
    if name in SUSTAINED:
        # These come close to 1, where a sharp limit would keep the fit from settling.
        return figure / (1 + figure**LIMIT_SHARPNESS) ** (1 / LIMIT_SHARPNESS)
    return np.minimum(1, figure) if name in DEVICE_STARTS else figure


def quantities_for(
    groups: Iterable[Group], values: Mapping[Coefficient, float], starts: Mapping[str, float]
) -> dict[str, float]:
    """Return the quantities that start at these figures, for a run that is in these groups."""
    offsets = dict.fromkeys(QUANTITIES, 0.0)
    for coefficient in coefficients_of([ALL, *groups]):
        for name in coefficient.quantities:
            offsets[name] += values.get(coefficient, 0)
    return {name: float(quantity(name, start, offsets[name])) for name, start in starts.items()}


def profile_starts(framework: Framework) -> dict[str, float]:
    """Return the overheads at which a fit starts for this profile."""
    if framework.model_code == "transformers":
        return PROFILE_STARTS | {"launch_us": TRANSFORMERS_LAUNCH_US}
    return PROFILE_STARTS


def device_starts(cluster: Cluster) -> dict[str, float]:
    """Return the shares at which a fit starts for this device."""
    return DEVICE_STARTS | {"flash2_share": FLASH2_STARTS.get(_generation(cluster), 1.0)}


def generation_group(cluster: Cluster) -> Group:
    """Return the group of the device's generation."""
    return Group("generation", _generation(cluster))


def _generation(cluster: Cluster) -> str:
    """Return the device's generation, which its formats tell."""
    if cluster.platform != "cuda":
        return cluster.platform
    if "mxfp8" in cluster.formats and cluster.topology != "pcie":
        return "Blackwell"
    if cluster.blockwise_fp8:
        return "Hopper"
    if "fp8" in cluster.formats:
        return "Ada and later cards"
    return "Ampere" if "bf16" in cluster.formats else "Volta and Turing"


def framework_groups(framework: Framework) -> list[Group]:
    """Return the groups that a run is in because of its framework."""
    groups = list(profile_groups(framework.name))
    if profile_starts(framework) == PROFILE_STARTS:
        groups.append(Group("unmeasured host", ""))
    return groups


@cache
def profile_groups(name: str) -> tuple[Group, ...]:
    """Return the groups of a profile and of those that it extends, if they have fitted lines.

    `generic` stands for any framework, so it has only what all the runs share.
    """
    if name == "generic":
        return ()
    stated = read_mapping(find_presets()["framework"][name].path)
    inherited = profile_groups(stated["extends"]) if "extends" in stated else ()
    return (*inherited, Group("profile", name)) if "launch_us" in stated else inherited
