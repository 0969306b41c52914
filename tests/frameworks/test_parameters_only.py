"""DeepSpeed can stream the parameters while their optimizer stays on the device."""

import json

import pytest

from autotune.inputs.config.deepspeed_json import from_deepspeed
from autotune.schema.errors import BadInput
from support.commands import in_process
from support.exports import exported
from support.requests import explained, memory_of, step_s

JOB = (
    "model=qwen2.5-1.5b cluster=h100 cluster.devices=4 cluster.disk=1TB job.seq_len=512 "
    "job.global_batch=4 recipe.micro_batch=1 recipe.zero=3"
)
DEEPSPEED = f"{JOB} framework=deepspeed"


@pytest.mark.parametrize(
    ("devices", "offload"),
    [
        ({"offload_param": "cpu"}, "parameters_only"),
        ({"offload_param": "nvme"}, "parameters_only+disk"),
        ({"offload_param": "cpu", "offload_optimizer": "cpu"}, "parameters"),
        ({"offload_optimizer": "cpu"}, "optimizer"),
    ],
)
def test_a_config_is_read_and_exported_as_written(tmp_path, devices, offload):
    sections = {key: {"device": device} for key, device in devices.items()}
    fields, _ = from_deepspeed({"zero_optimization": {"stage": 3, **sections}})
    assert fields["offload"] == offload
    files = exported(f"{DEEPSPEED} recipe.offload={offload}", tmp_path).files
    zero = json.loads(files["ds_config.json"])["zero_optimization"]
    assert {key: zero[key]["device"] for key in zero if key.startswith("offload")} == devices


def test_only_the_weights_leave_the_device():
    none, only, both = (
        f"{DEEPSPEED} recipe.offload={name}" for name in ("none", "parameters_only", "parameters")
    )
    assert memory_of(only)["weights"] == 0 < memory_of(none)["weights"]
    for category in ("optimizer", "gradients"):
        assert memory_of(only)[category] == memory_of(none)[category] > memory_of(both)[category]
    host_bytes = explained(only).estimate.host_bytes
    assert host_bytes == pytest.approx(4 * memory_of(none)["weights"], rel=0.2)
    assert step_s(none) < step_s(only) < step_s(both)


def test_in_fp32_the_optimizer_keeps_a_copy_of_the_weights():
    none = memory_of(f"{DEEPSPEED} recipe.precision=fp32")
    only = memory_of(f"{DEEPSPEED} recipe.precision=fp32 recipe.offload=parameters_only")
    assert only["optimizer"] == pytest.approx(none["optimizer"] + none["weights"])


@pytest.mark.parametrize("framework", ["native", "megatron", "torchtitan", "transformers"])
def test_a_framework_without_it_refuses_it(tmp_path, framework):
    with pytest.raises(BadInput, match="offload=parameters_only is illegal"):
        exported(f"{JOB} framework={framework} recipe.offload=parameters_only", tmp_path)


def test_it_cannot_be_joined_to_the_optimizer():
    with pytest.raises(BadInput, match="Use parameters to offload both"):
        explained(f"{DEEPSPEED} recipe.offload=optimizer+parameters_only")


def test_a_trainers_command_is_read_as_written_too(here):
    (here / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}})
    )
    command = (
        "torchrun --nproc-per-node 2 train.py --per_device_train_batch_size 1 --deepspeed ds.json"
    )
    words = ["model=gpt2", "cluster=h100", "cluster.devices=2", "--json", "--", *command.split()]
    planned = json.loads(in_process("plan", *words).stdout)
    assert planned["clusters"][0]["yours"]["recipe"]["offload"] == "parameters_only"
