"""Which trainer is chosen, with a machine that is made up."""

import pytest

from autotune.inputs.config.request import load_request
from autotune.inputs.machine import host
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.units import GIB
from autotune.tuning.fidelity import choose_fidelity
from autotune.tuning.preflight import find_candidates

H100 = host.Gpu("NVIDIA H100 80GB HBM3", "cuda", 80 * GIB, bf16=True, capability=(9, 0))
A100 = host.Gpu("NVIDIA A100-SXM4-80GB", "cuda", 80 * GIB, bf16=True, capability=(8, 0))
JOB = "model=llama3-8b cluster=h100 parallelism=data"


@pytest.fixture
def ladder_on(monkeypatch):
    def ladder_on(gpus, words, nodes=None):
        monkeypatch.setattr(host, "gpus", lambda: tuple(gpus))
        request = load_request(f"{JOB} {words}".split())
        return choose_fidelity(request, find_candidates(request, Observer()), nodes)

    return ladder_on


@pytest.mark.parametrize(
    ("gpus", "words", "first", "whole", "worker_group", "worker_groups"),
    [
        (1, "cluster.devices=512", "slice", False, 1, 1),
        (4, "cluster.devices=8", "slice", False, 1, 4),
        (8, "cluster.devices=8", "slice", True, 8, 1),
        (8, "cluster.devices=8 trainer.screen=false", "full", True, 8, 1),
        (8, "cluster.devices=8 trainer=full", "full", True, 8, 1),
        (8, "cluster.devices=8 trainer=slice", "slice", False, 1, 4),
        (8, "cluster.devices=8 trainer=slice search.trials=20", "slice", False, 1, 8),
        (8, "cluster.devices=8 search.trials=3", "full", True, 8, 1),
        (8, "cluster.devices=8 search.objective=throughput,memory", "full", True, 8, 1),
        (8, "cluster.devices=8 trainer.entry=mine.train", "full", True, 8, 1),
        (8, "cluster.devices=2 model=tiny", "full", True, 2, 4),
        (0, "cluster.devices=512 trainer=trace search.concurrency=1", "trace", False, 1, 1),
    ],
)
def test_it_uses_what_is_at_hand(ladder_on, gpus, words, first, whole, worker_group, worker_groups):
    fidelity = ladder_on([H100] * gpus, words)
    assert (
        fidelity.first,
        fidelity.whole,
        fidelity.worker_group.devices,
        fidelity.worker_groups,
    ) == (first, whole, worker_group, worker_groups)
    assert bool(fidelity.reason) == ("trainer=" not in words and "entry" not in words)


def test_a_ray_cluster_that_is_too_small_gives_slices(ladder_on):
    assert not ladder_on([], "cluster.devices=16 ray.address=auto", [8, 4]).whole
    assert ladder_on([], "cluster.devices=16 ray.address=auto", [8, 8]).whole
    with pytest.raises(BadInput, match="the Ray cluster has none"):
        ladder_on([], "cluster.devices=16 ray.address=auto", [0, 0])


@pytest.mark.parametrize("words", ["", "trainer=slice"])
def test_one_kind_of_device_never_stands_in_for_another(ladder_on, words):
    with pytest.raises(BadInput, match=r"(?s)torch sees 8 GPUs \(a100-80gb\).*trainer=trace"):
        ladder_on([A100] * 8, words)


def test_full_trials_need_the_whole_cluster(ladder_on):
    with pytest.raises(BadInput, match="trainer=slice needs one"):
        ladder_on([H100], "trainer=full")
