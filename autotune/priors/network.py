"""The time of a collective, from its size and from where its ranks lie."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.rates import Rates

NIC_STEP_S = 6e-6  # one step of a ring that leaves the node
NIC_SEND_S = 17e-6
SWITCH_REDUCTION_GAIN = 1.3  # on an all-reduce, from six ranks


class Group:
    """So many ranks, `stride` devices apart. The other devices are in like groups, which all send at once."""

    def __init__(self, rates: Rates, ranks: Column, stride: Column = 1.0) -> None:
        cluster = rates.cluster
        self._rates, self._ranks = rates, ranks
        self._linked = np.clip(
            np.floor(cluster.linked_devices / stride), 1, ranks
        )  # of the ranks, in one domain
        self._crosses = self._linked < ranks
        if cluster.topology == "mesh":  # one link to each peer
            share = np.clip((self._linked - 1) / max(1, cluster.devices_per_node - 1), 1e-9, 1)
        elif cluster.topology == "pcie":  # beyond a pair, they share the host's lanes
            share = np.minimum(1, 2 / np.minimum(self._linked * stride, cluster.devices_on_a_node))
        else:  # a small ring cannot keep every port of a switch busy
            share = np.minimum(1, 1.07 - 0.56 / self._linked) if rates.asynchronous else 1.0
        if cluster.twin_gb_per_s and cluster.link_gb_per_s:
            twins = (self._linked == 2) & (stride == 1)
            share = np.where(twins, cluster.twin_gb_per_s / cluster.link_gb_per_s, share)
        self._link_bytes_per_s = rates.link_bytes_per_s * share
        self._linked_latency_s = rates.link_latency_s * (np.minimum(self._linked, 16) + 4) / 12

    def ring_s(self, size_bytes: Column, calls: Column = 1) -> Column:
        """All-gathers or reduce-scatters of so many bytes in all. Each shard goes round the ring once."""
        return self._ring_s(size_bytes, calls, self._steps_s(self._ranks))

    def all_reduce_s(self, size_bytes: Column, calls: Column = 1) -> Column:
        reduces = (
            (self._rates.cluster.topology == "reducing_switch")
            & (self._ranks >= 6)
            & ~self._crosses
        )
        # Across nodes a tree takes over from the ring when that is quicker.
        steps = np.minimum(2 * self._ranks, 64 + 16 * np.log2(self._ranks))
        latency_s = (
            self._steps_s(steps) + self._linked_latency_s / 2
        )  # its two phases are fused, but not free
        return self._ring_s(
            size_bytes * np.where(reduces, 2 / SWITCH_REDUCTION_GAIN, 2), calls, latency_s
        )

    def broadcast_s(self, size_bytes: Column) -> Column:
        """All of it passes along the ring, and not all but one shard."""
        return self.ring_s(size_bytes * self._ranks / np.maximum(1, self._ranks - 1))

    def all_to_all_s(self, size_bytes: Column) -> Column:
        """Each rank sends so many bytes, in equal parts to all."""
        near_s = size_bytes * (self._linked - 1) / self._link_bytes_per_s
        far_s = size_bytes * (self._ranks - self._linked) / self._rates.nic_bytes_per_s
        latency_s = self._steps_s(np.sqrt(self._ranks))
        return _with_latency(np.maximum(near_s, far_s) / self._ranks, latency_s) * (self._ranks > 1)

    def send_s(self, size_bytes: Column) -> Column:
        """To the next rank. The slowest hop sets the pace."""
        rates, cluster = self._rates, self._rates.cluster
        link_bytes_per_s = rates.link_bytes_per_s / (
            max(1, cluster.devices_per_node - 1) if cluster.topology == "mesh" else 1
        )
        far_s, near_s = (
            size_bytes / rates.nic_bytes_per_s + NIC_SEND_S,
            size_bytes / link_bytes_per_s,
        )
        return (np.where(self._crosses, far_s, near_s) + rates.link_latency_s / 2) * (
            self._ranks > 1
        )

    def _ring_s(self, size_bytes: Column, calls: Column, latency_s: Column) -> Column:
        # Rings leave the domain through the NICs of all its ranks at once.
        bytes_per_s = np.minimum(
            np.where(self._linked > 1, self._link_bytes_per_s, np.inf),
            np.where(self._crosses, self._linked * self._rates.nic_bytes_per_s, np.inf),
        )
        return _with_latency(
            (1 - 1 / self._ranks) * size_bytes / bytes_per_s, calls * latency_s
        ) * (self._ranks > 1)

    def _steps_s(self, steps: Column) -> Column:
        return self._linked_latency_s + self._crosses * NIC_STEP_S * np.minimum(
            steps, 64 * np.log2(2 * steps)
        )


def _with_latency(wire_s: Column, latency_s: Column) -> Column:
    """Bandwidth creeps up to its plateau, so a message of middling size costs more than the sum of the two."""
    return wire_s + latency_s + 0.3 * np.sqrt(wire_s * latency_s)
