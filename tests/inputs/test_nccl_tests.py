"""Logs of nccl-tests give a cluster its achieved bandwidths. These are made up, in its layouts."""

import pytest

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.nccl_tests import parse_tests
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, MIB

OLD, ROOTED, NAMED = "no root column", "a root column", "the program's name"


def log_of(program, busbw, *, nodes=1, per_node=8, largest=GIB, layout=ROOTED):
    ranks = nodes * per_node
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1}.get(program, 1 - 1 / ranks)
    factor = factor or 1
    lines = [f"# Collective test starting: {program}_perf"] if layout == NAMED else []
    lines += [f"# nThread 1 nGpus 1 minBytes 8 maxBytes {largest} step: 2(factor)", "#"]
    group = "" if layout == OLD else "Group  0 "
    for rank in range(ranks):
        node, device = divmod(rank, per_node)
        lines.append(
            f"#  Rank {rank:2} {group}Pid {4100 + rank:6} on     node-{node} device {device:2} "
            "[0x1b] NVIDIA H100 80GB HBM3"
        )
    lines.append("#       size         count      type   redop    root     time   algbw   busbw")
    if program == "all_reduce":
        redop = "sum" if layout == OLD else "sum      -1"
    else:
        redop = "" if layout == OLD else "none      -1"
    errors = "2e-07" if layout == OLD else "0"
    for size, rate in ((largest // 64, busbw / 3), (largest, busbw)):
        time_us = size / (rate / factor) / 1e3
        time = f"{time_us:7.0f}" if time_us >= 10_000 else f"{time_us:7.1f}"
        half = f"{time}  {rate / factor:6.2f}  {rate:6.2f}"
        in_place = "N/A" if program == "alltoall" else errors
        lines.append(
            f"{size:12}  {size // 4:12}  float  {redop}  {half}  {errors}  {half}  {in_place}"
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.5", ""])


def load(here, *logs, words="cluster=h100 cluster.devices=32"):
    names = [f"{number}.log" for number in range(len(logs))]
    for name, log in zip(names, logs, strict=True):
        (here / name).write_text(log)
    return load_request(["model=gpt2", *words.split(), f"cluster.nccl_tests={','.join(names)}"])


@pytest.mark.parametrize("layout", [OLD, ROOTED, NAMED])
@pytest.mark.parametrize("label", ["", " 0: ", "[1,0]<stdout>:", "2025-03-01T10:00:00.5Z "])
@pytest.mark.parametrize("busbw", [2.4, 361.5])
def test_each_layout_is_read_behind_a_launchers_labels(layout, label, busbw):
    programs = {"all_reduce": "all_reduce", "all_gather": "ring", "alltoall": "other"}
    text = "".join(log_of(name, busbw, nodes=3, layout=layout) for name in programs)
    tests = parse_tests("\n".join(label + line for line in text.splitlines()))
    assert [test.operation for test in tests] == list(programs.values())
    assert {(test.ranks, test.nodes, test.busbw_gb_per_s) for test in tests} == {(24, 3, busbw)}


def test_a_row_that_nccls_messages_cut_into_is_skipped():
    cut = "  2147483648  536870912  float  sum  -1 node-0:41:41 [0] NCCL INFO 12 1.00 9.00 0\n"
    [test] = parse_tests(log_of("all_reduce", 300) + cut)
    assert (test.largest_bytes, test.busbw_gb_per_s) == (GIB, 300)


def test_logs_set_both_bandwidths_and_a_saved_config_does_not_need_them(here):
    request = load(here, log_of("all_gather", 340), log_of("all_reduce", 150, nodes=4))
    saved = to_config(request)["cluster"]
    assert (saved["link_busbw_gb_per_s"], saved["link_busbw_devices"]) == (340, 8)
    assert saved["nic_busbw_gb_per_s"] == 150
    assert "nccl_tests" not in saved
    assert "cluster.nic_busbw_gb_per_s=150" in " ".join(request.notes)


def test_the_switchs_help_is_taken_out_of_an_all_reduce(here):
    assert load(here, log_of("all_reduce", 481)).problem.cluster.link_busbw_gb_per_s == 370
    four = load(here, log_of("all_reduce", 360, per_node=4))
    assert four.problem.cluster.link_busbw_gb_per_s == 360


def test_trays_of_one_rack_measure_its_links(here):
    request = load(here, log_of("all_gather", 680, nodes=4, per_node=4), words="cluster=gb200")
    cluster = request.problem.cluster
    assert (cluster.link_busbw_gb_per_s, cluster.nic_busbw_gb_per_s) == (680, None)
    assert "It ran on NVIDIA H100 80GB HBM3" in " ".join(request.notes)


def test_a_two_node_all_reduce_counts_only_as_a_ring(here):
    tree = log_of("all_reduce", 487, nodes=2)
    with pytest.raises(BadInput, match="twice what the NICs carry"):
        load(here, tree)
    both = load(here, tree + log_of("all_gather", 350, nodes=2))
    assert both.problem.cluster.nic_busbw_gb_per_s == 350
    ring = log_of("all_reduce", 360, nodes=2) + "NCCL INFO NCCL_ALGO set by environment to Ring\n"
    assert load(here, ring).problem.cluster.nic_busbw_gb_per_s == 360


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("hello\n", "has no results"),
        (log_of("all_reduce", 200, largest=32 * MIB), "latency hides the bandwidth"),
        (log_of("all_reduce", 900, per_node=1), "ran on one GPU"),
        (log_of("broadcast", 300), "is not an all-gather"),
        (log_of("all_gather", 45, nodes=4, per_node=1), "has 4 ranks on 4 nodes"),
        (log_of("all_gather", 300).replace("Rank", ""), "lacks the `Rank` lines"),
        (log_of("all_gather", 300).replace("7 Group  0", "7 Group  1"), "into 2 groups"),
    ],
    ids=range(7),
)
def test_a_log_that_does_not_tell_the_bandwidth_is_refused(here, log, message):
    with pytest.raises(BadInput, match=rf"cluster\.nccl_tests=0\.log .*{message}"):
        load(here, log)


def test_a_bandwidth_above_the_nics_gets_a_note():
    request = load_request(["model=gpt2", "cluster=h100", "cluster.nic_busbw_gb_per_s=487"])
    assert "more than the NICs' 400 GB/s" in " ".join(request.notes)
