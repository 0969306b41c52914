"""What collectives achieve on the links inside a node, and on each kind of network between nodes.

Every figure is the bus bandwidth of large messages, as nccl-tests prints it.
"""

from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column
from autotune.schema.cluster import Cluster, Fabric

TYPICAL_LINK_EFFICIENCY = 0.75
# On PCIe the host sets the rate, and servers with like cards differ sixfold. These are medians.
# With peer-to-peer: L40S and RTX PRO 6000 in NVIDIA AIConfigurator, and A100 in Azure's health
# checks. Two cards get 0.63 of the lanes' rate, four get 0.41, and eight 0.35.
PCIE_PAIR_EFFICIENCY = 0.63
PCIE_SHARE_BY_CARDS = {2: 1.0, 4: 0.65, 8: 0.55}
# Through the host: six results of 2 to 8 GeForce cards, from 0.08 to 0.56 with no trend by their
# number (NVIDIA/nccl#814 and #1639, Kalavai's README, and blog.chlc.cc).
PCIE_THROUGH_HOST_EFFICIENCY = 0.27
BRIDGE_EFFICIENCY = 0.64  # Azure's pass mark for two bridged A100s


class FabricRates(NamedTuple):
    """What one kind of network achieves."""

    efficiency: float
    """The share of the NICs' rate that a ring reaches."""
    step_s: float = 6e-6
    """The latency of one step of a ring that leaves the node. The default was measured on EFA."""
    send_s: float = 17e-6
    """The latency of one send. The default was measured between H100 nodes."""


# All-reduces over two nodes are left out, since their tree can report twice the NICs' rate.
# The latencies of the three kinds of TCP are assumed.
FABRICS: dict[Fabric | None, FabricRates] = {
    None: FabricRates(0.93),  # taken for some kind of RDMA
    "infiniband": FabricRates(0.96),  # NVIDIA/nccl-tests#119
    "roce": FabricRates(0.82),  # A3 Ultra, in GoogleCloudPlatform/cluster-toolkit
    "efa": FabricRates(0.88),  # the median of four clusters, from 0.59 to 0.95
    "tcpxo": FabricRates(0.94, step_s=10e-6, send_s=30e-6),  # A3 Mega, in cluster-toolkit
    "tcpx": FabricRates(0.75, step_s=15e-6, send_s=50e-6),  # assumed
    "tcp": FabricRates(0.96, step_s=30e-6, send_s=100e-6),  # NVIDIA/nccl#209
}
# The host's CPUs copy all that TCP carries. Nodes of eight GPUs reach 1.8-2.9 GB/s on 32 Gb/s, and
# 4-6 GB/s on 100 Gb/s (NVIDIA/nccl#209 and #450), as if each byte also passed at this rate.
TCP_COPY_BYTES_PER_S = 8e9


def link_share(cluster: Cluster, linked: Column, stride: Column) -> Column:
    """Return the share of the best ring's bandwidth that `linked` devices, `stride` apart, get."""
    if cluster.topology == "mesh":  # there is one link to each peer
        return np.clip((linked - 1) / max(1, cluster.devices_per_node - 1), 1e-9, 1)
    if cluster.topology == "pcie":
        return _pcie_share(cluster, linked, stride)
    if cluster.platform == "cpu":
        return 1.0
    return np.minimum(1, 1.07 - 0.56 / linked)  # a small ring cannot keep a switch's ports busy


def _pcie_share(cluster: Cluster, linked: Column, stride: Column) -> Column:
    if not cluster.peer_to_peer:
        return 1.0
    cards = np.minimum(linked * stride, cluster.devices_on_a_node)
    if cluster.bridged:  # every other hop of a ring of neighbours takes a bridge
        cards = np.where(stride == 1, cards / 2, cards)
    return np.interp(cards, list(PCIE_SHARE_BY_CARDS), list(PCIE_SHARE_BY_CARDS.values()))


def link_efficiency(cluster: Cluster) -> float:
    """Return the share of a GPU's `link_gb_per_s` that the best ring reaches."""
    if cluster.link_efficiency:
        return cluster.link_efficiency
    if cluster.topology != "pcie":
        return TYPICAL_LINK_EFFICIENCY
    typical = PCIE_PAIR_EFFICIENCY if cluster.peer_to_peer else PCIE_THROUGH_HOST_EFFICIENCY
    return cluster.pcie_share * typical


def stated_link_bytes_per_s(cluster: Cluster) -> float | None:
    """Return the best ring's bandwidth that `link_busbw_gb_per_s` implies, if it implies one."""
    if cluster.link_busbw_gb_per_s is None or _busbw_is_of_a_pair(cluster):
        return None
    share = link_share(cluster, np.float64(_busbw_devices(cluster)), np.float64(1))
    return cluster.link_busbw_gb_per_s * 1e9 / float(share)


def pair_bytes_per_s(cluster: Cluster) -> float | None:
    """Return the bandwidth within a package or over a bridge, or None if there is neither."""
    if cluster.pair_gb_per_s is None:
        return None
    if cluster.link_busbw_gb_per_s and _busbw_is_of_a_pair(cluster):
        return cluster.link_busbw_gb_per_s * 1e9
    efficiency = BRIDGE_EFFICIENCY if cluster.bridged else link_efficiency(cluster)
    return efficiency * cluster.pair_gb_per_s * 1e9


def node_nic_bytes_per_s(cluster: Cluster) -> float:
    """Return the bandwidth of a ring that leaves a GPU node through all its NICs."""
    if cluster.nic_busbw_gb_per_s:
        return cluster.nic_busbw_gb_per_s * 1e9
    wire_bytes_per_s = (cluster.nic_gbps_per_node or 100) * 1e9 / 8
    bytes_per_s = cluster.nic_share * FABRICS[cluster.fabric].efficiency * wire_bytes_per_s
    if cluster.fabric != "tcp":
        return bytes_per_s
    if cluster.devices_per_node == 1:  # with one GPU a node, the copies keep up with 32 Gb/s
        return min(bytes_per_s, TCP_COPY_BYTES_PER_S)
    return 1 / (1 / bytes_per_s + 1 / TCP_COPY_BYTES_PER_S)


def _busbw_devices(cluster: Cluster) -> int:
    return max(2, cluster.link_busbw_devices or cluster.linked_devices)


def _busbw_is_of_a_pair(cluster: Cluster) -> bool:
    return cluster.pair_gb_per_s is not None and _busbw_devices(cluster) == 2
