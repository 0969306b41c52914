"""Read the `cluster` section, and complete it from the catalogue of devices or this machine."""

from dataclasses import replace
from typing import Any

from autotune.inputs.config.cluster_checks import SHARE_KEYS, is_generated
from autotune.inputs.config.cluster_names import cluster_called, cluster_suggestion
from autotune.inputs.config.measured_links import impossible_busbw_notes, with_measured_links
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.spelling import from_percent, standard_spelling
from autotune.inputs.config.typed import build, convert, require_keys
from autotune.inputs.files import absolute_path, read_mapping
from autotune.inputs.machine import host
from autotune.inputs.machine.host import Node
from autotune.inputs.sizes import format_exact_bytes, parse_bytes
from autotune.schema.cluster import POOL_LINK_FIELDS, Cluster, HostTier
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.trainer import TrainerSettings
from autotune.schema.units import format_bytes


def build_cluster(
    section: dict[str, Any],
    presets: Presets,
    *,
    here: bool,
    trainer: TrainerSettings | None = None,
    node: Node | None = None,
) -> tuple[Cluster, list[str]]:
    """Return the cluster, and notes for the user.

    With `here`, the trials of `trainer` will run on this machine, so CPU ranks get no more memory
    than it has. `node` is what cluster=local stands for, if that is not this machine.
    """
    values = _with_defaults(section, presets, node)
    stated_memory = values["memory"]
    logs = values.pop("nccl_tests", [])
    values = _parse_values(values)
    notes: list[str] = []
    if here and _is_cpu(values):
        values, notes = _fit_to_this_machine(values, stated_memory, trainer)
    cluster = build(Cluster, "cluster", values)
    paths = [str(log) for log in (logs if isinstance(logs, list) else [logs])]
    cluster, link_notes = with_measured_links(cluster, paths)
    return cluster, [*notes, *link_notes, *impossible_busbw_notes(cluster)]


def cluster_section(cluster: Cluster) -> dict[str, Any]:
    """Return the section that `build_cluster` reads back to the same cluster."""
    if cluster.pools:
        own = {key: getattr(cluster, key) for key in ("name", *POOL_LINK_FIELDS)}
        pools = {pool.name: cluster_section(replace(pool, name=None)) for pool in cluster.pools}
        return own | cluster.slowdowns | {"pools": pools}
    section = {}
    for field, value in cluster.to_json().items():
        is_size = field.endswith("_bytes") and bool(value)
        section[field.removesuffix("_bytes")] = format_exact_bytes(value) if is_size else value
    section["host_tiers"] = {
        tier.name: {"capacity": format_exact_bytes(tier.capacity_bytes), "gb_per_s": tier.gb_per_s}
        for tier in cluster.host_tiers
    }
    return section


def is_local(section: dict[str, Any]) -> bool:
    """Return whether the section is that of cluster=local."""
    return str(section.get("device")).lower() == "local"


def stated_keys(section: dict[str, Any], cluster: Cluster, presets: Presets) -> set[str]:
    """Return the keys that the section, or the catalogue's entry for its device, states.

    A key that is null counts as stated, except for `formats`.
    """
    entry = _catalogue_entry(cluster.device, presets)
    keys = {*entry, *section}
    if not entry.get("formats") and not section.get("formats"):
        keys.discard("formats")
    return keys


def _with_defaults(section: dict[str, Any], presets: Presets, node: Node | None) -> dict[str, Any]:
    """Return the section with what it leaves out filled in. Sizes still have their units."""
    stated = {key: value for key, value in section.items() if value is not None}
    require_keys("cluster", stated, ["device"])
    device = convert("cluster.device", stated.pop("device"), str).lower()
    if not is_generated(section):  # A stored sweep keeps the name that it knew its device by.
        device = cluster_called(device, presets) or device
    if device == "local":
        known = _node_section(node or host.this_node(), presets)
    else:
        known = _catalogue_entry(device, presets)
    values = {"device": device, **known, **stated}

    missing = [f"cluster.{key}" for key in ("platform", "devices") if key not in values]
    if missing:
        raise BadInput(
            f"cluster.device={device} is not in the catalogue, so {' and '.join(missing)} "
            f"must be set. {cluster_suggestion(device, presets)}"
        )
    devices = convert("cluster.devices", values["devices"], int)
    require_positive("cluster", devices=devices)
    values["devices"] = devices
    values.setdefault("devices_per_node", devices)
    if _is_cpu(values):
        values.setdefault("formats", ["fp32", "bf16"] if host.cpu_has_bf16() else ["fp32"])
        values.setdefault("memory", format_exact_bytes(host.cpu_memory_per_rank_bytes(devices)))
    require_keys("cluster", values, ["memory"])
    values.setdefault("formats", ["fp32", "bf16"])
    return values


def _is_cpu(section: dict[str, Any]) -> bool:
    return bool(standard_spelling("cluster.platform", section["platform"]) == "cpu")


def _parse_values(section: dict[str, Any]) -> dict[str, Any]:
    """Return the section as a `Cluster`'s fields, with its sizes, shares and paths parsed."""
    values = dict(section)
    for key in ("formats", "attention_packages"):
        if isinstance(values.get(key), str):
            values[key] = [values[key]]
    for key in ("host_memory", "disk", "memory"):
        if key in values:
            values[f"{key}_bytes"] = parse_bytes(f"cluster.{key}", values.pop(key))
    if "disk_path" in values:
        values["disk_path"] = absolute_path(str(values["disk_path"]))
    for key in SHARE_KEYS:
        if key in values:
            values[key] = from_percent(values[key])
    values["host_tiers"] = _host_tiers(values.get("host_tiers", {}))
    return values


def _host_tiers(given: Any) -> list[HostTier]:
    is_well_formed = isinstance(given, dict) and all(
        isinstance(tier, dict) and tier.keys() == {"capacity", "gb_per_s"}
        for tier in given.values()
    )
    if not is_well_formed:
        raise BadInput(
            "cluster.host_tiers must give each tier's capacity and gb_per_s under its name, "
            "such as {cxl: {capacity: 512GiB, gb_per_s: 30}}."
        )
    return [
        HostTier(
            name=str(name),
            capacity_bytes=parse_bytes(f"cluster.host_tiers.{name}.capacity", tier["capacity"]),
            gb_per_s=convert(f"cluster.host_tiers.{name}.gb_per_s", tier["gb_per_s"], float),
        )
        for name, tier in given.items()
    ]


def _fit_to_this_machine(
    values: dict[str, Any], stated_memory: str, trainer: TrainerSettings | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the fields of a CPU cluster with no more memory than this machine has, and notes."""
    ranks = values["devices"]
    if trainer and _runs_only_slices(trainer, ranks):
        limit_bytes = host.cpu_memory_per_rank_bytes(1)
        recipient = "a slice"
    else:
        limit_bytes = host.cpu_memory_per_rank_bytes(ranks)
        recipient = f"each of {ranks} CPU ranks"

    notes = []
    if values["memory_bytes"] > limit_bytes:
        notes.append(
            f"cluster.memory={stated_memory} is more than this machine can give {recipient}. "
            f"The limit is {format_bytes(limit_bytes)}."
        )
    memory_bytes = min(values["memory_bytes"], limit_bytes)
    limited = values | {"memory_bytes": memory_bytes}
    limited.setdefault("host_memory_bytes", host.cpu_offload_capacity_bytes(ranks, memory_bytes))
    return limited, notes


def _runs_only_slices(trainer: TrainerSettings, ranks: int) -> bool:
    """Return whether a trial here is one process, which has the machine to itself."""
    if not trainer.capabilities.runs_whole_job:
        return True
    return trainer.capabilities.falls_back_to_proxies and ranks > host.cpu_ranks_with_memory(0)


def _catalogue_entry(device: str, presets: Presets) -> dict[str, Any]:
    """Return the keys of the device's preset, or none if it has no preset.

    A cloud instance's preset names its device, and has those of its keys that it does not state.
    """
    own = _preset_keys(device, presets)
    named_device = str(own.get("device", device))
    return own if named_device == device else _preset_keys(named_device, presets) | own


def _preset_keys(name: str, presets: Presets) -> dict[str, Any]:
    preset = presets["cluster"].get(name)
    if preset is None:
        return {}
    return {key: value for key, value in read_mapping(preset.path).items() if key != "defaults"}


def _node_section(node: Node, presets: Presets) -> dict[str, Any]:
    """Return the `cluster` section that describes one machine."""
    if not node.gpus:
        return _catalogue_entry("cpu", presets)
    devices = [gpu.device for gpu in node.gpus]
    if len(set(devices)) > 1:
        raise BadInput(
            f"cluster=local found GPUs of several kinds: {', '.join(devices)}. "
            "Choose one kind with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES."
        )
    first = node.gpus[0]
    entry = _catalogue_entry(first.device, presets)
    # The catalogue says what the hardware has. This build of torch may have kernels for less.
    formats = [name for name in entry.get("formats", first.formats) if name in first.formats]
    return {
        **entry,
        "formats": formats,
        "blockwise_fp8": first.has_blockwise_fp8,
        "compute_capability": first.compute_capability,
        "device": first.device,
        "platform": first.platform,
        "devices": len(node.gpus),
        "devices_per_node": len(node.gpus),
        "memory": format_exact_bytes(min(gpu.memory_bytes for gpu in node.gpus)),
        "host_memory": format_exact_bytes(node.host_memory_bytes),
    }
