"""Where ZeRO++ is legal, and what the prior charges for it."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import check_recipe, completed
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import heaviest_candidates
from autotune.priors.predict import predict
from autotune.priors.time.data_parallel import DataParallel
from autotune.priors.time.zeropp import ZeroPlusPlus
from autotune.schema.errors import BadInput
from support.requests import request_of

JOB = "model=llama3-8b cluster=a100-80gb cluster.devices=32 job.global_batch=64"
INT8 = {"zero": 3, "collective_dtype": "int8", "precision": "bf16"}


def problem_of(words=""):
    settings = dict(word.split("=") for word in f"{JOB} {words}".split())
    return request_of(" ".join(map("=".join, settings.items()))).problem


def stage_of(problem, **fields):
    recipe = completed(problem, fields, checked=True)
    [stage] = heaviest_candidates(Layouts(problem, Recipes.of([recipe])))
    return stage


@pytest.mark.parametrize(
    ("words", "fields", "reason"),
    [
        ("", {"zero": 2}, "zero=3"),
        ("", {"tp": 2}, "among all ranks"),
        ("", {"pp": 2}, "among all ranks"),
        ("", {"shard_group": 8}, "among all ranks"),
        ("model=mixtral-8x7b", {"ep": 2}, "among all ranks"),
        ("cluster.devices=1", {}, "one device sends nothing"),
        ("job.adapter=qlora", {}, "already gathers its weights in 4 bits"),
        ("framework=torchtitan", {}, "sharding_backend=deepspeed"),
        ("framework=transformers", {"sharding_backend": "fsdp2"}, "sharding_backend=deepspeed"),
        ("", {"offload": "optimizer"}, "collectives of its own"),
    ],
)
def test_what_it_cannot_join_is_refused_with_the_reason(words, fields, reason):
    problem = problem_of(words)
    with pytest.raises(BadInput, match=f"collective_dtype=int8 is illegal: .*{reason}"):
        check_recipe(problem, completed(problem, INT8 | fields), for_trials=True)


def test_a_quarter_of_the_traffic_between_nodes_is_left_as_in_the_paper():
    problem = problem_of("framework=deepspeed cluster.nic_gbps_per_node=1")
    plain_s = DataParallel(stage_of(problem, zero=3, precision="bf16")).collectives_s()
    quantised_s = DataParallel(stage_of(problem, **INT8, secondary_shard_group=8)).collectives_s()
    # Of 4 nodes, an all-to-all sends 3/4 of its bytes out, and a ring of 32 ranks 31/32.
    expected = (0.5 + 0.25 * (3 / 4) / (31 / 32)) / 3
    assert quantised_s / plain_s == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("devices", "share"), [(8, 0), (32, 1), (24, 0.131)])
def test_gradients_go_in_blocks_only_across_nodes_and_if_the_ranks_divide_them(devices, share):
    problem = problem_of(f"cluster.devices={devices} job.global_batch=96")
    # Of Llama 3's sides, 3 divides only the vocabulary, and its two matrices are 13% of it.
    quantised = ZeroPlusPlus(stage_of(problem, **INT8)).quantised_gradients
    assert quantised / problem.model.parameters == pytest.approx(share, abs=0.001)


@pytest.mark.parametrize("framework", ["native", "deepspeed"])
@pytest.mark.parametrize(("gbps", "is_faster"), [(25, True), (3200, False)])
def test_it_gains_on_a_slow_network_and_its_kernels_lose_on_a_fast_one(framework, gbps, is_faster):
    problem = problem_of(f"framework={framework} cluster.nic_gbps_per_node={gbps}")
    quantised = completed(problem, INT8 | {"micro_batch": 2}, checked=True)
    plain = replace(quantised, collective_dtype=None)
    both = predict(problem, [plain, quantised])
    assert (both[quantised].step_time_s < both[plain].step_time_s) == is_faster
    assert both[plain].step_time_s == predict(problem, [plain])[plain].step_time_s
