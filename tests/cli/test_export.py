"""`autotune export`, from a plan or from a stored sweep."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.commands import BIN, in_process

STORED = Path(__file__).parents[1] / "stored/format1"
JOB = ["model=llama3-8b", "cluster=h100", "cluster.devices=8"]


def test_without_a_sweep_the_plans_first_recipe_is_exported(here):
    plan = json.loads(in_process("plan", *JOB, "framework=megatron", "--json").stdout)
    written = json.loads(in_process("export", *JOB, "--to", "Megatron-LM", "--json").stdout)
    assert written["recipe"] == plan["ranked"][0]["recipe"]
    assert {path.name for path in (here / "export/megatron").iterdir()} == {
        *written["files"],
        "export.json",
    }


def test_a_stored_sweep_is_exported_into_its_folder(here):
    shutil.copytree(STORED, here / "mine")
    best = json.loads((here / "mine/result.json").read_text())["best"]["recipe"]
    printed = in_process("export", "mine", "--to", "deepspeed").stdout
    config = json.loads((here / "mine/export/deepspeed/ds_config.json").read_text())
    assert config["train_micro_batch_size_per_gpu"] == best["micro_batch"]
    assert config["zero_optimization"]["stage"] == best["zero"]
    assert "bash mine/export/deepspeed/launch.sh train.py" in printed


def test_an_unknown_target_is_named(here):
    assert "megatron" in in_process("export", *JOB, "--to", "megatorn", status=2).stderr


@pytest.mark.heavy
def test_the_native_launch_trains(here):
    in_process(
        "export", "model=tiny", "cluster=cpu", "job.seq_len=64", "job.global_batch=4", "out=mine"
    )
    environment = os.environ | {"PATH": f"{BIN}:{os.defpath}", "GLOO_SOCKET_IFNAME": "lo"}
    command = [here / "mine/launch.sh", "--steps", "4", "--json"]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=True
    )
    exported = json.loads((here / "mine/export.json").read_text())
    assert json.loads(done.stdout)["recipe"] == exported["recipe"]
