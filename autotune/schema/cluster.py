"""The hardware that one job runs on."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive
from autotune.schema.recipe import Precision

Platform = Literal["cpu", "cuda", "rocm"]


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Rates are the vendor's: dense, and in one direction. None means unknown."""

    device: str
    platform: Platform
    devices: int  # a CPU device is one process on one core
    devices_per_node: int
    memory_bytes: int  # of each device
    formats: tuple[Precision, ...] = ("fp32",)  # those that the device runs natively
    bf16_tflops: float | None = None
    memory_gb_per_s: float | None = None
    link_gb_per_s: float | None = None  # from one device to the others of its node
    nic_gbps_per_node: float | None = None

    def __post_init__(self) -> None:
        require_positive(
            "cluster",
            devices=self.devices,
            devices_per_node=self.devices_per_node,
            memory=self.memory_bytes,
            bf16_tflops=self.bf16_tflops,
            memory_gb_per_s=self.memory_gb_per_s,
            link_gb_per_s=self.link_gb_per_s,
            nic_gbps_per_node=self.nic_gbps_per_node,
        )
        require_at_most("cluster", 2**20, devices=self.devices)
        if self.devices % self.devices_on_a_node:
            raise BadInput(
                f"cluster.devices={self.devices} must fill whole nodes of cluster.devices_per_node="
                f"{self.devices_per_node}. Use a multiple of {self.devices_per_node}, or change the node size."
            )

    @property
    def devices_on_a_node(self) -> int:
        """The job's devices on each node: a small job leaves part of its one node unused."""
        return min(self.devices, self.devices_per_node)

    @property
    def nodes(self) -> int:
        return self.devices // self.devices_on_a_node

    @property
    def ordinary_precision(self) -> Precision:
        return "bf16" if "bf16" in self.formats else "fp32"

    def peak_flops_per_s(self, precision: Precision) -> float | None:
        return self.bf16_tflops * 1e12 if precision == "bf16" and self.bf16_tflops else None
