"""What a cluster's devices and links achieve. What its config leaves out is assumed here."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from autotune.priors import links
from autotune.priors.columns import Column
from autotune.schema.cluster import Cluster
from autotune.schema.formats import bits_of
from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.recipe import Precision

# The shares of the vendor's rates that are reached.
MEMORY_EFFICIENCY = 0.8
HOST_LINK_EFFICIENCY = 0.72
HOST_MEMORY_GB_PER_S = 100  # what a GPU node's CPUs sustain in an optimizer step
CPU_LAUNCH_US = 30.0


@dataclass(frozen=True, kw_only=True)
class Rates:
    """The figures that the time model reads, in SI units."""

    cluster: Cluster
    fp32_flops_per_s: float
    """The peak rate in fp32."""
    tf32_flops_per_s: float
    """The peak rate of an fp32 matmul that may use TF32. Without TF32 it is that of fp32."""
    bf16_flops_per_s: float
    """The peak rate in BF16."""
    gemm_efficiency: float
    gemm_latency_s: float
    attention_efficiency: float
    memory_bytes_per_s: float
    link_bytes_per_s: float
    """The bus bandwidth of a large ring."""
    pair_bytes_per_s: float | None
    """The bus bandwidth within one package or over a bridge, if the devices are in such pairs."""
    link_latency_s: float
    """The latency of a ring of eight."""
    nic_bytes_per_s: float
    """One device's share of the node's NICs."""
    host_bytes_per_s: float
    host_step_bytes_per_s: float
    """What a whole node's CPUs sustain in an optimizer step."""
    disk_bytes_per_s: float
    """One device's share of the node's disk."""
    asynchronous: bool
    """The device computes while the host issues operators and the links carry tensors."""

    @property
    def link_is_measured(self) -> bool:
        """Return whether the rate inside a node was measured, here or on the same boards."""
        return bool(self.cluster.link_busbw_gb_per_s or self.cluster.link_efficiency)

    @property
    def nic_is_measured(self) -> bool:
        """Return whether the rate between nodes was measured, and not taken from the NICs' own."""
        return bool(self.cluster.nic_busbw_gb_per_s)

    def peak_flops_per_s(self, precision: Precision) -> float:
        """Return the stated peak in a precision, or else assume that half the bits double it."""
        if precision == "fp32":
            return self.fp32_flops_per_s
        assumed = 16 / bits_of(precision) * self.bf16_flops_per_s
        return self.cluster.peak_flops_per_s(precision) or assumed

    def slowdown_by_tiers(self, held_bytes: Column, bytes_per_s: float) -> Column:
        """Return how much slower tiers of host memory slow a pass over all that a node holds."""
        slowdown = 1.0
        start_bytes = self.cluster.host_memory_bytes or 0
        for tier in self.cluster.host_tiers:
            in_tier_bytes = np.clip(held_bytes - start_bytes, 0, tier.capacity_bytes)
            tier_slowdown = max(0, bytes_per_s / (tier.gb_per_s * 1e9) - 1)
            slowdown = slowdown + in_tier_bytes / np.maximum(1, held_bytes) * tier_slowdown
            start_bytes += tier.capacity_bytes
        return slowdown


@lru_cache(maxsize=64)
def achieved_rates(cluster: Cluster) -> Rates:
    """Return the cluster's rates."""
    return _slowed(_cpu_rates(cluster) if cluster.platform == "cpu" else _gpu_rates(cluster))


def _slowed(rates: Rates) -> Rates:
    """Return the rates with their cluster's slowdowns. Those of overheads come in `overheads`."""
    cluster = rates.cluster
    pair_bytes_per_s = rates.pair_bytes_per_s
    return replace(
        rates,
        gemm_efficiency=rates.gemm_efficiency / cluster.matmul_slowdown,
        attention_efficiency=rates.attention_efficiency / cluster.attention_slowdown,
        link_bytes_per_s=rates.link_bytes_per_s / cluster.link_slowdown,
        pair_bytes_per_s=pair_bytes_per_s and pair_bytes_per_s / cluster.link_slowdown,
        link_latency_s=rates.link_latency_s * cluster.link_slowdown,
        nic_bytes_per_s=rates.nic_bytes_per_s / cluster.nic_slowdown,
        host_bytes_per_s=rates.host_bytes_per_s
        / cluster.host_link_slowdown
        / cluster.step_slowdown,
        host_step_bytes_per_s=rates.host_step_bytes_per_s / cluster.step_slowdown,
        disk_bytes_per_s=rates.disk_bytes_per_s / cluster.step_slowdown,
    )


def _cpu_rates(cluster: Cluster) -> Rates:
    """Assume round figures for one core of an AMD EPYC with AVX-512, and for gloo on loopback."""
    assumed_bf16_flops_per_s = 330e9 if "bf16" in cluster.formats else 10e9
    fp32_flops_per_s = cluster.peak_flops_per_s("fp32") or 80e9
    node_nic_gb_per_s = cluster.nic_busbw_gb_per_s or (cluster.nic_gbps_per_node or 8) / 8
    return Rates(
        cluster=cluster,
        fp32_flops_per_s=fp32_flops_per_s,
        tf32_flops_per_s=fp32_flops_per_s,
        bf16_flops_per_s=cluster.peak_flops_per_s("bf16") or assumed_bf16_flops_per_s,
        gemm_efficiency=cluster.gemm_efficiency or 0.9,
        gemm_latency_s=(cluster.gemm_latency_us or 0) * 1e-6,
        attention_efficiency=cluster.attention_efficiency or 0.9,
        memory_bytes_per_s=(cluster.memory_gb_per_s or 8) * 1e9,
        link_bytes_per_s=(cluster.link_busbw_gb_per_s or cluster.link_gb_per_s or 1) * 1e9,
        pair_bytes_per_s=None,
        link_latency_s=(cluster.link_latency_us or 1500) * 1e-6,
        nic_bytes_per_s=node_nic_gb_per_s * 1e9 / cluster.devices_per_node,
        host_bytes_per_s=(cluster.host_link_gb_per_s or 8) * 1e9,
        host_step_bytes_per_s=(cluster.host_memory_gb_per_s or 8 * cluster.devices_on_a_node) * 1e9,
        disk_bytes_per_s=(cluster.disk_gb_per_s or 2) * 1e9 / cluster.devices_on_a_node,
        asynchronous=False,
    )


def _gpu_rates(cluster: Cluster) -> Rates:
    """Assume that an unknown GPU is a PCIe card, with the typical efficiencies of measured ones."""
    bf16_flops_per_s = cluster.peak_flops_per_s("bf16") or 150e12
    fp32_flops_per_s = cluster.peak_flops_per_s("fp32") or bf16_flops_per_s / 8
    link_bytes_per_s = links.link_efficiency(cluster) * (cluster.link_gb_per_s or 25) * 1e9
    return Rates(
        cluster=cluster,
        fp32_flops_per_s=fp32_flops_per_s,
        tf32_flops_per_s=(cluster.tf32_tflops or 0) * 1e12 or fp32_flops_per_s,
        bf16_flops_per_s=bf16_flops_per_s,
        gemm_efficiency=cluster.gemm_efficiency or 0.75,
        gemm_latency_s=(cluster.gemm_latency_us or 3) * 1e-6,
        attention_efficiency=cluster.attention_efficiency or 0.6,
        memory_bytes_per_s=MEMORY_EFFICIENCY * (cluster.memory_gb_per_s or 900) * 1e9,
        link_bytes_per_s=links.stated_link_bytes_per_s(cluster) or link_bytes_per_s,
        pair_bytes_per_s=links.pair_bytes_per_s(cluster),
        link_latency_s=(cluster.link_latency_us or 20) * 1e-6,
        nic_bytes_per_s=links.node_nic_bytes_per_s(cluster) / cluster.devices_per_node,
        host_bytes_per_s=HOST_LINK_EFFICIENCY * (cluster.host_link_gb_per_s or 31) * 1e9,
        host_step_bytes_per_s=(cluster.host_memory_gb_per_s or HOST_MEMORY_GB_PER_S) * 1e9,
        disk_bytes_per_s=(cluster.disk_gb_per_s or 7) * 1e9 / cluster.devices_on_a_node,
        asynchronous=True,
    )


def overheads(problem: Problem) -> Framework:
    """Return the profile whose overheads apply. A framework's were fitted on GPUs, not on a CPU."""
    cluster = problem.cluster
    if cluster.platform == "cpu":
        return _slowed_overheads(_cpu_overheads(cluster.launch_us or CPU_LAUNCH_US), cluster)
    return _slowed_overheads(problem.framework, cluster)


def _slowed_overheads(profile: Framework, cluster: Cluster) -> Framework:
    step = cluster.step_slowdown
    if step == cluster.launch_slowdown == cluster.elementwise_slowdown == 1:
        return profile
    return replace(
        profile,
        kernel_factor=profile.kernel_factor * step,
        traffic_factor=profile.traffic_factor * step * cluster.elementwise_slowdown,
        launch_us=profile.launch_us * step * cluster.launch_slowdown,
        network_factor=profile.network_factor * step,
    )


@lru_cache(maxsize=64)
def _cpu_overheads(launch_us: float) -> Framework:
    return replace(Framework(), launch_us=launch_us, exposed_share=1.0)
