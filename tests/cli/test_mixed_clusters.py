"""Each command works on a mixed cluster, or refuses it with the reason."""

import json
import shlex

import pytest

from autotune.inputs.config.request import load_request
from autotune.search.history import is_same
from autotune.storage.identity import identity_of
from support.commands import in_process

FEW_RECIPES = (
    "model=llama3-8b framework=megatron job.global_batch=64 parallelism=none memory=none "
    "recipe.tp=4,8 recipe.pp=1,2 recipe.micro_batch=1"
)


def planned(words):
    return json.loads(in_process("plan", "--json", *words.split()).stdout)["clusters"][0]


def test_a_plan_names_each_stages_pool_and_finds_like_pools_better_together():
    cluster = planned(f"{FEW_RECIPES} cluster=8xh100+8xh200")

    assert sorted(cluster["stage_pools"]) == ["h100", "h200"]
    assert cluster["pool_link"] == {"gbps_per_node": 100, "fabric": "tcp", "assumed": True}
    assert cluster["better_alone"] is None
    assert [alone["speedup"] < 1 for alone in cluster["pools_alone"]] == [True, True]


def test_behind_a_slow_link_the_faster_pool_alone_is_better_and_its_command_runs():
    words = f"{FEW_RECIPES} cluster=8xa100-80gb+8xh100 cluster.pool_link_gbps_per_node=1"

    cluster = planned(words)
    printed = in_process("plan", *words.split()).stdout

    alone = cluster["pools_alone"][0]
    assert cluster["better_alone"] == alone["pool"] == "h100"
    assert alone["speedup"] == cluster["safest"]["step_time_s"] / alone["best"]["step_time_s"] > 1
    assert "8 x h100 alone is better" in printed
    _, _, *arguments = shlex.split(printed.splitlines()[-1])
    assert planned(" ".join(arguments))["safest"] == alone["best"]


def test_the_settings_for_one_pool_undo_a_stated_placement():
    words = f"{FEW_RECIPES} cluster=8xa100-80gb+8xh100 recipe.stage_devices=h100/a100-80gb"

    settings = planned(words)["pools_alone"][0]["settings"]

    assert planned(" ".join([words, *settings]))["device"] == "h100"


def test_a_precision_that_one_pool_lacks_names_it_and_the_pool_that_has_it():
    words = f"{FEW_RECIPES} cluster=8xh100+8xa100-80gb recipe.precision=fp8"

    error = in_process("plan", *words.split(), status=2).stderr

    assert "a100-80gb lacks" in error
    assert "cluster.only_pool=h100" in error


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("calibrate", "A calibration times one kind of device"),
        ("train", "need ray.address="),
        ("sweep", "need ray.address="),
        ("sweep --dry-run", "need ray.address="),
        ("sweep trainer=slice", "says nothing of the other pools"),
        ("sweep -- python absent.py", "Your own command cannot be tuned on a mixed cluster"),
    ],
)
def test_what_cannot_follow_the_pools_is_refused(here, quick_mlflow, words, reason):
    command, *rest = words.split()

    error = in_process(command, "model=tiny", "cluster=1xh100+1xv100", *rest, status=2).stderr

    assert reason in " ".join(error.split())


def test_pools_of_other_sizes_or_in_another_order_make_another_sweep():
    choices = ("8xh100+16xv100", "16xh100+8xv100", "16xv100+8xh100")

    first, *others = (load_request([f"cluster={choice}"]) for choice in choices)

    for other in others:
        assert identity_of(first) != identity_of(other)
        assert not is_same(first.problem, other.problem)
