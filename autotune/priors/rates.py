"""What a cluster's devices and links achieve, as opposed to their peaks."""

from dataclasses import dataclass

from autotune.schema.cluster import Cluster


@dataclass(frozen=True, kw_only=True)
class Rates:
    fp32_flops_per_s: float  # of a large matmul
    bf16_flops_per_s: float
    half_rate_tokens: float  # a matmul over this few tokens runs at half that rate
    attention_share: float  # of the matmul rate
    memory_bytes_per_s: float
    operator_s: float  # the host's time to issue one operator
    link_bytes_per_s: float  # inside a node
    network_bytes_per_s: float  # a node's, over all its NICs
    collective_s: float  # latency
    asynchronous: bool  # the device computes while the host issues operators and the links carry weights


def achieved_rates(cluster: Cluster) -> Rates:
    return _cpu_rates(cluster) if cluster.platform == "cpu" else _gpu_rates(cluster)


def _cpu_rates(cluster: Cluster) -> Rates:
    """Round figures for one core of an AMD EPYC with AVX-512, and gloo on loopback. Page faults slow its memory."""
    typical_bf16_flops_per_s = 330e9 if "bf16" in cluster.formats else 10e9
    return Rates(
        fp32_flops_per_s=80e9,
        bf16_flops_per_s=cluster.peak_flops_per_s("bf16") or typical_bf16_flops_per_s,
        half_rate_tokens=16,
        attention_share=0.6,
        memory_bytes_per_s=(cluster.memory_gb_per_s or 8) * 1e9,
        operator_s=30e-6,
        link_bytes_per_s=(cluster.link_gb_per_s or 1) * 1e9,
        network_bytes_per_s=(cluster.nic_gbps_per_node or 8) * 1e9 / 8,
        collective_s=1e-3,
        asynchronous=False,
    )


def _gpu_rates(cluster: Cluster) -> Rates:
    """Large matmuls reach 70-80% of the peak, and rings 75-80% of a link. An unknown GPU is taken for a PCIe card."""
    peak_flops_per_s = cluster.peak_flops_per_s("bf16") or 150e12
    return Rates(
        fp32_flops_per_s=peak_flops_per_s / 16,  # without tensor cores
        bf16_flops_per_s=0.75 * peak_flops_per_s,
        half_rate_tokens=300,
        attention_share=0.6,
        memory_bytes_per_s=0.8 * (cluster.memory_gb_per_s or 900) * 1e9,
        operator_s=15e-6,
        link_bytes_per_s=0.75 * (cluster.link_gb_per_s or 25) * 1e9,
        network_bytes_per_s=0.75 * (cluster.nic_gbps_per_node or 100) * 1e9 / 8,
        collective_s=20e-6,
        asynchronous=True,
    )
