"""An export starts a script that uses TRL or the Trainer, and such a script really trains."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.tuning.runners.command.trial_command import trial_command
from support.commands import BIN
from support.exports import TARGETS, exported, started_by, targets_environment
from support.fine_tuning import WORDS, make_project

JOB = (
    "model=tiny cluster=cpu job.seq_len=16 job.global_batch=8 "
    "recipe.precision=fp32 recipe.micro_batch=2"
)
FUSED_LOSS = f"{JOB} cluster.devices=1 framework=transformers recipe.fused_loss=true"
ZERO_3 = f"{JOB} cluster.devices=2 framework=deepspeed recipe.zero=3 recipe.recompute=full"
SOURCES = {
    "loop.py": "import deepspeed\n",
    "trainer.py": "from transformers import Trainer, TrainingArguments\n",
    "sft.py": "from trl import SFTTrainer\n",
}
# On a CPU, ZeRO-3 sees only one rank unless the group is there before the model.
TRAINER_SCRIPT = """
import json
import deepspeed, torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would start a C++ build
deepspeed.init_distributed("gloo")
[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained("tiny-llama")
rows = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 32
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
engine = trainer.model_wrapped
found = {
    "history": trainer.state.log_history,
    "stage": engine.zero_optimization_stage(),
    "global_batch": engine.train_batch_size(),
    "clipping": engine.gradient_clipping(),
    "betas": engine.optimizer.param_groups[0]["betas"],
    "checkpointing": model.is_gradient_checkpointing,
}
if trainer.is_world_process_zero():
    json.dump(found, open("found.json", "w"))
"""


@pytest.fixture
def scripts(here):
    for name, source in SOURCES.items():
        (here / name).write_text(source)
    return here


def arguments_of(words, folder, script, *arguments, **environment):
    launch = exported(words, folder / "export").out / "launch.sh"
    python = f'#!/bin/sh\nexec "{BIN}/python" "$@"\n'
    started = started_by(launch, script, *arguments, programs={"python3": python}, **environment)
    return started["argv"][started["argv"].index(script) + 1 :]


def value_of(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("script", "uses", "config"),
    [
        ("loop.py", "", "ds_config.json"),
        ("trainer.py", "", "ds_trainer.json"),
        ("sft.py", "", "ds_trainer.json"),
        ("loop.py", "trainer", "ds_trainer.json"),
        ("trainer.py", "other", "ds_config.json"),
    ],
)
def test_a_launch_and_a_template_give_each_script_its_deepspeed_config(
    scripts, script, uses, config
):
    flag = "--deepspeed_config" if config == "ds_config.json" else "--deepspeed"
    launched = arguments_of(ZERO_3, scripts, script, SCRIPT_USES=uses)
    assert value_of(flag, launched) == str(scripts / "export" / config)

    template = f"trainer.command=SCRIPT_USES={uses} torchrun {script} {{flags}} --again {{config}}"
    request = load_request([*ZERO_3.split(), template])
    command, files = trial_command(request, completed(request.problem, {"zero": 3}), scripts)
    assert value_of(flag, command.words) == command.words[-1] == str(scripts / config)
    assert ("optimizer" in json.loads(files[config])) == (config == "ds_config.json")


def test_the_trainer_is_refused_a_layout_that_it_has_no_flag_for(scripts):
    words = f"{ZERO_3} recipe.tp=2"
    with pytest.raises(subprocess.CalledProcessError) as refused:
        arguments_of(words, scripts, "trainer.py")
    assert "For it, use recipe.tp=1." in refused.value.stderr
    assert "--deepspeed_config" in arguments_of(words, scripts, "loop.py")
    request = load_request([*words.split(), "trainer.command=torchrun trainer.py {flags}"])
    with pytest.raises(BadInput, match=r"use recipe\.tp=1"):
        trial_command(request, completed(request.problem, {"tp": 2}), scripts)


@pytest.mark.parametrize(("script", "liger"), [("trainer.py", "True"), ("sft.py", "False")])
def test_only_the_plain_trainer_gets_its_fused_loss_from_liger(scripts, script, liger):
    assert value_of("--use_liger_kernel", arguments_of(FUSED_LOSS, scripts, script)) == liger


@pytest.mark.parametrize("configs", [("mine", "export/trl"), ("export/trl", "mine")])
def test_two_configs_are_merged_in_either_order(scripts, configs):
    (scripts / "mine.yaml").write_text("---\n{learning_rate: 2.0e-5, max_length: 99}")
    first, second = (["--config", f"{name}.yaml"] for name in configs)
    given = [*first, "--run_name", "a b", *second]
    words = arguments_of(FUSED_LOSS, scripts, "sft.py", *given, TMPDIR=str(scripts))
    merged = yaml.safe_load(Path(value_of("--config", words)).read_text())
    assert (merged["learning_rate"], merged["max_length"]) == (2e-5, 16)
    assert (words.count("--config"), value_of("--run_name", words)) == (1, "a b")


@pytest.mark.parametrize("config", ["mine.yaml", "export/trl.yaml"])
def test_one_config_is_passed_on_as_it_is(scripts, config):
    (scripts / "mine.yaml").touch()
    words = arguments_of(FUSED_LOSS, scripts, "sft.py", "--config", config)
    assert Path(value_of("--config", words)).samefile(config)


def train(words, folder, *arguments):
    """Export, and run the real launch script to its end on a tiny Llama."""
    make_project(folder)
    environment = targets_environment() | {
        "PATH": f"{BIN}:{os.defpath}",
        "HF_HOME": str(folder / "cache"),
        "TMPDIR": str(folder),
    }
    command = [exported(words, folder / "export").out / "launch.sh", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]


def assert_learns(history, learning_rate):
    steps = [entry for entry in history if "loss" in entry]
    assert len(steps) == 3
    assert steps[0]["learning_rate"] == learning_rate
    assert steps[-1]["loss"] < steps[0]["loss"]


@pytest.mark.heavy
def test_trl_trains_with_a_fused_loss_beside_the_users_config_and_keeps_its_settings(tmp_path):
    (tmp_path / "rows").mkdir()
    row = json.dumps({"text": " ".join(WORDS[:24])})
    (tmp_path / "rows/train.jsonl").write_text(f"{row}\n" * 32)
    adapter = {"lora_r": 4, "lora_alpha": 12, "lora_dropout": 0.05}
    mine = {"model_name_or_path": "tiny-llama", "dataset_name": "rows", "output_dir": "out"}
    mine |= {"learning_rate": 0.02, "max_steps": 3, "logging_steps": 1, "use_cpu": True}
    mine |= {"per_device_train_batch_size": 1, "report_to": "none", **adapter}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(mine))
    configs = ["--config", "mine.yaml", "--config", "export/trl.yaml"]
    train(f"{FUSED_LOSS} job.adapter=lora", tmp_path, TARGETS / "trl/scripts/sft.py", *configs)

    state = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())
    assert_learns(state["log_history"], learning_rate=0.02)
    assert (state["train_batch_size"], state["log_history"][0]["num_tokens"]) == (2, 8 * 16)
    saved = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["lora_dropout"]) == tuple(adapter.values())


@pytest.mark.heavy
@pytest.mark.parametrize(
    "framework",
    [
        "framework=deepspeed",
        pytest.param(
            "framework=transformers recipe.sharding_backend=deepspeed", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_trainer_trains_under_deepspeed_with_its_own_optimizer(tmp_path, framework):
    (tmp_path / "train.py").write_text(TRAINER_SCRIPT)
    own = (
        "--learning_rate 0.02 --adam_beta2 0.98 --max_grad_norm 0.3 --max_steps 3 "
        "--logging_steps 1 --use_cpu --report_to none --save_strategy no"
    )
    train(ZERO_3.replace("framework=deepspeed", framework), tmp_path, "train.py", *own.split())
    found = json.loads((tmp_path / "found.json").read_text())
    assert_learns(found.pop("history"), learning_rate=0.02)
    assert found == {
        "stage": 3,
        "global_batch": 8,
        "clipping": 0.3,
        "betas": [0.9, 0.98],
        "checkpointing": True,
    }
