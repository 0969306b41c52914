"""The time of a collective, from its size and from where its ranks lie."""

import numpy as np

from autotune.priors.columns import Column, as_float, when
from autotune.priors.links import FABRICS, link_share
from autotune.priors.rates import Rates
from autotune.schema.cluster import FEWEST_RANKS_FOR_SWITCH_REDUCTION, SWITCH_REDUCTION_GAIN
from autotune.schema.readings import Collective


class Group:
    """A process group has `ranks` ranks, which lie `stride` devices apart.

    The other devices are in groups of the same shape, which all send at the same time.
    """

    def __init__(self, rates: Rates, ranks: Column, stride: Column = 1.0) -> None:
        self._rates = rates
        self._ranks = ranks
        # Those of the ranks that reach each other without a NIC.
        self._linked = np.clip(np.floor(rates.cluster.linked_devices / stride), 1, ranks)
        self._crosses_nodes = self._linked < ranks
        self._stride = stride
        self._fabric = FABRICS[rates.cluster.fabric]
        share = link_share(rates.cluster, self._linked, stride)
        self._link_bytes_per_s = self._unless_a_pair(rates.link_bytes_per_s * share)
        self._link_latency_s = rates.link_latency_s * (np.minimum(self._linked, 16) + 4) / 12

    def _unless_a_pair(self, bytes_per_s: Column) -> Column:
        """Return this bandwidth, or that of the faster link if the group is just one pair."""
        if self._rates.pair_bytes_per_s is None:
            return bytes_per_s
        is_a_pair = (self._linked == 2) & (self._stride == 1)
        return np.where(is_a_pair, self._rates.pair_bytes_per_s, bytes_per_s)

    def ring_s(self, size_bytes: Column, calls: Column = 1) -> Column:
        """Return the time of all-gathers or reduce-scatters of so many bytes in all."""
        return self._ring_s(size_bytes, calls, self._latency_s(self._ranks))

    def all_reduce_s(self, size_bytes: Column, calls: Column = 1) -> Column:
        """Return the time of all-reduces of so many bytes in all."""
        has_reducing_switch = self._rates.cluster.topology == "reducing_switch"
        is_large = self._ranks >= FEWEST_RANKS_FOR_SWITCH_REDUCTION
        switch_reduces = has_reducing_switch & is_large & ~self._crosses_nodes
        # Each shard goes round the ring twice: to be reduced, and to be gathered.
        rounds = np.where(switch_reduces, 2 / SWITCH_REDUCTION_GAIN, 2)
        # Across nodes, a tree takes over from the ring when that is quicker.
        steps = np.minimum(2 * self._ranks, 64 + 16 * np.log2(self._ranks))
        # The two rounds are fused, but the second is not free.
        latency_s = self._latency_s(steps) + self._link_latency_s / 2
        return self._ring_s(size_bytes * rounds, calls, latency_s)

    def broadcast_s(self, size_bytes: Column) -> Column:
        """Return the time of a broadcast, in which every shard passes along the ring."""
        return self.ring_s(size_bytes * self._ranks / np.maximum(1, self._ranks - 1))

    def all_to_all_s(self, size_bytes: Column, calls: Column = 1) -> Column:
        """Return the time for each rank to send so many bytes, in equal parts to all."""
        part_bytes = size_bytes / self._ranks
        near_s = part_bytes * (self._linked - 1) / self._link_bytes_per_s
        far_s = part_bytes * (self._ranks - self._linked) / self._rates.nic_bytes_per_s
        latency_s = calls * self._latency_s(np.sqrt(self._ranks))
        return when(self._ranks > 1, _with_latency(np.maximum(near_s, far_s), latency_s))

    def send_s(self, size_bytes: Column) -> Column:
        """Return the time to send to the next rank. The slowest hop sets the pace."""
        rates, cluster = self._rates, self._rates.cluster
        links = max(1, cluster.devices_per_node - 1) if cluster.topology == "mesh" else 1
        near_s = size_bytes / self._unless_a_pair(rates.link_bytes_per_s / links)
        far_s = size_bytes / rates.nic_bytes_per_s + self._fabric.send_s
        hop_s = np.where(self._crosses_nodes, far_s, near_s) + rates.link_latency_s / 2
        return when(self._ranks > 1, hop_s)

    def _ring_s(self, size_bytes: Column, calls: Column, latency_s: Column) -> Column:
        # Rings leave a node through the NICs of all its ranks at once.
        bytes_per_s = np.minimum(
            np.where(self._linked > 1, self._link_bytes_per_s, np.inf),
            np.where(self._crosses_nodes, self._linked * self._rates.nic_bytes_per_s, np.inf),
        )
        wire_s = (1 - 1 / self._ranks) * size_bytes / bytes_per_s
        return when(self._ranks > 1, _with_latency(wire_s, calls * latency_s))

    def _latency_s(self, steps: Column) -> Column:
        nic_s = self._fabric.step_s * np.minimum(steps, 64 * np.log2(2 * steps))
        return self._link_latency_s + when(self._crosses_nodes, nic_s)


def collective_s(rates: Rates, collective: Collective) -> float:
    """Return the time of one call of a collective that a trace or a calibration has recorded."""
    group = Group(rates, collective.ranks, collective.stride)
    # Gloo has no reduce-scatter of its own.
    reduce_scatter_s = group.ring_s if rates.asynchronous else group.all_reduce_s
    formulas = {
        "all_gather": group.ring_s,
        "reduce_scatter": reduce_scatter_s,
        "all_reduce": group.all_reduce_s,
        "all_to_all": group.all_to_all_s,
        "broadcast": group.broadcast_s,
        "send": group.send_s,
    }
    return as_float(formulas[collective.kind](collective.size_bytes))


def _with_latency(wire_s: Column, latency_s: Column) -> Column:
    """Return a message's time. Bandwidth creeps up to its plateau, so it is more than the sum."""
    return wire_s + latency_s + 0.3 * np.sqrt(wire_s * latency_s)
