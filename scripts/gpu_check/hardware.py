"""This module finds the device to check, and reads presets without Hydra or pydantic."""

import re
import sys
from pathlib import Path
from typing import Any

import yaml

from autotune.inputs.machine.gpu_drivers import driver_gpus
from autotune.inputs.machine.gpus import Gpu
from autotune.inputs.machine.host import attention_packages, host_memory_bytes
from autotune.inputs.machine.torch_builds import why_unusable
from autotune.inputs.machine.torch_probe import TorchReport, ask_torch
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.model import Model
from autotune.schema.units import MIB
from gpu_check import ROOT

OLDEST_TORCH = (2, 11)
REHEARSAL_MEMORY_BYTES = 128 * MIB


def probe_torch() -> TorchReport:
    """Ask torch, in a process of its own, what it is and which GPUs it sees."""
    torch = ask_torch([sys.executable, "-P", str(ROOT / "trainers" / "probe.py")])
    release = tuple(int(number) for number in re.findall(r"\d+", torch.version)[:2])
    if release < OLDEST_TORCH:
        major, minor = OLDEST_TORCH
        raise BadInput(f"This is {torch.label}. Install torch {major}.{minor} or later.")
    return torch


def first_gpu(torch: TorchReport) -> Gpu:
    """Return the first GPU that torch can use, or raise BadInput with the reason for none."""
    if torch.uses_gpus:
        return Gpu(**torch.gpus[0])
    known_to_the_driver = driver_gpus()
    if known_to_the_driver:
        raise BadInput(why_unusable(known_to_the_driver, torch))
    raise BadInput(
        f"{torch.label} sees no GPU that it can use. To rehearse without one, add --cpu."
    )


def gpu_cluster(gpu: Gpu) -> Cluster:
    """Return a cluster of this one GPU, with the catalogue's rates if it has them."""
    entry = _preset("cluster", gpu.device) if is_in_catalogue(gpu.device) else {}
    found: dict[str, Any] = {
        "device": gpu.device,
        "driver_names": tuple(entry.get("driver_names", ())),
        "platform": gpu.platform,
        "devices": 1,
        "devices_per_node": 1,
        "memory_bytes": gpu.memory_bytes,
        "host_memory_bytes": host_memory_bytes(),
        "formats": tuple(name for name in entry.get("formats", gpu.formats) if name in gpu.formats),
        "blockwise_fp8": gpu.has_blockwise_fp8,
        "compute_capability": gpu.compute_capability,
        "attention_packages": attention_packages(),
    }
    rates = {key: value for key, value in entry.items() if key not in ("memory", "host_memory")}
    return Cluster(**rates | found)


def rehearsal_cluster() -> Cluster:
    """Return a cluster of one CPU core, with so little memory that an OOM is cheap."""
    return Cluster(
        device="cpu",
        platform="cpu",
        devices=1,
        devices_per_node=1,
        memory_bytes=REHEARSAL_MEMORY_BYTES,
    )


def is_in_catalogue(device: str) -> bool:
    """Return whether conf/cluster has a preset for the device."""
    return _preset_path("cluster", device).exists()


def model_preset(name: str, **changes: int) -> Model:
    """Return a model of conf/model, with the given changes to its shape."""
    values: dict[str, Any] = _preset("model", name) | changes
    heads = values["heads"]
    derived: dict[str, Any] = {
        "kv_heads": heads,
        "head_dim": values["hidden"] // heads,
        "ffn_hidden": 0,
    }
    return Model(**derived | values)


def framework_preset(name: str) -> Framework:
    """Return a profile of conf/framework."""
    values = _preset("framework", name)
    values["aliases"] = tuple(values.get("aliases", ()))
    values["choices"] = {
        field: tuple(choices) for field, choices in values.get("choices", {}).items()
    }
    return Framework(**values)


def _preset_path(group: str, name: str) -> Path:
    return ROOT / "conf" / group / f"{name}.yaml"


def _preset(group: str, name: str) -> dict[str, Any]:
    values: dict[str, Any] = yaml.safe_load(_preset_path(group, name).read_text(encoding="utf-8"))
    return values
