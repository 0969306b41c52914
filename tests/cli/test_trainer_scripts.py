"""Scripts on the Hugging Face Trainer are tuned as they are, where autotune is not installed."""

import json
import subprocess
from pathlib import Path

import pytest

from autotune.search.cost import TrialCost
from autotune.search.surrogate import Forecast
from support.commands import in_process
from support.fine_tuning import edits_of, sweep, with_slow_passes

pytestmark = pytest.mark.heavy

FLAGS = "--output_dir out --use_cpu --learning_rate 1e-3 --num_train_epochs 1"
SMALL_BATCHES = f"{FLAGS} --per_device_train_batch_size 1 --gradient_accumulation_steps 4"
LARGE_BATCHES = "recipe.micro_batch=4 recipe.recompute=none recipe.extra.dataloader_num_workers=0"
TWO_RANKS = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def trained_by(script, user):
    subprocess.run(["bash", script], env=user, check=True, capture_output=True, cwd="/")
    return json.loads(Path("trained.json").read_text())


def test_arguments_in_the_code_are_tuned_without_a_trace(user):
    assert subprocess.run(["python", "-Pc", "import autotune"], env=user).returncode
    Path("out/logs").mkdir(parents=True)
    Path("out/logs/notes.txt").write_text("mine")
    Path("out/checkpoint-9").mkdir()  # A trial that resumed from this would fail.

    words = "recipe.extra.dataloader_num_workers=0 -- python in_code.py"
    result = sweep(with_slow_passes(user), words)
    assert edits_of(result) == {
        "per_device_train_batch_size": (1, 8),
        "gradient_accumulation_steps": (8, 1),
        "gradient_checkpointing": (True, False),
        "attn_implementation": ("eager", "sdpa"),
    }
    assert result["edits_in_code"] == list(edits_of(result))
    assert result["edit_places"][0].startswith("the training arguments at in_code.py:")
    in_process("report", result["out"], "out=again.html")
    assert "per_device_train_batch_size: 1 -&gt; 8" in Path("again.html").read_text()
    assert abs(result["best"]["loss_difference"]) < 1e-5
    assert {str(path) for path in Path("out").rglob("*")} == {
        *("out/logs", "out/logs/notes.txt", "out/checkpoint-9")
    }
    assert Path("out/logs/notes.txt").read_text() == "mine"

    Path("out/checkpoint-9").rmdir()
    assert trained_by(Path(result["out"], "tuned/launch.sh").absolute(), user) == {
        "micro_batch": 8,
        "accumulation_steps": 1,
        "checkpointing": False,
        "attention": "sdpa",
        "learning_rate": 1e-3,
        "steps": 25,
    }
    assert Path("out/model.safetensors").exists()


def test_a_baseline_that_overflows_only_on_the_longest_rows_is_mended(user):
    # Ordinary rows fit 8 at a time, and the two longest only 2 at a time.
    command = f"QUIRK='small device' python with_flags.py {FLAGS}"
    result = sweep(user, f"recipe.micro_batch=2 recipe.recompute=none -- {command}")
    first, second = result["trials"]
    assert (first["recipe"]["micro_batch"], first["status"]) == (8, "oom")
    assert (second["status"], second["memory_measured_on"]) == ("ok", "the worst batch")
    assert abs(second["loss_difference"]) < 1e-5  # The ordinary steps had finished.
    assert edits_of(result)["gradient_accumulation_steps"] == (1, 4)
    assert trained_by(Path(result["out"], "tuned/launch.sh").absolute(), user)["micro_batch"] == 2


def test_a_probe_finds_a_trials_peak_with_less_accumulation(user, monkeypatch):
    # These make every recipe borderline, and an OOM costly.
    monkeypatch.setattr(Forecast, "chance_of_headroom", lambda self, _: self.fit_probability / 2)
    monkeypatch.setattr(TrialCost, "oom_s", lambda self, speed: 0 * speed + 10**4)
    axes = "recipe.micro_batch=2 recipe.recompute=none recipe.extra.attn_implementation=eager"
    result = sweep(user, f"{axes} recipe.extra.dataloader_num_workers=0 -- python in_code.py")
    [probe], [_, trial] = result["probes"], result["trials"]
    assert (probe["status"], probe["recipe"]) == ("ok", trial["recipe"])
    assert probe["peak_gib"] == pytest.approx(trial["peak_gib"], rel=0.03)
    edits = json.loads(Path(result["out"], "trials/01/arguments-in-code.json").read_text())
    assert edits["values"]["gradient_accumulation_steps"] == 3


@pytest.mark.parametrize(
    ("quirk", "flags", "status", "message"),
    [
        ("own loader", "", "failed", "a step had 1 examples, and the baseline's had 4"),
        ("summed loss", "", "rejected", "It trains differently"),
        ("always checkpoints", "--gradient_checkpointing", "failed", "recompute is full, not none"),
    ],
)
def test_a_trial_that_is_not_its_recipe_cannot_win(quirk, flags, status, message, user):
    command = f"QUIRK='{quirk}' python with_flags.py {SMALL_BATCHES} {flags}"
    result = sweep(user, f"{LARGE_BATCHES} -- {command}")
    assert result["trials"][1]["status"] == status
    assert message in result["trials"][1]["message"]
    assert (result["verdict"], result["edits"]) == ("keep_yours", [])


def test_another_architecture_with_no_seed_and_a_short_training_is_tuned(user):
    command = f"QUIRK='other architecture' python with_flags.py {SMALL_BATCHES} --max_steps 2"
    result = sweep(with_slow_passes(user), f"{LARGE_BATCHES} -- {command}")
    assert result["approximate"] is None
    assert "architecture: BloomForCausalLM" in Path(result["out"], "config.yaml").read_text()
    assert result["parameters"] == 512 * 32 + 2 * (12 * 32 * 32 + 13 * 32) + 4 * 32
    assert abs(result["trials"][1]["loss_difference"]) < 1e-5
    best = result["best"]
    assert 2 * best["step_time_s"] < result["training_time_s"]["to"] < 4 * best["step_time_s"]


def test_deepspeed_changes_its_stage_and_its_own_batch_size(user):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": "auto"}
    Path("ds.json").write_text(json.dumps(config | {"zero_optimization": {"stage": 3}}))
    launcher = "ON_A_CPU=deepspeed deepspeed --num_gpus 2 --master_addr 127.0.0.1"
    command = f"{launcher} with_flags.py {SMALL_BATCHES} --deepspeed ds.json"
    result = sweep(user, f"{LARGE_BATCHES} recipe.zero=2 -- {command}")
    assert [trial["recipe"]["zero"] for trial in result["trials"]] == [3, 2]
    assert {trial["recipe"]["sharding_backend"] for trial in result["trials"]} == {"deepspeed"}
    assert abs(result["trials"][1]["loss_difference"]) < 1e-4
    assert json.loads(Path(result["out"], "trials/01/ds.json").read_text()) == config | {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2},
    }


def test_fsdp2_is_changed_in_accelerates_config(user):
    Path("fsdp.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nmain_process_port: 29611\nfsdp_config:\n"
        "  fsdp_version: 2\n  fsdp_reshard_after_forward: true\n"
        "  fsdp_cpu_ram_efficient_loading: false\n"
    )
    command = (
        f"ON_A_CPU=fsdp accelerate launch --config_file fsdp.yaml with_flags.py {SMALL_BATCHES}"
    )
    settings = "recipe.micro_batch=2 recipe.zero=2 recipe.extra.sync_each_batch=true"
    result = sweep(user, f"{settings} -- {command}")
    second = result["trials"][1]
    assert (second["status"], second["dp"], second["recipe"]["zero"]) == ("ok", 2, 2)
    assert abs(second["loss_difference"]) < 1e-4


@pytest.mark.exhaustive
def test_fsdp1_gives_way_to_ddp(user):
    config = '{"version": 1, "sync_module_states": false}'
    flags = f"{SMALL_BATCHES} --fsdp 'full_shard auto_wrap' --fsdp_config '{config}'"
    result = sweep(
        user, f"{LARGE_BATCHES} recipe.zero=0 -- ON_A_CPU=fsdp {TWO_RANKS} with_flags.py {flags}"
    )
    assert [trial["recipe"]["zero"] for trial in result["trials"]] == [3, 0]
    assert abs(result["trials"][1]["loss_difference"]) < 1e-4


def test_a_template_is_checked_against_its_recipe_and_its_tokens_are_counted(user):
    # {flags} has no FSDP flag, so the script runs DDP.
    words = ["model=./tiny-llama", "cluster=cpu", "framework=transformers", "job.global_batch=8"]
    words += ["recipe.precision=fp32", "recipe.micro_batch=2", "recipe.recompute=none"]
    words += ["recipe.zero=0,3", "recipe.shard_group=null", "search.repeats=0", "trainer.steps=4"]
    template = f"trainer.command={TWO_RANKS} with_flags.py --output_dir out --use_cpu {{flags}}"
    done = in_process("sweep", "--json", "search.sampler=grid", *words, template, env=user)
    ddp, fsdp = json.loads(done.stdout)["trials"]
    assert ddp["status"] == "ok" and 8 * 8 < ddp["tokens_per_step"] < 8 * 64
    assert fsdp["status"] == "failed" and "zero is 0, not 3" in fsdp["message"]
    assert not Path("out").exists()
