"""The `cluster` section describes the hardware that one job runs on."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from math import gcd
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive, suggest
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Scaling
from autotune.schema.units import format_bytes

Platform = Literal["cpu", "cuda", "rocm", "hpu", "mps"]
Fabric = Literal["infiniband", "roce", "efa", "tcpxo", "tcpx", "tcp"]
AttentionPackage = Literal["flash-attn", "flash-attn-3", "flash-attn-4"]

RATE_ENDINGS = (
    *("_tflops", "_gb_per_s", "_gbps_per_node", "_efficiency", "_us"),
    *("_share", "_slowdown"),
)
"""A cluster's setting is a rate if its name ends in one of these."""

# A switch that reduces, as with NVLink SHARP, speeds up an all-reduce of enough ranks.
SWITCH_REDUCTION_GAIN = 1.3
FEWEST_RANKS_FOR_SWITCH_REDUCTION = 6

# Pools seldom share a fast fabric, so they are assumed to meet on the site's ordinary Ethernet.
ASSUMED_POOL_LINK_GBPS = 100.0
ASSUMED_POOL_LINK_FABRIC: Fabric = "tcp"
POOL_LINK_FIELDS = ("pool_link_gbps_per_node", "pool_link_fabric")
POOL_FIELDS = ("pools", *POOL_LINK_FIELDS)
"""Only a mixed cluster has these."""


@dataclass(frozen=True, kw_only=True)
class HostTier:
    """A tier is extra host memory, such as a CXL card, that a node uses once its own is full."""

    name: str
    """The tier's key under `cluster.host_tiers`."""
    capacity_bytes: int
    """The tier's size on each node, written with its unit, such as `512GiB`."""
    gb_per_s: float
    """The tier's bandwidth, in GB/s."""

    def __post_init__(self) -> None:
        require_positive(
            f"cluster.host_tiers.{self.name}", capacity=self.capacity_bytes, gb_per_s=self.gb_per_s
        )


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A cluster is the devices of one job, with their links and their hosts.

    Peak rates are the vendor's: dense, and in one direction. None means that a figure is unknown.
    A mixed cluster has `pools`, and its own figures only sum them up: see `schema.pools`.
    """

    device: str
    """The device's name. It is set by the preset or the file, and cannot be overridden."""
    name: str | None = None
    """A label, such as that of a rental offer. By default it is the YAML file's name."""
    driver_names: tuple[str, ...] = ()
    """The names that the driver gives the device, by which `cluster=local` finds its preset."""
    architecture: str | None = None
    """An AMD device's architecture, such as gfx942. It identifies one that has no name."""
    platform: Platform
    """The kind of device. Trials run on `cpu`, `cuda` and `rocm`; the rest are for planning."""
    compute_capability: float | None = None
    """An NVIDIA GPU's compute capability, such as 9.0, which decides its attention kernels. By
    default its generation is taken from `cluster.formats` and `cluster.blockwise_fp8`."""
    attention_packages: tuple[AttentionPackage, ...] | None = None
    """The packages of attention kernels that are installed, which `cluster=local` finds out. Null
    assumes that a recipe has the one that it needs."""
    devices: int
    """The number of devices in one job. A CPU device is one process on one core, and a CPU
    cluster has 2 by default."""
    devices_per_node: int
    """The number of devices in a node. A job larger than one node must fill whole nodes."""
    memory_bytes: int
    """The memory of each device, written with its unit: `80GiB`, `512MiB` or `24GB` (10^9 bytes).
    On a CPU the default, and the maximum, is a safe share of the machine's memory."""
    unified_memory: bool = False
    """Whether that memory is also the host's, so that offload to the host frees nothing."""
    formats: tuple[Precision, ...] = ("fp32",)
    """The precisions that the device runs natively."""
    blockwise_fp8: bool = False
    """Whether torch has kernels for blockwise FP8 scaling on this device, as on Hopper."""
    fp32_tflops: float | None = None
    """The device's dense peak in fp32, in TFLOP/s."""
    tf32_tflops: float | None = None
    """The device's dense peak in TF32, in TFLOP/s. A device without TF32 has none."""
    bf16_tflops: float | None = None
    """The device's dense peak in BF16 and FP16, in TFLOP/s."""
    fp8_tflops: float | None = None
    """The device's dense peak in FP8 and MXFP8, in TFLOP/s."""
    fp4_tflops: float | None = None
    """The device's dense peak in MXFP4 and NVFP4, in TFLOP/s."""
    compute_units: int | None = None
    """The number of SMs or CUs in a device."""
    memory_gb_per_s: float | None = None
    """The device's memory bandwidth, in GB/s."""

    link_gb_per_s: float | None = None
    """The bandwidth inside a node (NVLink, Infinity Fabric or PCIe) from one device to all those
    that it is linked to, one way, in GB/s."""
    twin_gb_per_s: float | None = None
    """The bandwidth between the two devices of one package, as on an MI250X, in GB/s. The pairs
    are devices 0 and 1, 2 and 3, and so on."""
    topology: Literal["switch", "reducing_switch", "mesh", "pcie"] = "switch"
    """How the devices of a node are linked. A `reducing_switch` is one with NVLink SHARP."""
    peer_to_peer: bool = True
    """Whether devices on PCIe write to each other directly. GeForce cards go through the host."""
    bridge_gb_per_s: float | None = None
    """The bandwidth of the optional bridge (NVLink or Infinity Fabric) between two PCIe cards, one
    way, in GB/s. It counts only with `cluster.bridged`."""
    bridged: bool = False
    """Whether bridges are fitted. They join devices 0 and 1, 2 and 3, and so on."""
    link_domain: int | None = None
    """The number of devices that those links join, if it is more than a node's: 72 for NVL72."""
    nic_gbps_per_node: float | None = None
    """The bandwidth between nodes (InfiniBand or Ethernet), over all of a node's NICs, in Gb/s."""
    fabric: Fabric | None = None
    """The kind of network between nodes. It sets the share of the NICs' rate that is reached, and
    the latency. `tcpx` and `tcpxo` are Google's GPUDirect-TCPX and -TCPXO."""
    link_busbw_gb_per_s: float | None = None
    """The bus bandwidth that a large all-gather achieves inside a node, in GB/s, as nccl-tests
    prints it. It takes the place of `cluster.link_gb_per_s` and `cluster.link_efficiency`."""
    link_busbw_devices: int | None = None
    """The number of devices that it was measured on. By default it is the job's in one node."""
    nic_busbw_gb_per_s: float | None = None
    """The bus bandwidth that a large all-gather achieves over all the devices of several nodes, in
    GB/s. It takes the place of `cluster.nic_gbps_per_node`."""

    pools: tuple["Cluster", ...] = ()
    """The parts of a mixed cluster, by name. Each takes the keys of a cluster of one kind, such as
    `{fast: {device: h100, devices: 32}, slow: {device: a100-80gb, devices: 64}}`."""
    pool_link_gbps_per_node: float | None = None
    """The bandwidth from a node of one pool to the nodes of another, in Gb/s. By default it is
    assumed to be 100, or the rate of the slowest pool's NICs if that is less."""
    pool_link_fabric: Fabric | None = None
    """The kind of network between pools. By default it is assumed to be `tcp` up to 100 Gb/s, and
    some kind of RDMA above."""

    host_link_gb_per_s: float | None = None
    """The bandwidth between a device and its host, in GB/s."""
    host_memory_bytes: int | None = None
    """The host memory of each node, written with its unit, such as `2TiB`. It limits offload."""
    host_memory_gb_per_s: float | None = None
    """The memory bandwidth that a node's CPUs sustain in an optimizer step, in GB/s."""
    host_tiers: tuple[HostTier, ...] = ()
    """A node's extra memory, by name and in the order that it fills, such as
    `{cxl: {capacity: 512GiB, gb_per_s: 30}}`. It adds to `cluster.host_memory`."""
    disk_bytes: int | None = None
    """The disk space that each node has free for offload, written with its unit."""
    disk_gb_per_s: float | None = None
    """The bandwidth of a node's disks, in GB/s."""
    disk_path: str | None = None
    """The folder for offloaded files. By default it is the system's temporary folder."""

    power_w: float | None = None
    """The rated power of each device, in watts."""
    price_per_device_hour: float | None = None
    """The price of one device for one hour, in any currency."""
    device_hours_per_failure: float | None = None
    """The mean device-hours between failures that stop a job. By default 30,000 is assumed, as on
    Meta's RSC-1 (arXiv 2410.21680)."""
    restart_s: float | None = None
    """The seconds from a failure until the job trains again. By default 600 is assumed, of the 5
    to 20 minutes in that paper."""
    checkpoint_gb_per_s_per_node: float | None = None
    """The rate at which each node writes a checkpoint, in GB/s. By default 0.7 is assumed, and at
    most 273 for the whole job, as on Selene (arXiv 2104.04473)."""
    checkpoint_s: float | None = None
    """The seconds for which a checkpoint pauses the training, such as 6 for an asynchronous one.
    It takes the place of `cluster.checkpoint_gb_per_s_per_node`."""

    gemm_efficiency: float | None = None
    """The share of the peak FLOP/s that a large matrix multiplication reaches on its own."""
    gemm_latency_us: float | None = None
    """The fixed cost of a kernel, in microseconds."""
    attention_efficiency: float | None = None
    """The share of the peak FLOP/s that a large attention kernel reaches on its own."""
    launch_us: float | None = None
    """The cost of issuing an operator on a CPU, in microseconds. On a GPU the framework's profile
    gives that cost."""
    link_efficiency: float | None = None
    """The share of the links' bandwidth that a large collective reaches on its own."""
    link_latency_us: float | None = None
    """The fixed cost of a collective over a ring of eight devices, in microseconds."""
    sustained_share: float = 1.0
    """The share of its own rate that a kernel keeps when a whole step holds the device at its
    power limit."""
    sustained_low_precision_share: float | None = None
    """The same for a matmul under 16 bits, which draws another power. Null means the same share."""
    grouped_share: float = 1.0
    """The rate of the experts' grouped matmuls, as a share of plain ones' of the same shape."""
    pcie_share: float = 1.0
    """The share of PCIe's typical rate in a benchmark that training gets. It does not apply to a
    rate that was measured."""
    nic_share: float = 1.0
    """The same for the network between nodes, which a job shares with others."""
    flash2_share: float = 1.0
    """FlashAttention-2's rate, as a share of that of the vendor's kernel for this device."""

    nic_slowdown: float = 1.0
    """How many times as long traffic between nodes takes as the rates above imply. A sweep infers
    this slowdown and those below from its trials. Below 1, the work is faster."""
    link_slowdown: float = 1.0
    """The same for traffic inside a node."""
    host_link_slowdown: float = 1.0
    """The same for copies between a device and its host."""
    launch_slowdown: float = 1.0
    """The same for the host's issuing of operators."""
    matmul_slowdown: float = 1.0
    """The same for matmuls."""
    attention_slowdown: float = 1.0
    """The same for fused attention."""
    elementwise_slowdown: float = 1.0
    """The same for memory-bound work, such as norms and the optimizer's step."""
    step_slowdown: float = 1.0
    """The same for all the work of a step, on top of the other slowdowns."""

    def __post_init__(self) -> None:
        numbers = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and not isinstance(value, bool):
                numbers[field.name.removesuffix("_bytes")] = value
        require_positive("cluster", **numbers)
        require_at_most("cluster", 2**20, devices=self.devices)
        if self.compute_capability and self.compute_capability >= 30:
            raise BadInput(
                f"cluster.compute_capability={self.compute_capability:g} must be a major and a "
                "minor version. For sm_86, write 8.6."
            )
        if self.host_tiers and self.host_memory_bytes is None:
            raise BadInput(
                "cluster.host_tiers add to cluster.host_memory, so that must be set too."
            )
        if self.bridged and self.bridge_gb_per_s is None:
            raise BadInput(
                f"cluster.bridged=true needs cluster.bridge_gb_per_s, and {self.device} is not "
                "known to take a bridge. Set that, or leave out cluster.bridged."
            )
        if self.pools and self.devices != sum(pool.devices for pool in self.pools):
            raise BadInput(
                f"cluster.devices={self.devices} cannot be set on a mixed cluster, which has the "
                f"devices of its pools: {self.label}. Set a pool's own, such as "
                f"cluster.pools.{self.pools[0].name}.devices={2 * self.pools[0].devices}."
            )
        if self.devices % self.devices_on_a_node:
            raise BadInput(
                f"cluster.devices={self.devices} must fill whole nodes of "
                f"cluster.devices_per_node={self.devices_per_node}. "
                f"Use a multiple of {self.devices_per_node}, or change the node size."
            )

    @property
    def label(self) -> str:
        """Return a short description, such as "8 x H100 (my-offer)"."""
        parts = []
        for pool in self.pools:
            is_named_for_its_device = pool.name == pool.device
            parts.append(replace(pool, name=None).label if is_named_for_its_device else pool.label)
        label = " + ".join(parts) or f"{self.devices} x {self.device}"
        return f"{label} ({self.name})" if self.name else label

    @property
    def pool_names(self) -> tuple[str, ...]:
        """Return the pools' names, which `recipe.stage_devices` uses."""
        return tuple(str(pool.name) for pool in self.pools)

    def pool(self, name: str) -> "Cluster":
        """Return one pool as a cluster of its own, slowed as the whole cluster is."""
        if name not in self.pool_names:
            raise BadInput(
                f"{self.label} has no pool called {name}. {suggest(name, self.pool_names)}"
            )
        pool = self.pools[self.pool_names.index(name)]
        slowdowns = {key: getattr(pool, key) * factor for key, factor in self.slowdowns.items()}
        return pool.with_rates(slowdowns) if slowdowns else pool

    @property
    def pool_link(self) -> tuple[float, Fabric | None]:
        """Return a node's Gb/s to the other pools, and the kind of network, stated or assumed."""
        gbps = self.pool_link_gbps_per_node
        if gbps is None:
            nics_gbps = [pool.nic_gbps_per_node for pool in self.pools if pool.nic_gbps_per_node]
            gbps = min([ASSUMED_POOL_LINK_GBPS, *nics_gbps])
        if self.pool_link_fabric is None and gbps <= ASSUMED_POOL_LINK_GBPS:
            return gbps, ASSUMED_POOL_LINK_FABRIC
        return gbps, self.pool_link_fabric

    def across_pools(self, name: str) -> "Cluster":
        """Return a pool with the link between pools as its NICs, for the traffic that leaves it."""
        gbps, fabric = self.pool_link
        return replace(
            self.pool(name),
            nic_gbps_per_node=gbps,
            fabric=fabric,
            nic_busbw_gb_per_s=None,
            link_domain=None,
        )

    @property
    def devices_on_a_node(self) -> int:
        """Return the job's devices on each node. A small job leaves part of its one node unused."""
        return min(self.devices, self.devices_per_node)

    @property
    def kinds(self) -> tuple["Cluster", ...]:
        """Each kind of device that it has: a mixed cluster's pools, or else itself."""
        return self.pools or (self,)

    @property
    def nodes(self) -> int:
        """Return the number of nodes that the job uses."""
        if self.pools:
            return sum(pool.nodes for pool in self.pools)
        return self.devices // self.devices_on_a_node

    @property
    def one_device(self) -> "Cluster":
        """Return a cluster of just one of these devices, from the first pool if it is mixed."""
        if self.pools:
            return self.pool(self.pool_names[0]).one_device
        return replace(self, devices=1, devices_per_node=1)

    @property
    def most_memory_bytes(self) -> int:
        """Return the memory of the largest device, which bounds the highest peak of any rank."""
        return max(part.memory_bytes for part in self.kinds)

    @property
    def memory_in_words(self) -> str:
        """Return a device's memory, or each pool's, as in "80 GiB on h100 and 32 GiB on v100"."""
        sizes = [f"{format_bytes(pool.memory_bytes)} on {pool.name}" for pool in self.pools]
        return " and ".join(sizes) or format_bytes(self.memory_bytes)

    @property
    def host_capacity_bytes(self) -> int | None:
        """Return a node's host memory over all its tiers, or None if it is unknown."""
        if self.host_memory_bytes is None:
            return None
        return self.host_memory_bytes + sum(tier.capacity_bytes for tier in self.host_tiers)

    @property
    def linked_devices(self) -> int:
        """Return how many of the job's devices reach each other without a NIC.

        A job is spread evenly over link domains: 256 devices take 64 of each domain of 72.
        """
        if self.pools:
            return gcd(*(pool.linked_devices for pool in self.pools))
        nodes_in_a_domain = max(1, (self.link_domain or 0) // self.devices_per_node)
        linked_nodes = min(nodes_in_a_domain, self.nodes)
        while self.nodes % linked_nodes:
            linked_nodes -= 1
        return linked_nodes * self.devices_on_a_node

    @property
    def slowdowns(self) -> dict[str, float]:
        """Return each slowdown that is not 1, by its setting's name."""
        names = [field.name for field in fields(self) if field.name.endswith("_slowdown")]
        return {name: getattr(self, name) for name in names if getattr(self, name) != 1}

    @property
    def pair_gb_per_s(self) -> float | None:
        """Return the bandwidth of the faster link that joins devices in pairs, if there is one."""
        return self.bridge_gb_per_s if self.bridged else self.twin_gb_per_s

    @property
    def default_precision(self) -> Precision:
        """Return BF16 where it is native, or else FP16, or else fp32."""
        if "bf16" in self.formats:
            return "bf16"
        if "fp16" in self.formats:
            return "fp16"
        return "fp32"

    def lacking(self, *precisions: str) -> str:
        """Return the devices to name for not running these formats: of pools, only some may be."""
        pools = [pool for pool in self.pools if not set(precisions) <= {"fp32", *pool.formats}]
        return " or ".join(dict.fromkeys(pool.device for pool in pools)) or self.device

    def all_reduce_gain(self, ranks: int) -> float:
        """Return an all-reduce's bus bandwidth on the links, as a multiple of a ring's."""
        if self.topology == "reducing_switch" and ranks >= FEWEST_RANKS_FOR_SWITCH_REDUCTION:
            return SWITCH_REDUCTION_GAIN
        return 1.0

    def with_rates(self, rates: Mapping[str, float]) -> "Cluster":
        """Return a copy with these rates, which are keyed by their settings' names."""
        return replace(self, **rates)  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain data. A cluster of one kind has none about pools."""
        values = asdict(self)
        if self.pools:
            return values | {"pools": [pool.to_json() for pool in self.pools]}
        return {name: value for name, value in values.items() if name not in POOL_FIELDS}

    def copies_in(self, devices_by_node: Iterable[int]) -> int:
        """Return how many such jobs can run at once on nodes with these numbers of devices."""
        node_slots = sum(devices // self.devices_on_a_node for devices in devices_by_node)
        return node_slots // self.nodes

    def emulates(self, precision: Precision, scaling: Scaling | None = None) -> bool:
        """Return whether the built-in trainer has no kernels for a format, and so uses fp32."""
        if self.platform == "cpu" and precision in LOW_PRECISIONS:
            return True
        if scaling == "blockwise" and not self.blockwise_fp8:
            return True
        return precision not in ("fp32", *self.formats)

    def cost_per_billion_tokens(self, tokens_per_s_per_device: float) -> float | None:
        """Return what a billion tokens cost at this speed, or None if the cluster has no price."""
        if self.price_per_device_hour is None:
            return None
        return self.price_per_device_hour * 1e9 / tokens_per_s_per_device / 3600

    def peak_flops_per_s(self, precision: Precision) -> float | None:
        """Return one device's dense peak in this precision, or None if it is unknown."""
        tflops_by_bits = {
            "32": self.fp32_tflops,
            "16": self.bf16_tflops,
            "8": self.fp8_tflops,
            "4": self.fp4_tflops,
        }
        for bits, tflops in tflops_by_bits.items():
            if tflops and precision.endswith(bits):
                return tflops * 1e12
        return None
