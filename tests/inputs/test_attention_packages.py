"""What is installed is known for this machine, and assumed for any other."""

import pytest

from autotune.inputs.machine import host
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB
from autotune.search.space import legal_space
from support.requests import request_of

H100 = host.Gpu("NVIDIA H100 80GB HBM3", "cuda", 79 * GIB, bf16=True, capability=(9, 0))
ONE_LAYOUT = "model=tiny parallelism=none memory=none recipe.micro_batch=1"


@pytest.fixture
def h100s_with_flash4(monkeypatch):
    monkeypatch.setattr(host, "gpus", lambda: (H100,) * 8)
    monkeypatch.setattr(host, "attention_packages", lambda: ("flash-attn-4",))


def kernels_and_notes(words):
    request = request_of(f"{ONE_LAYOUT} {words}")
    recipes = legal_space(request.problem, request.axes, for_trials=True).recipes
    return recipes.values_of("attention_kernel"), " ".join(request.notes)


@pytest.mark.parametrize("cluster", ["local", "h100"])
def test_this_machine_leaves_out_or_refuses_what_it_lacks(h100s_with_flash4, cluster):
    kernels, notes = kernels_and_notes(f"cluster={cluster} recipe.attention_kernel=auto")
    assert kernels == {"flash", "flash2", "flash4", "cudnn", "flex", "math"}
    assert "Left out: flash3 needs flash-attn-3" in notes
    assert "assumes that the cluster has" not in notes
    with pytest.raises(BadInput, match=r"python setup\.py install"):
        kernels_and_notes(f"cluster={cluster} recipe.attention_kernel=flash3")


def test_another_cluster_says_what_it_assumes(h100s_with_flash4):
    kernels, notes = kernels_and_notes("cluster=h200 recipe.attention_kernel=auto")
    assert {"flash3", "flash4"} <= kernels
    assert "assumes that the cluster has flash-attn-3 and flash-attn-4 installed" in notes
    assert "The rate of flash4 on h200 is assumed" in notes
    assert "here torch may run it as cudnn" in notes


def test_a_case_is_left_out_for_a_package_that_this_machine_lacks(h100s_with_flash4):
    request = request_of("experiment=smoke cluster=h100")
    kernels = {case.recipe.attention_kernel for case in request.cases}
    assert kernels == {"flash", "flash2", "flash4", "cudnn", "flex", "math"}


def test_a_released_kernel_does_not_ask_torch_for_the_gpus(monkeypatch):
    monkeypatch.setattr(host, "gpus_of_kind", lambda _: pytest.fail("Torch was asked."))
    assert kernels_and_notes("cluster=h100 recipe.attention_kernel=math")[0] == {"math"}


def test_its_packages_may_be_stated():
    words = "cluster=h200 recipe.attention_kernel=auto cluster.attention_packages="
    assert kernels_and_notes(f"{words}[]")[0] == {"flash", "flash2", "cudnn", "flex", "math"}
    assert "flash3" in kernels_and_notes(f"{words}flash-attn-3")[0]
