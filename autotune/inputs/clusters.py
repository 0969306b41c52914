"""The `cluster` section, completed from the catalogue and from this machine."""

from typing import Any

from autotune.inputs import machine
from autotune.inputs.files import read_mapping
from autotune.inputs.presets import Presets
from autotune.inputs.typed import build, convert, exact_size, parse_bytes, require_keys
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.units import format_bytes


def build_cluster(section: dict[str, Any], presets: Presets, *, here: bool) -> tuple[Cluster, list[str]]:
    """`here` says that trials will run on this machine. Returns notes for the user too."""
    stated = {key: value for key, value in section.items() if value is not None}
    require_keys("cluster", stated, ["device"])
    device = convert("cluster.device", stated.pop("device"), str).lower()
    known = _this_machine(presets) if device == "local" else _catalogue(device, presets)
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

    on_cpu, notes = values["platform"] == "cpu", []
    host_share_bytes = machine.cpu_memory_per_rank_bytes(devices)
    if on_cpu:
        values.setdefault("formats", ["fp32", "bf16"] if machine.cpu_has_bf16() else ["fp32"])
        values.setdefault("memory", exact_size(host_share_bytes))
    require_keys("cluster", values, ["memory"])
    values.setdefault("formats", ["fp32", "bf16"])
    for key in ("host_memory", "disk"):
        if key in values:
            values[f"{key}_bytes"] = parse_bytes(f"cluster.{key}", values.pop(key))
    memory = values.pop("memory")
    memory_bytes = parse_bytes("cluster.memory", memory)
    if on_cpu and here and memory_bytes > host_share_bytes:
        memory_bytes = host_share_bytes
        notes.append(
            f"cluster.memory={memory} is more than this machine can give each of {devices} CPU ranks. "
            f"The limit is {format_bytes(memory_bytes)}."
        )
    return build(Cluster, "cluster", {**values, "memory_bytes": memory_bytes}), notes


def _catalogue(device: str, presets: Presets) -> dict[str, Any]:
    preset = presets["cluster"].get(device)
    entry = read_mapping(preset.path) if preset else {}
    return {key: value for key, value in entry.items() if key != "defaults"}


def _this_machine(presets: Presets) -> dict[str, Any]:
    gpus = machine.gpus()
    if not gpus:
        return _catalogue("cpu", presets)
    if len({gpu.name for gpu in gpus}) > 1:
        raise BadInput(
            f"cluster=local found GPUs of several kinds: {', '.join(gpu.name for gpu in gpus)}. "
            "Choose one kind with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES."
        )
    return {
        "formats": gpus[0].formats,
        "blockwise_fp8": gpus[0].is_hopper,
        **_catalogue(gpus[0].device, presets),
        "device": gpus[0].device,
        "platform": gpus[0].platform,
        "devices": len(gpus),
        "devices_per_node": len(gpus),
        "memory": exact_size(min(gpu.memory_bytes for gpu in gpus)),
        "host_memory": exact_size(machine.host_memory_bytes()),
    }
