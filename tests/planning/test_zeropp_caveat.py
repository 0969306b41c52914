"""The output says which gradients ZeRO++ sends whole."""

import pytest

from support.commands import in_process

RECIPE = "recipe.zero=3 recipe.collective_dtype=int8 recipe.micro_batch=1 recipe.recompute=full"


@pytest.mark.parametrize(
    ("devices", "caveat"),
    [
        (8, "ZeRO++: on one node it quantises only the weights"),
        (24, "ZeRO++: it sends 87% of the gradients whole"),
        (32, None),
    ],
)
def test_explain_says_when_gradients_are_not_quantised(devices, caveat):
    words = f"model=llama3-8b cluster=h100 cluster.devices={devices} job.global_batch=96 {RECIPE}"
    text = " ".join(in_process("explain", *words.split()).stdout.split())
    assert caveat in text if caveat else "ZeRO++:" not in text
