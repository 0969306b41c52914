"""Calibrations made up from a cluster whose rates are known."""

from dataclasses import replace

import pytest

from autotune.priors.calibration import calibrated, expected_s
from autotune.priors.inspection import slow_parts
from autotune.priors.network import collective_s
from autotune.priors.rates import achieved_rates
from autotune.schema.calibration import Calibration, CollectiveTiming, LinkTiming, Timing
from autotune.schema.readings import Collective
from support.requests import problem_of

H100 = problem_of("model=tiny cluster=h100 cluster.devices=16").cluster


def calibration_of(cluster):
    timings = [
        *(Timing(work="gemm", shape=(size,) * 3, precision="bf16") for size in (256, 2048, 8192)),
        Timing(work="attention", shape=(32, 8192, 128), precision="bf16"),
        *(
            Timing(work=work, shape=(2**28,))
            for work in ("memory", "host_link", "host_step", "disk")
        ),
    ]
    collectives = [
        Collective(purpose="dp", kind=kind, size_bytes=2**power, ranks=ranks, stride=stride)
        for kind in ("all_reduce", "all_gather")
        for power in (16, 24, 28)
        for ranks, stride in ((8, 1), (16, 1), (2, 8))
    ]
    rates = achieved_rates(cluster)
    return Calibration(
        timings=tuple(
            replace(timing, times_s=(expected_s(cluster, timing),) * 16) for timing in timings
        ),
        collectives=tuple(
            CollectiveTiming(collective=collective, time_s=collective_s(rates, collective))
            for collective in collectives
        ),
        links=(
            *(LinkTiming(ranks=(rank, rank + 1), bytes_per_s=300e9) for rank in range(7)),
            *(LinkTiming(ranks=(rank, rank + 8), bytes_per_s=40e9) for rank in range(8)),
        ),
        places=tuple(f"node{rank // 8}, cuda:{rank % 8}" for rank in range(16)),
    )


def test_the_fit_finds_the_rates_that_gave_the_times_and_keeps_the_vendors_peaks():
    true = {
        "gemm_efficiency": 0.6,
        "gemm_latency_us": 6,
        "flash2_share": 0.5,
        "memory_gb_per_s": 2800,
        "host_link_gb_per_s": 30,
        "host_memory_gb_per_s": 70,
        "disk_gb_per_s": 3,
        "link_efficiency": 0.55,
        "link_latency_us": 30,
        "nic_gbps_per_node": 800,
        "nic_share": 1,
    }
    assert calibrated(H100, calibration_of(H100.with_rates(true))) == pytest.approx(true, rel=0.02)


def test_a_sound_cluster_has_no_slow_part():
    assert slow_parts(H100, calibration_of(H100)) == []


def test_a_slow_device_is_named():
    sound = calibration_of(H100)
    timings = [
        replace(
            timing,
            times_s=tuple(
                time_s * (1.25 if rank == 11 else 1) for rank, time_s in enumerate(timing.times_s)
            ),
        )
        for timing in sound.of("gemm")
    ]
    [part] = slow_parts(H100, replace(sound, timings=(*timings, *sound.timings[len(timings) :])))
    assert part == "rank 11 (node1, cuda:3) has 80% of its peers' rate in matmul"


def test_a_slow_link_is_named_by_its_own_kind():
    sound = calibration_of(H100)
    links = [
        replace(link, bytes_per_s=10e9) if link.ranks == (2, 10) else link for link in sound.links
    ]
    [part] = slow_parts(H100, replace(sound, links=tuple(links)))
    assert part == (
        "the link from rank 2 (node0, cuda:2) to rank 10 (node1, cuda:2) has 25% of its peers' rate"
    )


def test_a_network_that_is_slow_everywhere_is_held_against_the_catalogue():
    [part] = slow_parts(H100, calibration_of(replace(H100, nic_gbps_per_node=100)))
    assert "between nodes" in part
    assert "the catalogue gives h100" in part
