"""The blocks of hybrids agree with transformers' own modules."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autotune.inputs.config.models import build_model
from support.hybrids import TWINS


def built(twin):
    config = AutoConfig.for_model(twin.model_type, **twin.config)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("twin", TWINS.values(), ids=TWINS)
def test_each_layer_has_the_parameters_of_transformers(twin):
    with torch.device("meta"):
        real = built(twin)
    model = build_model(twin.keys)

    counts = [sum(weight.numel() for weight in layer.parameters()) for layer in real.model.layers]
    assert [layer.parameters for layer in model.stack.layers] == counts
    assert model.parameters == real.num_parameters()
