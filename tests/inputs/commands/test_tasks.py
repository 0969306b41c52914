"""A user's command sets the task and its keys, from its files or from what the hook saw."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.inputs.commands.words import parse_command
from autotune.schema.reports import LongestRows, Settings, Setup

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 1000,
}
TRL = "--model_name_or_path model"
FILES = {
    "grpo.yml": (
        "base_model: model\nrl: grpo\nvllm:\n  gpu_memory_utilization: 0.5\n"
        "trl:\n  beta: 0.1\n  max_completion_length: 64\n  use_vllm: true\n  vllm_mode: colocate\n"
    ),
    "ipo.yml": "base_model: model\nrl: ipo\nprecompute_ref_log_probs: true\n",
    "reward.yml": "base_model: model\nreward_model: true\n",
    "factory.yaml": "model_name_or_path: model\nstage: rm\n",
}
SEEN = Setup(
    tool="trl",
    settings=Settings(micro_batch=2),
    model_config=MODEL,
    parameters=3_135_744,
    ranks=1,
    method="dpo",
    longest_rows=LongestRows(
        rows=2, rows_seen=2, indices=(0, 1), lengths=(130, 50), lengths_in_pairs=(100, 30, 30, 20)
    ),
)


@pytest.fixture(autouse=True)
def users_files(here, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(here))
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(MODEL))
    for name, text in FILES.items():
        Path(name).write_text(text)


def planned(command):
    [request] = load_plan_requests(["cluster=h100"], shlex.split(command), None)
    return request


def job_after_a_run(setup):
    return TrainerStack(parse_command(["trl", "dpo"]), setup).read().job


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"trl sft {TRL}", {"task": "lm"}),
        (f"trl dpo {TRL}", {"task": "dpo", "seq_len": 1024, "precompute_reference": False}),
        (f"trl dpo {TRL} --precompute_ref_log_probs", {"precompute_reference": True}),
        (f"python -m trl.scripts.dpo {TRL}", {"task": "dpo"}),
        (f"trl reward {TRL}", {"task": "reward"}),
        (f"trl grpo {TRL}", {"seq_len": 1024, "prompt_len": 512, "kl_beta": 0, "vllm_share": None}),
        (f"trl grpo {TRL} --use_vllm --max_prompt_length 8", {"seq_len": 520, "vllm_share": 0.3}),
        (f"trl grpo {TRL} --use_vllm --vllm_mode server", {"vllm_share": 0}),
        (f"trl rloo {TRL}", {"task": "grpo", "kl_beta": 0.05}),
        ("axolotl train grpo.yml", {"seq_len": 576, "kl_beta": 0.1, "vllm_share": 0.5}),
        ("axolotl train ipo.yml", {"task": "dpo", "precompute_reference": True}),
        ("axolotl train reward.yml", {"task": "reward"}),
        ("llamafactory-cli train factory.yaml", {"task": "reward"}),
        ("lmf train factory.yaml stage=dpo pref_loss=simpo", {"precompute_reference": True}),
        ("swift rlhf --model model", {"task": "dpo"}),
        ("swift rlhf --model model --rlhf_type grpo", {"task": "grpo", "kl_beta": 0.04}),
        ("swift sft --model model --task_type seq_cls --num_labels 7", {"labels": 7}),
    ],
)
def test_the_files_set_the_task(command, expected):
    request = planned(command)
    assert {key: getattr(request.problem.job, key) for key in expected} == expected
    assert not any("not understood" in note for note in request.notes)


def test_what_is_assumed_of_a_task_is_noted():
    assert "512 tokens are assumed" in " ".join(planned(f"trl grpo {TRL}").notes)
    assert "kto is estimated as plain fine-tuning" in " ".join(planned(f"trl kto {TRL}").notes)


@pytest.mark.parametrize(("config", "library"), [("zero3", "deepspeed"), ("fsdp1", "fsdp1")])
def test_the_commands_library_shards_the_reference_model(config, library):
    request = planned(f"trl dpo {TRL} --accelerate_config {config}")
    assert request.problem.framework.rl_sharding == library


def test_adapters_on_experts_are_read():
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    Path("model/config.json").write_text(json.dumps(MODEL | experts | {"num_key_value_heads": 4}))
    command = f"trl sft {TRL} --use_peft --lora_target_parameters mlp.experts.down_proj"
    assert planned(command).problem.job.lora_targets == ("experts", "query", "value")


def test_a_run_gives_the_lengths_of_a_pairs_sequences():
    job = job_after_a_run(SEEN)
    assert (job["task"], job["seq_len"], job["global_batch"]) == ("dpo", 100, 2)
    assert job_after_a_run(replace(SEEN, arguments={"max_length": 64}))["seq_len"] == 64


def test_a_run_gives_the_length_of_the_prompts():
    seen = replace(SEEN, method="grpo", longest_rows=None, tokens_per_example=40)
    job = job_after_a_run(replace(seen, task_arguments={"max_completion_length": 8}))
    assert (job["seq_len"], job["prompt_len"]) == (40, 32)


def test_a_first_run_that_was_stored_without_a_method_keeps_its_job():
    rows = replace(SEEN.longest_rows, lengths_in_pairs=())
    stored = replace(SEEN, method=None, longest_rows=rows, adapter="lora")
    job = job_after_a_run(replace(stored, lora_targets=("lm_head", "q_proj")))
    assert "task" not in job
    assert (job["seq_len"], job["lora_targets"]) == (130, ["query"])
