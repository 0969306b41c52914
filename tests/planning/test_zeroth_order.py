"""A plan confirms that zeroth-order fine-tuning fits OPT-175B on one small device."""

from pathlib import Path

import pytest

import autotune
from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.schema.errors import NothingFits
from autotune.schema.units import GIB

EXAMPLES = Path(__file__).parents[2] / "examples/techniques"
OPT = (
    "model=opt-175b cluster=rtx4090 cluster.devices=1 cluster.memory=18GB job.seq_len=2048 "
    "job.global_batch=1 recipe.technique=zeroth_order"
)
LAYER_BYTES = 2 * 12 * 12288**2


def explained(words):
    return explain(load_request(f"{OPT} {words}".split(), config_dir=EXAMPLES, one_recipe=True))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_opt_175b_fits_in_18_gb_with_three_layers_on_the_device(precision):
    explanation = explained(f"cluster.host_memory=512GiB recipe.precision={precision}")
    fullest = explanation.account.fullest
    assert fullest.memory_bytes["gathered"] == pytest.approx(3 * LAYER_BYTES, rel=1e-3)
    assert fullest.peak_bytes + fullest.context_bytes < 18e9
    assert explanation.estimate.prediction.fit_probability > 0.8


def test_it_does_not_fit_beside_a_host_that_cannot_hold_the_layers():
    assert 96 * LAYER_BYTES > 256 * GIB
    assert explained("cluster.host_memory=256GiB").estimate.prediction.fit_probability < 0.05


def test_a_plan_blames_the_host_when_only_that_is_too_small():
    with pytest.raises(NothingFits, match=r"^Nothing fits in the host\. .* as low as 12\.98 GiB"):
        autotune.plan(*OPT.split(), config_dir=EXAMPLES)
