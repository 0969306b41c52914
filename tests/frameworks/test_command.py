"""A trial of `trainer=command` gets an export that logs every step, which real parsers accept."""

import json
from dataclasses import replace

import pytest

from autotune.frameworks.legality import completed
from autotune.frameworks.megatron.limits import selective_modules
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.recipe import expert_tp_size
from autotune.tuning.runners.command.trial_command import trial_command
from support.exports import drawn, run_parser

JOB = "cluster=h100 cluster.devices=16 job.seq_len=1024 job.global_batch=64"
TORCHRUN = "torchrun --nnodes {nodes} --nproc-per-node {devices_per_node}"
MEGATRON = (
    f"{TORCHRUN} pretrain_gpt.py {{flags}} "
    "--mock-data --tokenizer-type NullTokenizer --train-iters {steps}"
)


def trial(framework, template, folder, recipe=None, model="llama3-8b"):
    request = load_request(
        [f"model={model}", *JOB.split(), f"framework={framework}", f"trainer.command={template}"]
    )
    recipe = recipe or completed(
        request.problem, {"precision": "bf16", "micro_batch": 2}, checked=True
    )
    return trial_command(request, recipe, folder)


def test_deepspeed_gets_a_config_that_logs_every_step(here):
    command, files = trial("deepspeed", "train.py {flags} --again {config}", here)
    path, config = str(here / "ds_config.json"), json.loads(files["ds_config.json"])
    assert command.words == ("train.py", "--deepspeed", "--deepspeed_config", path, "--again", path)
    assert config["train_micro_batch_size_per_gpu"] == 2
    assert (config["steps_per_print"], config["log_level"]) == (1, "INFO")
    assert not list(here.iterdir())


def test_torchtitans_module_is_on_the_path_before_the_users_own(here):
    command, files = trial(
        "torchtitan", "PYTHONPATH=/theirs torchrun -m torchtitan.train {flags}", here
    )
    assert command.environment["PYTHONPATH"] == f"{here}:/theirs"
    assert f"{command.words[command.words.index('--module') + 1]}.py" in files


def test_the_launch_script_has_the_log_flags_too(here):
    command, files = trial("megatron", "srun bash {launch} pretrain_gpt.py", here)
    assert command.words[2] == str(here / "launch.sh")
    assert "--log-interval 1" in files["launch.sh"]


def test_megatron_has_no_config_file(here):
    with pytest.raises(BadInput, match=r"use \{flags\}"):
        trial("megatron", "train.py {config}", here)


def parsed(target, trials, folder):
    """Return what the parser found in each trial's command, and all that it printed."""
    launches = [{"argv": command.words, "env": command.environment} for command, _ in trials]
    findings, printed = run_parser(target, launches, folder)
    assert not [found["error"] for found in findings if "error" in found]
    return findings, printed


@pytest.mark.heavy
def test_torchtitan_takes_the_log_flag(tmp_path):
    template = f"PYTHONPATH= {TORCHRUN} -m torchtitan.train {{flags}} --training.steps 9"
    command, files = trial("torchtitan", template, tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    [found], _ = parsed("torchtitan", [(command, files)], tmp_path)
    assert (found["metrics"]["log_freq"], found["training"]["steps"]) == (1, 9)


def as_megatron_says_it(problem, recipe):
    """Return the same run, in the one spelling that Megatron's arguments have for it."""
    if recipe.shard_group == problem.dp(recipe) * recipe.cp:
        recipe = replace(recipe, shard_group=None)
    if recipe.expert_tp == expert_tp_size(recipe.tp, recipe.ep, None):
        recipe = replace(recipe, expert_tp=None)
    if recipe.recompute_modules == "core_attn":
        recipe = replace(recipe, recompute="attention", recompute_modules=None)
    if recipe.recompute == "mlp":
        modules = "+".join(selective_modules(problem.model, "mlp", None))
        recipe = replace(recipe, recompute="selective", recompute_modules=modules)
    if recipe.moe_dispatcher == "flex":  # its default back end
        recipe = replace(recipe, moe_dispatcher="deepep")
    if recipe.zero < 2:  # there are no shards to load
        recipe = replace(recipe, sharded_loading=True)
    return recipe


@pytest.mark.heavy
def test_megatron_takes_the_log_flags_and_its_dump_gives_the_recipe_back(tmp_path):
    cases = []
    for model in ("llama3-8b", "qwen3-30b-a3b"):
        recipes = drawn(f"model={model} {JOB} framework=megatron", 15)
        cases += [(model, recipe) for recipe in recipes]
    trials = [trial("megatron", MEGATRON, tmp_path, recipe, model) for model, recipe in cases]
    found, printed = parsed("megatron", trials, tmp_path)
    assert {(args["log_interval"], args["log_memory_interval"]) for args in found} == {(1, 1)}
    misread = {}
    for (model, recipe), dump in zip(cases, printed.split("end of arguments")[:-1], strict=True):
        log = tmp_path / "megatron.log"
        log.write_text(dump)
        words = [
            f"model={model}",
            "cluster=h100",
            "cluster.devices=16",
            "framework=megatron",
            f"baseline={log}",
        ]
        request = load_request(words)
        assert (request.problem.job.seq_len, request.problem.job.global_batch) == (1024, 64)
        problem, read = request.problem, request.baseline
        # Several shares recompute the same layers, and Megatron has only their count.
        assert problem.recomputed(read) == problem.recomputed(recipe), recipe.label
        read = replace(
            read, recompute_share=recipe.recompute_share, stage_recompute=recipe.stage_recompute
        )
        if changes := read.changes_from(as_megatron_says_it(problem, recipe)):
            misread[recipe.label] = changes
    assert misread == {}
