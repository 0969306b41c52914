"""A cluster file that an earlier release calibrated keeps the bandwidths that it was fitted to."""

import numpy as np
import pytest
import yaml

from autotune.inputs.config.clusters import cluster_section
from autotune.inputs.config.request import load_request
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates

CALIBRATED = {
    "device": "l40s",
    "platform": "cuda",
    "devices": 8,
    "devices_per_node": 8,
    "formats": ["fp32", "bf16"],
    "blockwise_fp8": False,
    "link_gb_per_s": 31.0,
    "topology": "pcie",
    "nic_gbps_per_node": 200.0,
    "link_efficiency": 0.8,
    "sustained_share": 1.0,
    "flash2_share": 1.0,
}


def cluster_in(folder, section, *words):
    (folder / "ours.yaml").write_text(yaml.safe_dump(section))
    return load_request(["model=tiny", "cluster=ours.yaml", *words]).problem.cluster


def node_busbw_gb_per_s(cluster):
    cards, size_bytes = cluster.devices_on_a_node, 1e12
    ring_s = Group(achieved_rates(cluster), np.float64(cards)).ring_s(size_bytes)
    return size_bytes * (cards - 1) / cards / ring_s / 1e9


@pytest.mark.parametrize("device", ["l40s", "rtx4090"])
@pytest.mark.parametrize("cards", [2, 4, 8])
def test_a_ring_over_pcie_cards_gets_what_was_fitted(here, device, cards):
    cluster = cluster_in(here, CALIBRATED | {"device": device}, f"cluster.devices={cards}")
    assert node_busbw_gb_per_s(cluster) == pytest.approx(0.8 * 31 * 2 / cards, rel=0.001)


def test_a_file_of_this_release_is_taken_as_written(here):
    words = ["model=tiny", "cluster=l40s", "cluster.link_efficiency=0.8"]
    written = cluster_section(load_request(words).problem.cluster)
    assert node_busbw_gb_per_s(cluster_in(here, written)) == pytest.approx(0.8 * 31 * 0.55, 0.001)


@pytest.mark.parametrize(
    ("word", "expected"),
    [("cluster.link_efficiency=0.4", 0.4 * 31 * 0.55), ("cluster.link_busbw_gb_per_s=9", 9)],
)
def test_a_typed_rate_overrules_the_file(here, word, expected):
    assert node_busbw_gb_per_s(cluster_in(here, CALIBRATED, word)) == pytest.approx(expected, 0.001)


def test_only_a_network_that_was_not_measured_is_discounted(here):
    assert cluster_in(here, CALIBRATED | {"devices": 16}, "cluster.devices=64").nic_share == 1
    assert cluster_in(here, CALIBRATED, "cluster.devices=64").nic_share < 1
