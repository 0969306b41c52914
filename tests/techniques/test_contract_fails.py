"""The contract suite passes a plug-in with new parameters, and fails those that break it."""

import re
from pathlib import Path

import pytest

from support import plugin_contract as contract

pytestmark = pytest.mark.heavy

MANUAL = Path(__file__).parents[2] / "docs" / "plugins.md"
SOURCE = """
from autotune.schema.technique import Cost, Technique

class Broken(Technique):
    name, lossy, matrices = "broken", {lossy}, ("mlp.*",)
{body}
"""
DOUBLES_A_GRADIENT = """
    def gradients(self, output_gradient, inputs, weight):
        return output_gradient @ weight, 2 * output_gradient.T @ inputs
"""
CLAIMS_FEWER_WEIGHTS = """
    def cost(self, problem):
        return Cost(weight_share=0.25)
"""
NORMALISES_ITS_SHARD = """
    def optimizer(self, model, run):
        import torch
        from autotune.trainers.weights import local_shard

        def normalise(*_):
            for weight in model.parameters():
                local_shard(weight.grad).div_(local_shard(weight.grad).norm())

        sgd = torch.optim.SGD(model.parameters(), 0.1)
        sgd.register_step_pre_hook(normalise)
        return sgd
"""
REFUSES_EVERYTHING = """
    def refusal(self, problem):
        return "it needs a wider model" if problem.model.hidden < 96 else None
"""
ADDS_A_BUFFER = """
    def change_model(self, model, run):
        import torch

        model.layers[0].register_buffer("mask", torch.ones(4))
"""


def plugin_of(folder, body="", lossy=True):
    file = folder / "broken.py"
    file.write_text(SOURCE.format(lossy=lossy, body=body))
    return contract.Subject(file)


@pytest.mark.parametrize(("lossy", "body"), [(False, DOUBLES_A_GRADIENT), (True, "")])
def test_a_lie_about_lossy_fails(tmp_path, ranks, lossy, body):
    with pytest.raises(AssertionError, match=f"It says {lossy=}"):
        contract.check_lossy(plugin_of(tmp_path, body, lossy), ranks)


def test_a_lie_about_memory_fails(tmp_path, ranks):
    with pytest.raises(AssertionError, match="Its cost predicts"):
        contract.check_memory(plugin_of(tmp_path, CLAIMS_FEWER_WEIGHTS), ranks)


def test_a_layout_that_breaks_it_fails(tmp_path, ranks):
    with pytest.raises(AssertionError, match="rule that out"):
        contract.check_layout(plugin_of(tmp_path, NORMALISES_ITS_SHARD), ranks, "fsdp")


def test_refusing_the_suite_s_jobs_fails_until_they_get_its_settings(tmp_path, ranks):
    plugin = plugin_of(tmp_path, REFUSES_EVERYTHING, lossy=False)
    with pytest.raises(pytest.fail.Exception, match="it needs a wider model"):
        contract.check_layout(plugin, ranks, "fsdp")
    contract.check_lossy(contract.Subject(plugin.file, "model.hidden=128"), ranks)


def test_a_buffer_that_would_lose_its_values_is_refused(tmp_path, ranks):
    outcome = ranks.train(plugin_of(tmp_path, ADDS_A_BUFFER).run(contract.ON_A_CPU))
    assert "adds the buffer layers.0.mask" in outcome.message


def test_the_manual_s_new_parameters_train_in_16_bits_as_their_cost_says(tmp_path, ranks):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    [source] = [block for block in blocks if "class Factored" in block]
    file = tmp_path / "factored.py"
    file.write_text(source)
    contract.check_memory(contract.Subject(file), ranks, master_weights=False)
