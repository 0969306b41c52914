"""Give a cluster the bandwidths that the logs in `cluster.nccl_tests` measured."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.inputs.files import read_log, user_path
from autotune.inputs.machine.gpus import gpu_called
from autotune.inputs.nccl_tests import NcclTest, parse_tests
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.units import MIB, format_bytes

SMALLEST_USEFUL_BYTES = 60 * MIB  # a test of 64M may round its size down
SEARCHED_BYTES = 64 * MIB  # NCCL_DEBUG=INFO makes a log long
PLATEAU_BYTES = 500 * MIB
HOW_TO_MEASURE = (
    "Run `all_gather_perf -b 1G -e 1G` on every GPU of the nodes, and keep all it prints."
)


def with_measured_links(cluster: Cluster, paths: Sequence[str]) -> tuple[Cluster, list[str]]:
    """Return the cluster with the bandwidths in these logs, and notes that say what was read.

    Of several tests of one kind of link, the one with the most ranks counts, and then a ring.
    """
    usable: list[NcclTest] = []
    notes = []
    for path in paths:
        tests = _tests_in(path)
        faults = {test: _fault_of(test, cluster) for test in tests}
        if all(faults.values()):
            raise BadInput(f"cluster.nccl_tests={path} {faults[tests[0]]}")
        usable += [test for test in tests if not faults[test]]
        notes += [f"Left out: a test in {path} {fault}" for fault in faults.values() if fault]

    usable.sort(key=lambda test: (test.ranks, test.operation == "ring", test.largest_bytes))
    best_by_key = {_key_of(test, cluster): test for test in usable}
    for key, test in best_by_key.items():
        gb_per_s = test.busbw_gb_per_s
        if key == "link_busbw_gb_per_s":
            cluster = replace(cluster, link_busbw_devices=test.ranks)
            if test.operation == "all_reduce" and not test.ring_is_forced:
                gb_per_s /= cluster.all_reduce_gain(test.ranks)
        cluster = cluster.with_rates({key: round(gb_per_s, 2)})
        notes.append(_note_on(test, key, cluster))
    return cluster, notes


def impossible_busbw_notes(cluster: Cluster) -> list[str]:
    """Return a note for each stated bus bandwidth that is more than the links carry."""
    notes = []
    link_gb_per_s = max(cluster.link_gb_per_s or 0, cluster.pair_gb_per_s or 0)
    if 0 < link_gb_per_s < (cluster.link_busbw_gb_per_s or 0):
        notes.append(
            f"cluster.link_busbw_gb_per_s={cluster.link_busbw_gb_per_s:g} is more than the links' "
            f"{link_gb_per_s:g} GB/s. An all-reduce in a switch can report that, so state an "
            "all-gather's."
        )
    nic_gb_per_s = (cluster.nic_gbps_per_node or 0) / 8
    if 0 < nic_gb_per_s < (cluster.nic_busbw_gb_per_s or 0):
        notes.append(
            f"cluster.nic_busbw_gb_per_s={cluster.nic_busbw_gb_per_s:g} is more than the NICs' "
            f"{nic_gb_per_s:g} GB/s. It is used all the same. Check that it is in GB/s, and not "
            "that of an all-reduce on two nodes; or else raise cluster.nic_gbps_per_node."
        )
    return notes


def _tests_in(path: str) -> list[NcclTest]:
    try:
        tests = parse_tests(read_log(user_path(path), SEARCHED_BYTES))
    except OSError as error:
        raise BadInput(
            f"cluster.nccl_tests={path} cannot be read: {error.strerror}. Name a log of nccl-tests."
        ) from error
    if not tests:
        raise BadInput(f"cluster.nccl_tests={path} has no results of nccl-tests. {HOW_TO_MEASURE}")
    return tests


def _key_of(test: NcclTest, cluster: Cluster) -> str:
    stays_on_the_links = test.nodes == 1 or test.ranks <= (cluster.link_domain or 0)
    return "link_busbw_gb_per_s" if stays_on_the_links else "nic_busbw_gb_per_s"


def _fault_of(test: NcclTest, cluster: Cluster) -> str | None:
    """Return why a test does not tell this cluster's bandwidth, as the rest of a sentence."""
    if test.ranks == 0:
        return f"lacks the `Rank` lines that say where it ran. {HOW_TO_MEASURE}"
    if test.ranks == 1:
        return (
            "ran on one GPU, and so used no link. Pass `-g 8` for 8 GPUs, or build nccl-tests "
            "with MPI=1."
        )
    if test.groups > 1:
        return f"split its ranks into {test.groups} groups. Run it without NCCL_TESTS_SPLIT."
    if test.operation == "other":
        return f"is not an all-gather, a reduce-scatter or an all-reduce. {HOW_TO_MEASURE}"
    if test.largest_bytes < SMALLEST_USEFUL_BYTES or not test.busbw_gb_per_s:
        largest = format_bytes(test.largest_bytes)
        return f"stops at {largest}, where latency hides the bandwidth. {HOW_TO_MEASURE}"
    if _key_of(test, cluster) == "link_busbw_gb_per_s":
        return None
    if test.ranks != test.nodes * cluster.devices_per_node:
        return (
            f"has {test.ranks} ranks on {test.nodes} nodes, and a node has "
            f"cluster.devices_per_node={cluster.devices_per_node}. Set that, or use every GPU."
        )
    may_be_a_tree = test.operation == "all_reduce" and not test.ring_is_forced
    if may_be_a_tree and test.nodes == 2 and test.ranks > 2:
        return (
            "is an all-reduce on two nodes, whose tree can report twice what the NICs carry. "
            "Run all_gather_perf, or use three nodes or more."
        )
    return None


def _note_on(test: NcclTest, key: str, cluster: Cluster) -> str:
    note = (
        f"From nccl-tests on {test.ranks} GPUs, at {format_bytes(test.largest_bytes)}: "
        f"cluster.{key}={getattr(cluster, key):g}."
    )
    if getattr(cluster, key) != round(test.busbw_gb_per_s, 2):
        note += f" Its all-reduce reports {test.busbw_gb_per_s:g}, with the switch's help."
    if test.largest_bytes < PLATEAU_BYTES:
        note += " Fast links reach more at 1 GiB."
    # ROCm's names often say nothing of the part.
    if cluster.platform == "cuda" and not gpu_called(test.device_name).is_device(cluster.device):
        note += f" It ran on {test.device_name}, and this cluster has {cluster.device}."
    return note
