"""A command of torchtitan 0.4 is read by its own loader, and edited from a module that wraps it."""

import sys
from pathlib import Path

import pytest

from autotune.inputs.commands.torchtitan.model import parts_of
from autotune.inputs.commands.torchtitan.resolve import resolved_config
from support.exports import exported, targets_environment
from support.launches import Tuning

pytestmark = pytest.mark.heavy
RECIPES = """
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.transform import TokenDispatcherTransform
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

def latent():
    config = deepseek_v3_debugmodel()
    config.parallelism.expert_parallel_degree = 2
    config.training.disable_cuda_graphs = True
    deepep = TokenDispatcherTransform(
        dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank=4096
    )
    config.model = deepep.transform(config.model)
    config.dataloader.max_num_documents = 32
    config.training.num_tokens_per_microbatch_per_dp_rank = 4096
    config.checkpointer = CheckpointManager.Config()
    return config
"""


@pytest.fixture(autouse=True)
def release(here, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", targets_environment("torchtitan-0.4")["PYTHONPATH"])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


@pytest.mark.parametrize(
    "words",
    [
        "model=qwen3-30b-a3b recipe.ep=8 recipe.tp=2 recipe.recompute=selective",
        pytest.param("model=llama3-8b recipe.pp=2 recipe.cp=2", marks=pytest.mark.exhaustive),
        pytest.param("model=gpt-oss-20b recipe.recompute=full", marks=pytest.mark.exhaustive),
    ],
)
def test_an_export_is_read_back(here, words):
    job = f"{words} cluster=h100 cluster.devices=16 framework=torchtitan"
    estimate = exported(job, here / "export", None).estimate
    tuning = Tuning("bash export/launch.sh")
    assert tuning.baseline.label == estimate.recipe.label
    assert tuning.problem.model.parameters == estimate.problem.model.parameters
    assert tuning.problem.job.global_batch == estimate.problem.job.global_batch
    assert "No estimate includes" not in tuning.notes


def test_a_trial_has_the_recipe_at_the_same_global_batch_and_saves_nothing(here):
    (here / "mine.py").write_text(RECIPES)
    tuning = Tuning(
        "torchrun --nproc-per-node 8 -m torchtitan.train --module mine --config latent "
        "--resume-step 5 --output-dir runs"
    )
    assert (tuning.baseline.micro_batch, tuning.problem.job.global_batch) == (2, 16)
    assert (tuning.problem.model.experts, tuning.problem.model.router) == (8, "sigmoid")
    assert "torchtitan 0.4 builds the rest into each layer's config" in tuning.notes
    assert tuning.draft().command == tuning.stack.command

    draft = tuning.draft(micro_batch=1, recompute="full", zero=2)
    tuning.stack.isolate(draft, here / "scratch")
    draft.folder.mkdir()
    for name, text in draft.files.items():
        (draft.folder / name).write_text(text)
    config = resolved_config(draft.command)

    assert config["training"]["num_tokens_per_microbatch_per_dp_rank"] == 2048
    assert config["training"]["num_tokens_per_train_step"] == 16 * 2048
    assert config["dataloader"]["max_num_documents"] == 16
    capacities = [part.get("num_max_tokens_per_rank") for part in parts_of(config["model"])]
    assert set(filter(None, capacities)) == {2048}
    assert config["activation_remat"]["save_regions"] == []
    assert config["parallelism"]["fsdp_reshard_after_forward"] == "never"
    assert (config["checkpointer"], config["dump_folder"]) == (None, str(here / "scratch"))
