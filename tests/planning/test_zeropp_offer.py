"""A plan offers ZeRO++ where it would beat the best recipe, even if that one is not ZeRO-3."""

import pytest

from support.commands import in_process

JOB = "model=llama3-8b cluster=a100-80gb cluster.devices=32 job.global_batch=64"


@pytest.mark.parametrize(("gbps", "is_offered"), [(25, True), (3200, False)])
def test_a_plan_offers_it_only_behind_a_slow_network_and_never_picks_it(gbps, is_offered):
    words = f"{JOB} framework=deepspeed recipe.tp=1 recipe.pp=1 recipe.cp=1"
    text = in_process("plan", *words.split(), f"cluster.nic_gbps_per_node={gbps}").stdout
    assert ("recipe.collective_dtype=int8" in text) == is_offered
    [best] = [line for line in text.splitlines() if line.startswith("Best:")]
    assert "int8" not in best
