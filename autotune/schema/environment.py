"""The environment variables that change a run's speed or memory.

A trial and its export must agree on them.
"""

import re
from collections.abc import Mapping

from autotune.schema.cluster import Platform

ALLOCATOR_VARIABLE = "PYTORCH_ALLOC_CONF"
ALLOCATOR_VARIABLES = (ALLOCATOR_VARIABLE, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
EXPANDABLE_SEGMENTS = "expandable_segments:True"
EXPANDABLE_SEGMENTS_KEY = "framework.expandable_segments"

# Of torch, the collective libraries and the network plug-ins beneath them.
TUNING_VARIABLE = re.compile(
    r"(?:PYTORCH|TORCH_NCCL|NCCL|RCCL|NVTE|FI|UCX)_|CUDA_DEVICE_MAX_CONNECTIONS$"
)
ONE_HOSTS_VARIABLES = ("NCCL_HOSTID", "NCCL_COMM_ID")
LOOPBACK_INTERFACES = ("lo", "lo0")


def tuning_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that tune torch and the network, except those for one host only."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if TUNING_VARIABLE.match(name)
        and name not in ONE_HOSTS_VARIABLES
        and value not in LOOPBACK_INTERFACES
    }


def has_allocator_settings(environment: Mapping[str, str]) -> bool:
    """Return whether the user has configured torch's allocator."""
    return any(environment.get(name) for name in ALLOCATOR_VARIABLES)


def states_expandable_segments(environment: Mapping[str, str]) -> bool | None:
    """Return whether the user's allocator settings turn expandable segments on, or None if none."""
    # Torch reads the first that is set, and tries the older names first.
    for name in (*ALLOCATOR_VARIABLES[1:], ALLOCATOR_VARIABLE):
        if settings := environment.get(name):
            return EXPANDABLE_SEGMENTS in settings.replace(" ", "").split(",")
    return None


def allocator_default(platform: Platform, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that turns expandable segments on, unless the user set the allocator."""
    if platform not in ("cuda", "rocm") or has_allocator_settings(environment):
        return {}
    return {ALLOCATOR_VARIABLE: EXPANDABLE_SEGMENTS}
