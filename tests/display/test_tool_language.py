"""With a fine-tuning tool, all that a reader sees is in that tool's keys."""

import json
import re
import shutil
from io import StringIO
from pathlib import Path

import pytest
from rich.console import Console

from autotune.display.report.sweep import sweep_page
from autotune.display.terminal.recipe_table import print_recipe_table
from autotune.display.terminal.sweep import print_summary
from autotune.display.text.effects import effects
from autotune.display.text.section import TextTable
from support.commands import in_process
from support.fine_tuning import PROJECT_FILES
from support.outcomes import repeated_result

H100 = ("model=llama3-8b", "cluster=h100")
RUNS = {1: [3.0], 2: [1.0, 1.02, 0.99]}
SHORT_NAME = re.compile(r"\bmb\d|recompute-|\bzero\d")


def printed(*words, status=0):
    done = in_process(*words, status=status)
    return re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_a_long_recipe_goes_under_its_row(columns, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    text = printed("plan", *H100, "framework=trl", "recipe.recompute=full", "plan.top=3")
    _, table, lines, _ = text.split("\n\n")
    assert max(map(len, table.splitlines())) <= min(columns, 120)
    assert len(re.findall(r"%\n    per_device_train_batch_size=\d", table)) == 3
    assert ("dp" in table.split()) == (columns > 60)
    assert "Each of these recipes also has gradient_checkpointing=true" in text
    assert "gradient_checkpointing" not in table
    assert re.match(r"Best: +per_device_train_batch_size=\d,\s+gradient_checkpointing=true", lines)
    assert "fp8 matmuls (recipe.precision=fp8)" in " ".join(lines.split())
    assert not SHORT_NAME.search(text)


def test_a_recipe_follows_the_last_line_of_a_row_that_wraps():
    table = TextTable(
        headers=("offer", "cost", "best recipe"),
        rows=[("one large machine", "12.50", "a_long_key=4, another_key=true"), ("small", "3", "")],
        text_columns=("offer", "best recipe"),
    )
    console = Console(width=20, file=StringIO())
    print_recipe_table(console, table)
    assert console.file.getvalue().splitlines()[3:] == [
        "one large      12.50",
        "machine",
        "    a_long_key=4,",
        "    another_key=true",
        "small              3",
        "",
    ]


def test_a_table_in_a_pipe_is_no_wider_than_its_text():
    text = printed("plan", *H100, "framework=transformers", "job.adapter=lora,none")
    _, table, *_ = text.split("\n\n")
    assert max(map(len, table.splitlines())) <= 120
    assert table.count("\n    per_device_train_batch_size=") == 2


def test_an_export_warns_in_the_keys_that_it_writes(here):
    recipe = ["recipe.optimizer=adamw8bit", "recipe.zero=3", "recipe.fused_loss=true"]
    text = printed("export", *H100, "framework=transformers", *recipe, "baseline.zero=2")
    text = " ".join(text.split())
    assert "use_liger_kernel=true for the loss" in text
    assert "It changes what is learned: optim=adamw_torch_8bit." in text
    assert "may not load, with fsdp=full_shard in the place of fsdp=shard_grad_op." in text
    launch = Path("export/transformers/launch.sh").read_text()
    assert "--use_liger_kernel True" in launch
    assert "--optim adamw_torch_8bit" in launch


def test_advice_can_still_be_typed():
    small = ["cluster.devices=1", "cluster.memory=40GiB", "cluster.host_memory=64GiB"]
    text = printed("plan", *H100, *small, "framework=llamafactory", status=3)
    assert "  finetuning_type=lora (job.adapter=lora), which trains an adapter" in text
    assert "  cluster.memory=" in text
    assert not SHORT_NAME.search(text)


def test_a_users_own_profile_speaks_as_the_one_that_it_extends(here):
    (here / "conf/framework").mkdir(parents=True)
    (here / "conf/framework/mine.yaml").write_text("extends: axolotl\nname: mine\n")
    words = ["plan", *H100, "framework=mine", "--config-dir", "conf", "recipe.micro_batch=1"]
    assert re.search(r"Best: +micro_batch_size=1, ", printed(*words))
    assert re.search(r"Best: +mb1 ", printed(*words, "framework.tool=null"))


def test_a_command_is_shown_in_the_keys_of_its_own_files(here):
    shutil.copy(PROJECT_FILES / "sft.yaml", here)
    config = Path("sft.yaml")
    config.write_text(config.read_text().replace("gradient_checkp", "activation_checkp"))
    Path("zero.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config: {zero_stage: 3}\n"
    )
    command = ["--", "trl", "sft", "--config", "sft.yaml", "--accelerate_config", "zero.yaml"]
    yours = "per_device_train_batch_size=1, activation_checkpointing=true, zero_stage=3, bf16=false"
    assert f"Yours:     {yours}:" in printed("plan", *H100, *command)
    document = json.loads(in_process("plan", "--json", *H100, *command).stdout)
    assert document["clusters"][0]["yours"]["recipe"]["recompute"] == "full"


def test_an_edit_adds_the_key_that_the_recipe_is_named_in(here):
    Path("sft.yaml").write_text("per_device_train_batch_size: 1\nuse_peft: true\n")
    text = printed("plan", *H100, "cluster.devices=1", "--", "trl", "sft", "--config", "sft.yaml")
    assert "gradient_checkpointing: true -> false" in text
    assert "activation_checkpointing" not in text


def test_trl_is_never_planned_with_a_loss_that_it_lacks():
    words = ["model=llama3-70b", "cluster=h100", "cluster.devices=2", "framework=trl"]
    text = printed("plan", *words)
    assert "cpu_offload=true" in text
    assert "full logits" not in text


def test_a_sweeps_summary_and_page(here, capsys):
    result = repeated_result(RUNS, "framework=axolotl")
    print_summary(result)
    summary = capsys.readouterr().out
    assert "Winner:   micro_batch_size=2, gradient_checkpointing=false" in summary
    assert "over micro_batch_size=1, gradient_checkpointing=false" in summary
    assert "Change:   micro_batch_size 1 -> 2\n" in summary
    [effect] = effects(result)
    assert (effect.setting, effect.value) == ("micro_batch_size", "2")
    assert sweep_page(result).headline.startswith("micro_batch_size=2, ")
    assert not SHORT_NAME.search(summary)
    # MLflow's runs are named by this.
    assert result.label(result.best).startswith("mb2 ")
