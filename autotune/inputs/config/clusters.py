"""The `cluster` section, completed from the catalogue and from this machine."""

from dataclasses import asdict
from typing import Any

from autotune.inputs.config.cluster_checks import SHARES
from autotune.inputs.config.presets import Presets, preset_called
from autotune.inputs.config.spelling import from_percent, respelled
from autotune.inputs.config.typed import build, convert, exact_size, parse_bytes, require_keys
from autotune.inputs.files import read_mapping, user_path
from autotune.inputs.machine import host
from autotune.inputs.machine.host import Node
from autotune.schema.cluster import Cluster, HostTier
from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.units import format_bytes


def build_cluster(
    section: dict[str, Any],
    presets: Presets,
    *,
    here: bool,
    trainer: str = "full",
    node: Node | None = None,
) -> tuple[Cluster, list[str]]:
    """`here` says that trials of that `trainer` will run on this machine. Returns notes for the user too.

    `node` is what cluster=local stands for, if not this machine.
    """
    stated = {key: value for key, value in section.items() if value is not None}
    require_keys("cluster", stated, ["device"])
    device = convert("cluster.device", stated.pop("device"), str).lower()
    device = preset_called(device, presets["cluster"]) or device
    known = (
        _of_node(node or host.this_node(), presets)
        if device == "local"
        else _catalogue(device, presets)
    )
    values = {"device": device, **known, **stated}
    if missing := [f"cluster.{key}" for key in ("platform", "devices") if key not in values]:
        raise BadInput(
            f"cluster.device={device} is not in the catalogue, so {' and '.join(missing)} must be set. "
            + suggest(device, presets["cluster"])
        )
    devices = convert("cluster.devices", values["devices"], int)
    require_positive("cluster", devices=devices)
    values.setdefault("devices_per_node", devices)
    if isinstance(values.get("formats"), str):
        values["formats"] = [values["formats"]]

    on_cpu, notes = respelled("cluster.platform", values["platform"]) == "cpu", []
    one_rank = trainer == "slice" or (trainer == "auto" and devices > host.cpu_ranks_with_memory(0))
    host_share_bytes = host.cpu_memory_per_rank_bytes(1 if one_rank else devices)
    if on_cpu:
        values.setdefault("formats", ["fp32", "bf16"] if host.cpu_has_bf16() else ["fp32"])
        values.setdefault("memory", exact_size(host.cpu_memory_per_rank_bytes(devices)))
    require_keys("cluster", values, ["memory"])
    values.setdefault("formats", ["fp32", "bf16"])
    for key in ("host_memory", "disk"):
        if key in values:
            values[f"{key}_bytes"] = parse_bytes(f"cluster.{key}", values.pop(key))
    memory = values.pop("memory")
    memory_bytes = parse_bytes("cluster.memory", memory)
    if on_cpu and here and memory_bytes > host_share_bytes:
        memory_bytes = host_share_bytes
        ranks = "a slice" if one_rank else f"each of {devices} CPU ranks"
        notes.append(
            f"cluster.memory={memory} is more than this machine can give {ranks}. "
            f"The limit is {format_bytes(memory_bytes)}."
        )
    if on_cpu and here:
        values.setdefault(
            "host_memory_bytes", host.cpu_memory_to_offload_to_bytes(devices, memory_bytes)
        )
    if "disk_path" in values:
        values["disk_path"] = str(user_path(str(values["disk_path"])).absolute())
    for key in SHARES:
        if key in values:
            values[key] = from_percent(values[key])
    values["host_tiers"] = _host_tiers(values.get("host_tiers", {}))
    return build(Cluster, "cluster", {**values, "memory_bytes": memory_bytes}), notes


def is_local(section: dict[str, Any]) -> bool:
    return str(section.get("device")).lower() == "local"


def stated_keys(section: dict[str, Any], cluster: Cluster, presets: Presets) -> set[str]:
    """The keys that the section or the catalogue has for this device. One that says null counts, but for formats."""
    values = _catalogue(cluster.device, presets)
    keys = {*values, *section}
    return keys if values.get("formats") or section.get("formats") else keys - {"formats"}


def cluster_section(cluster: Cluster) -> dict[str, Any]:
    """What `build_cluster` reads back to the same cluster."""
    section = {
        key.removesuffix("_bytes"): exact_size(value) if value and key.endswith("_bytes") else value
        for key, value in asdict(cluster).items()
    }
    tiers = {
        tier.name: {"capacity": exact_size(tier.capacity_bytes), "gb_per_s": tier.gb_per_s}
        for tier in cluster.host_tiers
    }
    return section | {"host_tiers": tiers}


def _host_tiers(given: Any) -> list[HostTier]:
    if not isinstance(given, dict) or not all(
        isinstance(tier, dict) and tier.keys() == {"capacity", "gb_per_s"}
        for tier in given.values()
    ):
        raise BadInput(
            "cluster.host_tiers must give each tier's capacity and gb_per_s under its name, such as "
            "{cxl: {capacity: 512GiB, gb_per_s: 30}}."
        )
    return [
        HostTier(
            name=str(name),
            capacity_bytes=parse_bytes(f"cluster.host_tiers.{name}.capacity", tier["capacity"]),
            gb_per_s=convert(f"cluster.host_tiers.{name}.gb_per_s", tier["gb_per_s"], float),
        )
        for name, tier in given.items()
    ]


def _catalogue(device: str, presets: Presets) -> dict[str, Any]:
    preset = presets["cluster"].get(device)
    entry = read_mapping(preset.path) if preset else {}
    return {key: value for key, value in entry.items() if key != "defaults"}


def _of_node(node: Node, presets: Presets) -> dict[str, Any]:
    gpus = node.gpus
    if not gpus:
        return _catalogue("cpu", presets)
    if len({gpu.device for gpu in gpus}) > 1:
        raise BadInput(
            f"cluster=local found GPUs of several kinds: {', '.join(gpu.device for gpu in gpus)}. "
            "Choose one kind with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES."
        )
    entry = _catalogue(gpus[0].device, presets)
    # The catalogue says what the hardware has. This build of torch may have kernels for less.
    formats = [name for name in entry.get("formats", gpus[0].formats) if name in gpus[0].formats]
    return {
        **entry,
        "formats": formats,
        "blockwise_fp8": gpus[0].has_blockwise_fp8,
        "device": gpus[0].device,
        "platform": gpus[0].platform,
        "devices": len(gpus),
        "devices_per_node": len(gpus),
        "memory": exact_size(min(gpu.memory_bytes for gpu in gpus)),
        "host_memory": exact_size(node.host_memory_bytes),
    }
