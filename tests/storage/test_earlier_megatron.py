"""Megatron sweeps from before kernels had names and Muon was balanced run what they ran.

The files in stored/megatron were written by the first release, and by a later one that kept a
baseline's other settings.
"""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from autotune import export
from autotune.frameworks.targets import target_named
from autotune.inputs.commands.stacks import edited, unrun_stack
from autotune.inputs.commands.words import parse_command
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.storage.location import as_resumed, resumed_manifest
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.preflight import find_candidates

STORED = Path(__file__).parents[1] / "stored/megatron"
SWEEP = shlex.split(
    "model=llama3-8b model.layers=4 cluster=h100 cluster.devices=8 job.seq_len=1024 "
    "job.global_batch=16 parallelism=none memory=none recipe.micro_batch=1,2 framework=megatron "
    "trainer=command 'trainer.command=python3 pretrain_gpt.py {flags}' out=old"
)
COMMAND = shlex.split(
    "python3 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --num-attention-heads 8 "
    "--vocab-size 32000 --seq-length 1024 --bf16 --micro-batch-size 1 --global-batch-size 16 "
    "--mock-data --train-iters 100 --optimizer dist_muon --attention-backend flash "
    "--flash-attention-version 3"
)
LOGGED = {
    "tensor_model_parallel_size": 1,
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "seq_length": 1024,
    "data_parallel_size": 8,
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "bf16": True,
    "fp16": False,
    "accumulate_allreduce_grads_in_fp32": True,
    "recompute_granularity": None,
    "optimizer": "adam",
}
CUDNN = {"attention_backend": "AttnBackend.fused"}
FLASH3 = {"attention_backend": "AttnBackend.flash", "flash_attention_version": 3}
LAYER_WISE = {
    "optimizer": "muon",
    "use_distributed_optimizer": False,
    "use_layer_wise_distributed_optimizer": True,
    "layer_wise_param_layout": "padded",
}
ADAM = "--optimizer adam --use-distributed-optimizer"
MUON = "--optimizer muon --use-distributed-optimizer"
FLAG = re.compile(r"--(?:optimizer|\S*attention-[bv]\S+|layer-wise\S+) \w+|--use-distributed-\w+")


def request_of(*words, logged=None):
    if logged:
        lines = [f"  {name} ..... {value}\n" for name, value in (LOGGED | logged).items()]
        Path("run.log").write_text("".join(lines))
        words = (*words, "baseline=run.log")
    return as_resumed(load_sweep_request([*SWEEP, *words], None, None, Observer()))


def candidates(request):
    recipes = find_candidates(request, Observer()).recipes
    return [recipes[row] for row in range(len(recipes))]


def flags_in_trials(request):
    launches = map(target_named("megatron").export, map(request.run_to_export, candidates(request)))
    commands = (" ".join(word for line in launch.command for word in line) for launch in launches)
    return {" ".join(FLAG.findall(command)) for command in commands}


@pytest.fixture(autouse=True)
def script(here):
    (here / "pretrain_gpt.py").touch()


@pytest.mark.parametrize(
    ("name", "logged", "flags"),
    [
        ("first-cudnn", CUDNN, {ADAM}),
        ("later-cudnn", CUDNN, {f"{ADAM} --attention-backend fused"}),
        ("later-flash3", FLASH3, {f"{ADAM} --attention-backend flash"}),
        ("later-layer-wise", LAYER_WISE, {ADAM, "--optimizer muon"}),
    ],
)
def test_a_sweep_with_a_log_for_its_baseline_resumes(name, logged, flags):
    shutil.copytree(STORED / name, "old")
    request = request_of(logged=logged)
    assert resumed_manifest(request)
    assert flags_in_trials(request) == flags


def test_a_kernel_that_is_typed_makes_another_sweep():
    shutil.copytree(STORED / "first-cudnn", "old")
    assert resumed_manifest(request_of("baseline.attention_kernel=flash"))
    assert not resumed_manifest(request_of("baseline.attention_kernel=cudnn"))


def test_muon_keeps_megatrons_own_layout_in_trials_and_in_the_export():
    shutil.copytree(STORED / "first-muon", "old")
    request = request_of("recipe.optimizer=muon", "recipe.zero=1")
    assert resumed_manifest(request)
    assert flags_in_trials(request) == {MUON}
    assert " ".join(FLAG.findall(export("old", to="megatron").files["launch.sh"])) == MUON
    with pytest.raises(BadInput, match="leaves Muon's layout to Megatron"):
        export("old", "recipe.balanced_muon=true")


def test_a_command_resumes_and_keeps_its_kernel_and_its_layout():
    shutil.copytree(STORED / "later-command", "old")
    words = ["cluster=h100", "cluster.devices=1", "out=old"]
    request = as_resumed(load_sweep_request(words, COMMAND, None, Observer(), may_run=False))
    assert resumed_manifest(request)
    stack, recipe = unrun_stack(parse_command(COMMAND)), replace(request.baseline, zero=1)
    draft = edited(stack, Path(), request.problem, request.baseline, recipe)
    assert not [edit for edit in draft.edits if re.search("attention|layout", edit.key)]


def test_a_logs_kernel_goes_with_every_recipe_of_a_new_sweep():
    flags = f"{ADAM} --attention-backend flash --flash-attention-version 3"
    assert flags_in_trials(request_of(logged=FLASH3)) == {flags}


def test_only_muon_under_zero_1_is_balanced():
    request = request_of("recipe.optimizer=adamw,muon", "recipe.zero=0,1", logged=LAYER_WISE)
    balanced = {(one.optimizer, one.zero) for one in candidates(request) if one.balanced_muon}
    assert request.baseline.balanced_muon and balanced == {("muon", 1)}
    baseline = request_of("baseline.optimizer=adamw", logged=LAYER_WISE).baseline
    assert request.problem.label(baseline) == "mb1 zero1 bf16"


def test_an_earlier_winner_is_exported_though_it_is_predicted_not_to_fit():
    shutil.copytree(STORED / "first-muon", "old")
    exported = export("old", "cluster.memory=10GiB")
    assert exported.estimate.name == "mb2 zero1 muon bf16"
    assert "it may not fit" in exported.warnings[0]
