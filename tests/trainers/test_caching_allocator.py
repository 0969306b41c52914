"""The model of torch's caching allocator, and the replay of a trace through it."""

from dataclasses import replace
from unittest import mock

import pytest

from autotune.frameworks.legality import completed
from autotune.schema.run import FileRendezvous, Rank
from autotune.schema.units import MIB
from autotune.trainers.proxies import depth
from autotune.trainers.proxies.caching_allocator import OutOfMemory, new_allocator
from autotune.trainers.proxies.reserve import Request, reserve_of
from autotune.trainers.proxies.trace import trace
from support.requests import request_of

both_kinds = pytest.mark.parametrize("expandable", [False, True])


@pytest.mark.parametrize(
    ("size_bytes", "default_mib", "expandable_mib"),
    [(1, 2, 2), (MIB, 2, 2), (MIB + 1, 20, 20), (10 * MIB, 10, 20), (21 * MIB, 22, 40)],
)
def test_a_first_request_reserves_a_whole_segment(size_bytes, default_mib, expandable_mib):
    for expandable, reserved_mib in ((False, default_mib), (True, expandable_mib)):
        allocator = new_allocator(expandable=expandable)
        allocator.allocate(size_bytes)
        assert allocator.reserved_bytes == reserved_mib * MIB


@both_kinds
def test_freed_neighbours_merge_and_serve_a_larger_request(expandable):
    allocator = new_allocator(expandable=expandable)
    first, second, third = (allocator.allocate(6 * MIB) for _ in range(3))
    for block in (first, third, second):
        allocator.free(block)
    allocator.allocate(20 * MIB)
    assert allocator.reserved_bytes == 20 * MIB


def test_a_request_takes_the_smallest_block_that_holds_it():
    allocator = new_allocator(expandable=False)
    blocks = [allocator.allocate(size * MIB) for size in (100, 30, 50)]
    addresses = [block.address for block in blocks]
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(40 * MIB).address == addresses[2]


def test_a_large_block_is_split_only_if_more_than_a_mebibyte_is_left():
    allocator = new_allocator(expandable=False)
    assert allocator.allocate(11 * MIB).size_bytes == 12 * MIB
    assert allocator.allocate(11 * MIB - 1024).size_bytes == 11 * MIB - 1024


@both_kinds
def test_a_stream_cannot_use_what_another_has_cached(expandable):
    allocator = new_allocator(expandable=expandable)
    allocator.free(allocator.allocate(100 * MIB, stream="compute"))
    allocator.allocate(100 * MIB, stream="gather")
    assert allocator.reserved_bytes == 200 * MIB


def test_growing_requests_leave_segments_behind_unless_they_expand():
    requests = []
    for number, size_mib in enumerate((100, 120, 140)):
        requests += [Request(number, size_mib * MIB), Request(number)]
    default, expandable = (reserve_of(requests, expandable=flag) for flag in (False, True))
    assert (default.most_bytes, default.least_bytes) == (220 * MIB, 0)
    assert (expandable.most_bytes, expandable.least_bytes) == (0, 0)


def test_a_small_tensor_pins_a_whole_segment_but_only_its_own_pages():
    def fill(allocator):
        allocator.free(allocator.allocate(200 * MIB))
        larger, _ = allocator.allocate(180 * MIB), allocator.allocate(2 * MIB)
        allocator.free(larger)
        allocator.allocate(240 * MIB)

    with pytest.raises(OutOfMemory):
        fill(new_allocator(expandable=False, limit_bytes=300 * MIB))
    allocator = new_allocator(expandable=True, limit_bytes=300 * MIB)
    fill(allocator)
    assert (allocator.retries, allocator.reserved_bytes) == (1, 260 * MIB)


def traced_stage(words, tmp_path):
    request = request_of(f"model=llama3.2-1b model.layers=8 job.seq_len=2048 {words}")
    recipe = completed(request.problem, {"micro_batch": 1, "zero": 3})
    rank = Rank(index=0, rendezvous=FileRendezvous(path=str(tmp_path / "rendezvous")))
    (traced,) = trace(request.run(replace(recipe, recompute="full")), rank)
    return traced.fullest


@pytest.mark.heavy
def test_a_few_layers_reserve_what_all_of_them_do(tmp_path):
    words = "cluster=h100 cluster.devices=8 job.global_batch=16"
    shallow = traced_stage(words, tmp_path).reserve
    with mock.patch.object(depth, "KEPT_UNITS", 8):
        whole = traced_stage(words, tmp_path).reserve
    assert shallow.most_bytes == pytest.approx(whole.most_bytes, rel=0.05)
    assert 0 < shallow.least_bytes < shallow.most_bytes
    in_segments = traced_stage(f"{words} framework.expandable_segments=false", tmp_path).reserve
    assert in_segments.least_bytes > 2 * shallow.least_bytes
