"""TRL, Axolotl, LLaMA-Factory and ms-swift are tuned as they are, in their own environments."""

import difflib
import json
import subprocess
from pathlib import Path

import pytest
import yaml

from support.fine_tuning import edits_of, environment, sweep, with_slow_passes

pytestmark = pytest.mark.heavy

FASTER = "recipe.micro_batch=4 recipe.recompute=none recipe.extra.dataloader_num_workers=0"


def files_in(project):
    """Return every file's content, but for the sweeps and the caches."""
    ignored = {"sweeps", ".cache", "__pycache__"}
    paths = (path for path in project.rglob("*") if ignored.isdisjoint(path.parts))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def changed_lines(before, after):
    lines = difflib.ndiff(Path(before).read_text().splitlines(), after.read_text().splitlines())
    return [line[2:] for line in lines if line.startswith("+")]


def test_trl_sft_is_tuned_with_no_setting_and_the_tuned_command_trains(user, project):
    before = files_in(project)
    words = "recipe.extra.dataloader_num_workers=0 -- trl sft --config sft.yaml"
    result = sweep(with_slow_passes(user), words)
    assert files_in(project) == before
    tuned = Path(result["out"], "tuned").absolute()
    assert result["command"] == ["trl", "sft", "--config", str(tuned / "sft.yaml")]
    assert changed_lines("sft.yaml", tuned / "sft.yaml") == [
        "per_device_train_batch_size: 8  # to be safe",
        "gradient_accumulation_steps: 1",
        "gradient_checkpointing: false",
    ]
    first, second = result["trials"]
    assert first["tokens_per_step"] == first["padded_tokens_per_step"] == second["tokens_per_step"]
    assert second["padded_tokens_per_step"] > second["tokens_per_step"]
    assert "recipe.extra.packing=false,true" in [item["setting"] for item in result["suggestions"]]

    subprocess.run(["bash", tuned / "launch.sh"], env=user, check=True, capture_output=True)
    state = json.loads(Path("out/checkpoint-25/trainer_state.json").read_text())
    assert (state["train_batch_size"], state["global_step"]) == (8, 25)
    adapter = json.loads(Path("out/adapter_config.json").read_text())
    assert (adapter["lora_alpha"], adapter["lora_dropout"]) == (8, 0.05)


def test_packed_tokens_are_counted_under_qlora(user):
    settings = "recipe.micro_batch=1 recipe.recompute=full recipe.extra.packing=false,true"
    command = "trl sft --config sft.yaml --load_in_4bit --gradient_accumulation_steps 2"
    result = sweep(user, f"{settings} recipe.extra.dataloader_num_workers=0 -- {command}")
    plain, packed = result["trials"]
    assert plain["tokens_per_step"] < 2 * 41
    assert 2 * 230 < packed["tokens_per_step"] <= 2 * 256
    for trial in (plain, packed):
        speed = trial["tokens_per_step"] / trial["step_time_s"]
        assert trial["tokens_per_s_per_device"] == pytest.approx(speed)
    assert "adapter: qlora" in Path(result["out"], "config.yaml").read_text()


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_trls_other_tasks_keep_their_examples(task, user):
    result = sweep(user, f"{FASTER} -- trl {task} --config {task}.yaml")
    first, second = result["trials"]
    assert (second["status"], second["memory_measured_on"]) == ("ok", "the worst batch")
    assert second["tokens_per_step"] == pytest.approx(first["tokens_per_step"], rel=0.1)
    assert abs(second["loss_difference"]) < 1e-4
    assert f"task: {task}" in Path(result["out"], "config.yaml").read_text()


@pytest.mark.parametrize(
    ("stack", "command", "edits"),
    [
        (
            "llamafactory",
            "llamafactory-cli train llamafactory.yaml",
            {
                "per_device_train_batch_size": (1, 4),
                "disable_gradient_checkpointing": (False, True),
            },
        ),
        (
            "axolotl",
            "axolotl train axolotl.yaml",
            {"micro_batch_size": (1, 4), "gradient_checkpointing": (True, False)},
        ),
        (
            "swift",
            "bash swift.sh",
            {"per_device_train_batch_size": (1, 4), "gradient_checkpointing": (True, False)},
        ),
    ],
)
def test_a_tool_is_tuned_in_its_own_keys_and_leaves_no_trace(stack, command, edits, project):
    before = files_in(project)
    variables = with_slow_passes(environment(stack, project))
    # With only two timed steps, a single stall of the machine would move their median.
    result = sweep(variables, f"{FASTER} -- {command}", steps=8)
    assert files_in(project) == before
    framework = yaml.safe_load(Path(result["out"], "config.yaml").read_text())["framework"]
    assert framework["name"] == stack and framework["version"].startswith("version ")
    second = result["trials"][1]
    assert (second["status"], second["memory_measured_on"]) == ("ok", "the worst batch")
    assert abs(second["loss_difference"]) < 1e-3
    assert second["reweights_tokens"] == (stack == "axolotl")
    assert edits_of(result).items() >= (edits | {"gradient_accumulation_steps": (4, 1)}).items()
