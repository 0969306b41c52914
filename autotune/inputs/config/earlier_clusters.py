"""Keep the meaning of the rates in a cluster file that an earlier release wrote."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from autotune.inputs.config.cluster_checks import is_generated
from autotune.schema.cluster import Cluster

# Every section that this release writes has this key, and no earlier one has.
KEY_OF_THIS_RELEASE = "driver_names"
PAIR = 2


def with_measured_network(file: dict[str, Any]) -> dict[str, Any]:
    """Return a cluster file's keys, with no discount on NICs that it has calibrated."""
    if not _is_of_earlier_release(file):
        return file
    match file:
        case {"devices": int(devices), "devices_per_node": int(per_node)} if devices > per_node:
            return {"nic_share": 1.0} | file
    return file


def with_fitted_pcie(
    cluster: Cluster, section: Mapping[str, Any], typed_keys: Collection[str]
) -> Cluster:
    """Return the cluster with the bus bandwidth that an earlier `link_efficiency` stands for.

    That figure was fitted to a rule which gave a ring of n cards 2/n of the link.
    """
    cards = cluster.devices_on_a_node
    if not _is_of_earlier_release(section) or cluster.topology != "pcie" or cards <= PAIR:
        return cluster
    is_restated = cluster.link_busbw_gb_per_s or "cluster.link_efficiency" in typed_keys
    if is_restated or not (cluster.link_efficiency and cluster.link_gb_per_s):
        return cluster
    busbw_gb_per_s = cluster.link_efficiency * cluster.link_gb_per_s * PAIR / cards
    return replace(cluster, link_busbw_gb_per_s=busbw_gb_per_s, link_busbw_devices=cards)


def _is_of_earlier_release(section: Mapping[str, Any]) -> bool:
    return is_generated(section) and KEY_OF_THIS_RELEASE not in section
