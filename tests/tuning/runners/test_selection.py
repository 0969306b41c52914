"""The runners are chosen by the devices at hand, on a machine that is made up."""

from contextlib import ExitStack, nullcontext

import pytest

from autotune.inputs.config.request import load_request
from autotune.inputs.machine import host
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.units import GIB
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners import selection

H100 = host.Gpu("NVIDIA H100 80GB HBM3", "cuda", 80 * GIB, bf16=True, capability=(9, 0))
A100 = host.Gpu("NVIDIA A100-SXM4-80GB", "cuda", 80 * GIB, bf16=True, capability=(8, 0))
JOB = "model=llama3-8b cluster=h100 parallelism=data"


@pytest.fixture
def runners_on(monkeypatch):
    def runners_on(gpus, words, ray_nodes=None):
        monkeypatch.setattr(host, "gpus", lambda: tuple(gpus))
        monkeypatch.setattr(selection, "joined", lambda request: nullcontext(ray_nodes))
        request = load_request(f"{JOB} {words}".split())
        return selection.choose_runners(request, find_candidates(request, Observer()), ExitStack())

    return runners_on


@pytest.mark.parametrize(
    ("gpus", "words", "fidelity", "has_full_trials", "group_devices", "max_groups"),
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
def test_it_uses_what_is_at_hand(
    runners_on, gpus, words, fidelity, has_full_trials, group_devices, max_groups
):
    runners = runners_on([H100] * gpus, words)
    workers = runners.search.workers
    assert (runners.search.fidelity, runners.full is not None) == (fidelity, has_full_trials)
    assert (workers.group_cluster.devices, workers.max_groups) == (group_devices, max_groups)
    assert runners.full is None or runners.full.workers is workers
    assert bool(runners.reason) == ("trainer=" not in words and "entry" not in words)


def test_a_ray_cluster_that_is_too_small_gives_slices(runners_on):
    assert runners_on([], "cluster.devices=16 ray.address=auto", [8, 4]).full is None
    assert runners_on([], "cluster.devices=16 ray.address=auto", [8, 8]).full is not None
    with pytest.raises(BadInput, match="the Ray cluster has none"):
        runners_on([], "cluster.devices=16 ray.address=auto", [0, 0])


@pytest.mark.parametrize("words", ["", "trainer=slice"])
def test_one_kind_of_device_never_stands_in_for_another(runners_on, words):
    with pytest.raises(BadInput, match=r"(?s)torch sees 8 GPUs \(a100-80gb\).*trainer=trace"):
        runners_on([A100] * 8, words)


def test_full_trials_need_the_whole_cluster(runners_on):
    with pytest.raises(BadInput, match="trainer=slice needs one"):
        runners_on([H100], "trainer=full")
