"""A launch has the allocator setting that its trials had."""

import os
import subprocess
from dataclasses import replace

import pytest

from autotune.frameworks.launch import launch_script
from autotune.frameworks.native import export
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.schema.recipe import Recipe


@pytest.mark.parametrize(
    ("cluster", "own", "expected"),
    [
        ("h100", {}, ["PYTORCH_ALLOC_CONF=expandable_segments:True"]),
        ("h100", {"PYTORCH_CUDA_ALLOC_CONF": "x:1"}, ["PYTORCH_CUDA_ALLOC_CONF=x:1"]),
        ("cpu", {}, []),
    ],
)
def test_expandable_segments_are_the_default_on_a_gpu(cluster, own, expected):
    launch = export.export(load_request(["model=tiny", f"cluster={cluster}"]).run(Recipe()))
    script = launch_script(replace(launch, command=[["env"]]), "title")
    printed = subprocess.check_output(
        ["bash", "-c", script, "launch.sh"], env={"PATH": os.environ["PATH"], **own}
    )
    assert [line for line in printed.decode().splitlines() if "ALLOC_CONF" in line] == expected


@pytest.mark.parametrize(
    ("words", "own", "expandable"),
    [
        ("framework=transformers", {}, False),
        ("framework=axolotl", {}, True),
        ("framework=transformers", {"PYTORCH_ALLOC_CONF": "x:1, expandable_segments:True"}, True),
        ("framework=native", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}, False),
        ("framework.expandable_segments=true", {"PYTORCH_CUDA_ALLOC_CONF": "x:1"}, True),
    ],
)
def test_the_users_allocator_settings_overrule_the_profile(monkeypatch, words, own, expandable):
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    request = load_request(["model=tiny", "cluster=h100", words])
    assert request.problem.framework.expandable_segments is expandable


@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.parametrize(
    "before", ["", "env", "srun /usr/bin/env A=1", "PYTORCH_CUDA_ALLOC_CONF=x:1 env"]
)
def test_a_setting_in_front_of_the_command_counts(here, before, expandable):
    (here / "train.py").write_text("")
    setting = f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:{expandable}"
    command = [*before.split(), setting, "python", "train.py", "--per_device_train_batch_size", "2"]
    (request,) = load_plan_requests(["model=tiny", "cluster=h100"], command, None)
    assert request.problem.framework.expandable_segments is expandable
