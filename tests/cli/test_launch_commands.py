"""`plan` and `sweep` take a Megatron-LM or torchtitan command, and hand it back edited.

Neither trains on a CPU, so a script that prints their log lines stands in for both.
"""

import json
import os
import shlex
import subprocess
import sys
import tomllib

import pytest

from support.commands import in_process
from support.launches import LLAMA_FLAGS, Tuning

# It stands in for torchrun and all that it starts. A micro-batch of 2 is its fastest.
TORCHRUN = f"""#!{sys.executable} -S
import json, sys, tomllib
words = sys.argv[1:]
given = dict(zip(words, words[1:] + [""]))
if "--job.config_file" in given:
    config = tomllib.load(open(given["--job.config_file"], "rb"))
    size, saves = config["training"]["local_batch_size"], config["checkpoint"]["enable"]
    line = "step: {{0}}  loss:  7.1  memory: 9.00GiB(11.30%)  tps: {{2:,}}  tflops: 1.0  mfu: 1.00%"
else:
    size, saves = int(given["--micro-batch-size"]), bool(given.get("--save"))
    line = (
        " iteration {{0}}/ 1000 | elapsed time per iteration (ms): {{1}} | lm loss: 7.1E+00 |\\n"
        "[Rank 0] (after {{0}} iterations) memory (MB) | max reserved: 9000.00"
    )
with open("runs.jsonl", "a") as runs:
    print(json.dumps({{"size": size, "saves": saves}}), file=runs)
for step in range(1, 30):
    print(line.format(step, *((100.0, 40_000) if size == 2 else (200.0, 20_000))), flush=True)
"""
FLAGS = (
    LLAMA_FLAGS.replace("--num-layers 32", "--num-layers 2")
    + " --micro-batch-size 1 --global-batch-size 16 --save out --save-interval 2"
)
MEGATRON = f"torchrun --nproc_per_node 8 pretrain_gpt.py {FLAGS}"
TORCHTITAN = "torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file run.toml"
TOML = """[model]
name = "qwen3"
flavor = "0.6B"
[training]
local_batch_size = 1  # to be safe
global_batch_size = 16
[activation_checkpoint]
mode = "none"
[checkpoint]
enable = true
"""
ONLY_THE_MICRO_BATCH = (
    "cluster=h100 parallelism=none memory=none recipe.fused_loss=false recipe.micro_batch=1,2"
)


@pytest.fixture
def project(here, monkeypatch, quick_mlflow):
    (here / "bin").mkdir()
    (here / "bin/torchrun").write_text(TORCHRUN)
    (here / "bin/torchrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{here / 'bin'}{os.pathsep}{os.environ['PATH']}")
    (here / "run.toml").write_text(TOML)
    (here / "open.sh").write_text(f'{MEGATRON} "$@"\n')
    (here / "closed.sh").write_text(f"{MEGATRON}\n")
    return here


def run(verb, settings, command, **options):
    return in_process(verb, *settings.split(), "--", *shlex.split(command), **options)


def runs(project):
    return [json.loads(line) for line in (project / "runs.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (MEGATRON, "--micro-batch-size"),
        ("bash closed.sh", "--micro-batch-size"),
        (TORCHTITAN, "training.local_batch_size"),
    ],
    ids=["megatron", "script", "torchtitan"],
)
def test_a_plan_lists_the_edits_and_runs_nothing(project, command, key):
    plan = json.loads(run("plan", "--json cluster=h100 recipe.micro_batch=2", command).stdout)
    [cluster] = plan["clusters"]
    assert cluster["yours"]["recipe"]["micro_batch"] == 1
    assert {"key": key, "from": 1, "to": 2} in cluster["edits"]
    assert not (project / "runs.jsonl").exists()


def swept(project, command):
    """Sweep the command, and check that no trial saved, and that the tuned launch does."""
    settings = f"--json {ONLY_THE_MICRO_BATCH} search.repeats=0 search.concurrency=1 out=sweep"
    result = json.loads(run("sweep", settings, command).stdout)
    assert {(one["size"], one["saves"]) for one in runs(project)} == {(1, False), (2, False)}
    subprocess.run([project / "sweep/tuned/launch.sh"], check=True, capture_output=True)
    assert runs(project)[-1] == {"size": 2, "saves": True}
    return result


@pytest.mark.parametrize(
    ("command", "tuned"),
    [
        (MEGATRON, MEGATRON.replace("--micro-batch-size 1", "--micro-batch-size 2")),
        ("bash open.sh", "bash open.sh --micro-batch-size 2"),
    ],
    ids=["command", "script"],
)
def test_a_sweep_hands_back_megatrons_command(project, command, tuned):
    result = swept(project, command)
    assert result["edits"] == [{"key": "--micro-batch-size", "from": 1, "to": 2}]
    assert result["command"] == tuned.split()


def test_a_sweep_hands_back_a_copy_of_torchtitans_file(project):
    result = swept(project, TORCHTITAN)
    copy = project / "sweep/tuned/run.toml"
    assert result["edits"] == [{"key": "training.local_batch_size", "from": 1, "to": 2}]
    assert result["command"] == [*TORCHTITAN.split()[:-1], str(copy)]
    assert copy.read_text() == TOML.replace("size = 1 ", "size = 2 ")
    assert tomllib.loads((project / "run.toml").read_text())["training"]["local_batch_size"] == 1


def test_a_script_that_passes_no_flags_on_cannot_be_swept(project):
    done = run("sweep", ONLY_THE_MICRO_BATCH, "bash closed.sh", status=2)
    assert "Give the command that it runs" in " ".join(done.stderr.split())
    assert not (project / "runs.jsonl").exists()


def test_what_a_script_sets_and_no_flag_can_undo_is_not_searched(project):
    (project / "open.sh").write_text(f'{MEGATRON} --recompute-activations "$@"\n')
    tuning = Tuning("bash open.sh")
    assert tuning.request.axes["recompute"] == ("attention",)
    assert "undo what the script sets for them: recompute, recompute_modules." in tuning.notes


def test_presets_that_close_the_axes_close_their_knobs():
    def searched(settings):
        axes = Tuning(MEGATRON, settings).request.axes
        return {field for field, values in axes.items() if values is None}

    knobs = {"dp_overlap", "expert_tp", "precision_aware_optimizer"}
    assert knobs <= searched("")
    assert knobs & searched("parallelism=none") == {"precision_aware_optimizer"}
    assert not knobs & searched("parallelism=none memory=none")
    assert "cuda_graphs" in searched("parallelism=none recipe.cuda_graphs=auto")


def test_a_scripts_own_toml_file_is_edited_by_flags(project):
    (project / "open.sh").write_text(f'{TORCHTITAN} "$@"\n')
    draft = Tuning("bash open.sh").draft(micro_batch=2)
    assert (draft.command.arguments, draft.files) == (
        ("open.sh", "--training.local-batch-size", "2"),
        {},
    )
