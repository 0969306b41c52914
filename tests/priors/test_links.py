"""Collectives achieve what was measured on PCIe and on each fabric, or what the user states."""

import numpy as np
import pytest

from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.presets import find_presets
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB

PRESETS = find_presets()


def rates_of(device, **stated):
    return achieved_rates(build_cluster({"device": device, **stated}, PRESETS, here=False)[0])


def busbw(rates, ranks, stride=1, size_bytes=16 * GIB):
    ring_s = Group(rates, np.float64(ranks), np.float64(stride)).ring_s(size_bytes)
    return size_bytes * (ranks - 1) / ranks / ring_s / 1e9


@pytest.mark.parametrize(
    ("device", "stated", "ranks", "measured"),
    [
        ("l40s", {}, 2, 20),
        ("rtx-pro-6000", {"devices": 8}, 4, 26),
        ("rtx-pro-6000", {"devices": 8}, 8, 22),
        ("Standard_NC96ads_A100_v4", {}, 2, 193),
        ("p5en.48xlarge", {"devices": 32}, 32, 370),
        ("a3-megagpu-8g", {"devices": 16}, 16, 189),
        ("a3-ultragpu-8g", {"devices": 16}, 16, 329),
        ("a2-highgpu-8g", {"devices": 32}, 32, 5),
        ("v100", {"devices": 32, "nic_gbps_per_node": 32, "fabric": "tcp"}, 32, 2.4),
    ],
)
def test_a_large_ring_is_near_the_published_bandwidth(device, stated, ranks, measured):
    in_a_benchmark = rates_of(device, pcie_share=1, nic_share=1, **stated)  # training gets less
    assert busbw(in_a_benchmark, ranks) == pytest.approx(measured, rel=0.15)


def test_a_bridge_joins_only_neighbours():
    bridged, plain = (rates_of("a6000", devices=4, bridged=fitted) for fitted in (True, False))
    assert busbw(bridged, 2) > 1.5 * busbw(plain, 2)
    assert busbw(bridged, 2, stride=2) == busbw(plain, 2, stride=2)
    with pytest.raises(BadInput, match="l4 is not known to take a bridge"):
        rates_of("l4", bridged=True)


def test_cards_without_peer_to_peer_are_slower():
    patched = rates_of("rtx4090", devices=8, peer_to_peer=True)
    for ranks in (2, 8):
        assert busbw(rates_of("rtx4090", devices=8), ranks) < 0.8 * busbw(patched, ranks)


def test_tcp_adds_latency():
    tcp, infiniband = (
        rates_of("h100", devices=16, nic_busbw_gb_per_s=5, fabric=fabric)
        for fabric in ("tcp", "infiniband")
    )
    assert busbw(tcp, 16) == pytest.approx(busbw(infiniband, 16), rel=0.01)
    assert busbw(tcp, 16, size_bytes=2**16) < 0.4 * busbw(infiniband, 16, size_bytes=2**16)


@pytest.mark.parametrize(
    ("device", "devices"),
    [("l40s", 4), ("h100", 8), ("mi300x", 4), ("Standard_NC80adis_H100_v5", 2)],
)
def test_a_stated_bandwidth_is_what_the_jobs_ring_gets(device, devices):
    rates = rates_of(device, devices=devices, link_busbw_gb_per_s=5)
    assert busbw(rates, devices) == pytest.approx(5, rel=0.01)
    assert rates.link_is_measured


def test_a_bandwidth_of_a_whole_mesh_is_scaled_to_a_part_of_it():
    rates = rates_of("mi300x", devices=2, link_busbw_gb_per_s=280, link_busbw_devices=8)
    assert busbw(rates, 2) == pytest.approx(40, rel=0.01)


def test_only_a_stated_bandwidth_between_nodes_counts_as_measured():
    stated = rates_of("l40s", devices=16, nic_busbw_gb_per_s=3)
    assert busbw(stated, 16) == pytest.approx(3, rel=0.01)
    assert (stated.nic_is_measured, stated.link_is_measured) == (True, False)
    assert not rates_of("p5.48xlarge").nic_is_measured


def test_a_device_without_tf32_runs_it_at_the_rate_of_fp32():
    assert rates_of("a100-80gb").tf32_flops_per_s == 156e12
    assert rates_of("v100").tf32_flops_per_s == 15.7e12
