"""A command says what is wrong, and nothing that does not apply."""

import pytest

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from support.commands import in_process


@pytest.mark.parametrize("name", ["export", "shape"])
def test_a_command_that_takes_no_training_command_names_those_that_do(here, name):
    done = in_process(name, "cluster=h100", "--", "trl", "sft", "--config", "sft.yaml", status=2)
    assert "takes no command after --. These do: sweep, plan" in done.stderr


@pytest.mark.parametrize(("framework", "is_noted"), [("trl", False), ("transformers", True)])
def test_whole_logits_are_noted_only_where_the_loss_is_not_fused(framework, is_noted):
    words = ["model=qwen3-8b", "cluster=h100", "job.task=dpo", f"framework={framework}"]
    notes = load_request(words).notes
    assert any("all the logits are held" in note for note in notes) == is_noted


def test_a_named_model_silences_the_note_on_the_commands_own(here):
    command = ["trl", "sft", "--model_name_or_path", "./missing", "--max_length", "512"]
    [request] = load_plan_requests(["model=qwen3-8b", "cluster=h100"], command, None)
    assert not any("cannot be read" in note for note in request.notes)
