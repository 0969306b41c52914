"""The hardware that one job runs on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Scaling

Platform = Literal["cpu", "cuda", "rocm", "hpu", "mps"]

RATE_ENDINGS = (
    "_tflops",
    "_gb_per_s",
    "_gbps_per_node",
    "_efficiency",
    "_us",
    "_share",
)  # of the settings' names


@dataclass(frozen=True, kw_only=True)
class HostTier:
    """More memory of a node, such as a CXL card's, which the system turns to once its own is full."""

    name: str
    capacity_bytes: int
    gb_per_s: float

    def __post_init__(self) -> None:
        require_positive(
            f"cluster.host_tiers.{self.name}", capacity=self.capacity_bytes, gb_per_s=self.gb_per_s
        )


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Rates are the vendor's: dense, and in one direction. None means unknown."""

    device: str
    name: str | None = None  # a label, such as a rental offer's
    platform: Platform
    devices: int  # a CPU device is one process on one core
    devices_per_node: int
    memory_bytes: int  # of each device
    formats: tuple[Precision, ...] = ("fp32",)  # those that the device runs natively
    blockwise_fp8: bool = False  # torch has kernels for that scaling on Hopper alone
    fp32_tflops: float | None = None
    bf16_tflops: float | None = None  # and fp16
    fp8_tflops: float | None = None  # and mxfp8
    fp4_tflops: float | None = None
    compute_units: int | None = None  # SMs or CUs
    memory_gb_per_s: float | None = None

    link_gb_per_s: float | None = None  # from one device to all the others that it is linked to
    twin_gb_per_s: float | None = (
        None  # between devices 0 and 1, 2 and 3 and so on, if they share a package
    )
    topology: Literal["switch", "reducing_switch", "mesh", "pcie"] = "switch"
    link_domain: int | None = None  # the devices that those links join, if more than a node's
    nic_gbps_per_node: float | None = None

    host_link_gb_per_s: float | None = None
    host_memory_bytes: int | None = None  # of each node
    host_memory_gb_per_s: float | None = None  # that a node's CPUs sustain in an optimizer step
    host_tiers: tuple[HostTier, ...] = ()  # in the order that they fill
    disk_bytes: int | None = None  # of each node, free for offload
    disk_gb_per_s: float | None = None
    disk_path: str | None = None  # a folder on it; None means the system's temporary one

    power_w: float | None = None  # of each device, as rated
    price_per_device_hour: float | None = None

    # What kernels and collectives achieve alone. Efficiencies are shares of the rates above.
    gemm_efficiency: float | None = None
    gemm_latency_us: float | None = None
    attention_efficiency: float | None = None
    launch_us: float | None = (
        None  # to issue an operator on a CPU. On a GPU, that is the framework's
    )
    link_efficiency: float | None = None
    link_latency_us: float | None = None
    sustained_share: float = (
        1.0  # of a kernel's rate alone, once a whole step holds the device at its power limit
    )
    flash2_share: float = (
        1.0  # FlashAttention-2's rate, against that of the kernel written for this device
    )

    def __post_init__(self) -> None:
        values = {
            field.name.removesuffix("_bytes"): getattr(self, field.name) for field in fields(self)
        }
        del values["blockwise_fp8"]
        require_positive(
            "cluster",
            **{key: value for key, value in values.items() if isinstance(value, int | float)},
        )
        require_at_most("cluster", 2**20, devices=self.devices)
        if self.host_tiers and self.host_memory_bytes is None:
            raise BadInput(
                "cluster.host_tiers add to cluster.host_memory, so that must be set too."
            )
        if self.devices % self.devices_on_a_node:
            raise BadInput(
                f"cluster.devices={self.devices} must fill whole nodes of cluster.devices_per_node="
                f"{self.devices_per_node}. Use a multiple of {self.devices_per_node}, or change the node size."
            )

    @property
    def label(self) -> str:
        return f"{self.devices} x {self.device}" + (f" ({self.name})" if self.name else "")

    @property
    def devices_on_a_node(self) -> int:
        """The job's devices on each node: a small job leaves part of its one node unused."""
        return min(self.devices, self.devices_per_node)

    @property
    def nodes(self) -> int:
        return self.devices // self.devices_on_a_node

    @property
    def one_device(self) -> "Cluster":
        return replace(self, devices=1, devices_per_node=1)

    def with_rates(self, rates: Mapping[str, float]) -> "Cluster":
        return replace(self, **rates)  # type: ignore[arg-type]

    def copies_in(self, nodes: Iterable[int]) -> int:
        """How many such jobs can run at once, on nodes of so many devices."""
        return sum(devices // self.devices_on_a_node for devices in nodes) // self.nodes

    @property
    def host_capacity_bytes(self) -> int | None:
        """Of a node's memory in all its tiers."""
        return self.host_memory_bytes and self.host_memory_bytes + sum(
            tier.capacity_bytes for tier in self.host_tiers
        )

    @property
    def linked_devices(self) -> int:
        """The job's devices that reach each other without a NIC. It is spread evenly: 256 take 64 of each 72."""
        most_nodes = max(1, (self.link_domain or 0) // self.devices_per_node)
        nodes = next(
            nodes for nodes in range(min(most_nodes, self.nodes), 0, -1) if self.nodes % nodes == 0
        )
        return nodes * self.devices_on_a_node

    @property
    def default_precision(self) -> Precision:
        return "bf16" if "bf16" in self.formats else "fp16" if "fp16" in self.formats else "fp32"

    def emulates(self, precision: Precision, scaling: Scaling | None = None) -> bool:
        """The built-in trainer has no kernels for it here, and would work its numerics out in fp32."""
        if self.platform == "cpu" and precision in LOW_PRECISIONS:
            return True
        return precision not in ("fp32", *self.formats) or (
            scaling == "blockwise" and not self.blockwise_fp8
        )

    def cost_per_billion_tokens(self, tokens_per_s_per_device: float) -> float | None:
        return (
            self.price_per_device_hour
            and self.price_per_device_hour * 1e9 / tokens_per_s_per_device / 3600
        )

    def peak_flops_per_s(self, precision: Precision) -> float | None:
        by_bits = {
            "32": self.fp32_tflops,
            "16": self.bf16_tflops,
            "8": self.fp8_tflops,
            "4": self.fp4_tflops,
        }
        return next(
            (
                tflops * 1e12
                for bits, tflops in by_bits.items()
                if tflops and precision.endswith(bits)
            ),
            None,
        )
