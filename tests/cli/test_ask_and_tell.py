"""`ask` prints commands that a shell really runs here, and `tell` records their logs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import autotune
from autotune.search.study import read_study
from autotune.storage.folder import locked
from autotune.storage.mlflow.tracking import Tracking
from support import commands
from support.commands import SMALL, in_process
from support.fine_tuning import PROJECT_FILES
from support.launches import LLAMA_FLAGS

STAND_INS = Path(commands.__file__).parent / "stand_ins"
# By its log, a larger micro-batch is faster. A file called `fault` says how to go wrong.
SCRIPT = """
import json, pathlib, sys
micro_batch, steps = map(int, sys.argv[1:3])
fault = pathlib.Path("fault").read_text() if pathlib.Path("fault").exists() else ""
if fault:
    sys.exit(fault)
for name in sys.argv[3:]:
    pathlib.Path(name).write_text(str(micro_batch))
for step in range(1, steps + 1):
    figures = {"step": step, "step_time_s": 0.5 + 0.5 / micro_batch, "peak_gib": 2 + micro_batch}
    print(json.dumps({"autotune": figures}))
"""
TEMPLATE = [
    *("model=gpt2", "cluster=h100", "cluster.devices=1", "job.global_batch=8", "out=mine"),
    *("recipe.micro_batch=1,2,4", "search.sampler=grid", "search.repeats=0", "trainer.steps=6"),
    "trainer.command={python} train.py {micro_batch} {steps}",
]


@pytest.fixture(autouse=True)
def users_script(here, quick_mlflow):
    Path("train.py").write_text(SCRIPT)


def ask(*words):
    return json.loads(in_process("ask", "--json", *(words or TEMPLATE)).stdout)


def run(asked, env=None) -> Path:
    """Run the printed command in a shell in another folder, and return its log."""
    log = Path(f"{asked['number']}.log").absolute()
    with log.open("w") as file:
        subprocess.run(asked["command"], shell=True, stdout=file, cwd="/", env=env, timeout=300)
    return log


def tell(asked, log, *flags):
    return json.loads(
        in_process("tell", "--json", asked["out"], asked["number"], log, *flags).stdout
    )


def refusal(*words):
    return in_process("tell", *words, status=2).stderr


def stored(out="mine"):
    return read_study(Path(out) / "study.db")[0]


@pytest.mark.heavy
def test_trials_are_out_at_once_and_the_last_tell_names_the_winner(here):
    asked = [ask() for _ in range(3)]
    assert [list(answer) for answer in asked] == [["out", "number", "command"]] * 3
    assert ask() == {"out": "mine", "number": None, "command": None, "waiting": [0, 1, 2]}
    assert tell(asked[2], run(asked[2]))["waiting"] == [0, 1]
    # A job tells from a folder and an environment of its own.
    elsewhere = os.environ | {"NCCL_ALGO": "Ring"}
    in_process("tell", here / "mine", 0, run(asked[0]), cwd="/", env=elsewhere)
    result = tell(asked[1], run(asked[1]))["result"]
    assert sorted(trial["recipe"]["micro_batch"] for trial in result["trials"]) == [1, 2, 4]
    assert (result["best"]["step_time_s"], result["best"]["peak_gib"]) == (0.625, 6)

    assert ask() == {"out": "mine", "number": None, "command": None}
    assert "Winner:" in in_process("ask", "mine").stdout
    resumed = json.loads(in_process("sweep", "--json", *TEMPLATE).stdout)
    assert resumed["trials"] == result["trials"]
    assert "mb4" in Path(in_process("report", "mine").stdout.strip()).read_text()
    client = Tracking.from_environment().client()
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    assert [run.info.status for run in client.search_runs(experiments)] == ["FINISHED"] * 4


def test_a_log_that_is_not_the_finished_trials_is_refused_and_nothing_is_lost():
    first, second = ask(), ask()
    log = run(first)
    Path("empty.log").touch()
    Path("begun.log").write_text("".join(log.read_text().splitlines(keepends=True)[:5]))
    Path("notes.txt").write_text("Remember the milk.\n")
    assert "not a sweep's folder" in refusal("yours", 0, log)
    assert "no trial 7 of mine. These are out: 0, 1." in refusal("mine", 7, log)
    assert "cannot be read" in refusal("mine", 0, "missing.log")
    assert "is empty" in refusal("mine", 0, "empty.log")
    assert "shows 4 steps of 6, and no end" in refusal("mine", 0, "begun.log")
    assert "shows 0 steps of 6, and no end" in refusal("mine", 0, "notes.txt")
    assert "has the output of trial 0" in refusal("mine", 1, log)
    assert stored() == []

    assert tell(first, log)["status"] == "ok"
    assert "already been told" in refusal("mine", 0, log)
    assert tell(second, "empty.log", "--ended")["status"] == "failed"


@pytest.mark.heavy
def test_an_oom_and_a_crash_are_recorded_and_a_preempted_recipe_is_handed_out_again():
    def told(fault):
        asked = ask()
        Path("fault").write_text(fault)
        return tell(asked, run(asked))

    assert (
        told("slurmstepd: error: *** JOB 7 CANCELLED DUE TO PREEMPTION ***")["status"] == "failed"
    )
    assert told("")["status"] == "ok"
    assert stored()[0].recipe == stored()[1].recipe
    assert "no such tokenizer" in told("ValueError: no such tokenizer")["message"]
    assert told("torch.OutOfMemoryError: CUDA out of memory. Tried to")["status"] == "oom"


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_a_preempted_recipe_is_not_handed_out_again_once_the_gpu_hours_are_spent():
    asked = ask(*TEMPLATE, "search.gpu_hours=1")
    Path("fault").write_text("slurmstepd: error: *** JOB 7 CANCELLED DUE TO PREEMPTION ***")
    log = run(asked)
    log.write_text(re.sub(r"started at \d+", "started at 1", log.read_text()))
    assert tell(asked, log)["result"]["stop_reason"] == "gpu_hours"


@pytest.mark.heavy
def test_a_script_that_the_hook_cannot_enter_is_stopped_before_it_saves():
    Path("slow.py").write_text("import time, torch\ntime.sleep(600)\n")
    Path("job.sh").write_text(f"PYTHONPATH=. {shlex.quote(sys.executable)} slow.py\ntouch saved\n")
    asked = ask("--", "bash", "job.sh")
    error = in_process("tell", asked["out"], 0, run(asked), status=1).stderr
    assert "It cannot be hooked: one of its Pythons has torch, and no hook." in error
    assert not Path("saved").exists()


@pytest.mark.heavy
def test_a_sweep_takes_over_and_a_late_tell_is_kept():
    early, late = ask(), ask()
    logs = run(early), run(late)
    with locked(Path("mine")):  # as by a sweep that is running
        assert tell(early, logs[0])["status"] is None
    done = in_process("sweep", "--json", *TEMPLATE)
    assert "not told: trial 1." in done.stderr
    assert [trial["number"] for trial in json.loads(done.stdout)["trials"]] == [0, 2, 3]
    result = tell(late, logs[1])["result"]
    assert [(trial["number"], trial["status"]) for trial in result["retried"]] == [(1, "ok")]


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_a_late_tell_takes_the_place_of_a_run_that_failed():
    asked = ask(*TEMPLATE, "search.trials=1")
    log = run(asked)
    Path("fault").write_text("ValueError: no GPU here")
    in_process("sweep", *TEMPLATE, "search.trials=1", status=1)
    assert tell(asked, log)["result"]["best"]["status"] == "ok"


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_an_edit_does_not_orphan_the_trials_that_are_out_but_an_output_is_no_edit():
    words = [*TEMPLATE[:-1], f"{TEMPLATE[-1]} metrics.json"]
    Path("metrics.json").write_text("{}")
    asked = ask(*words)
    tell(asked, run(asked))
    assert ask(*words)["number"] == 1
    Path("train.py").write_text(f"{SCRIPT}# edited\n")
    assert (
        "train.py has changed. It has trials out: 1" in in_process("ask", *words, status=2).stderr
    )


@pytest.mark.heavy
def test_a_megatron_command_stops_by_itself_and_is_handed_back_tuned():
    shutil.copy(STAND_INS / "pretrain_gpt.py", ".")
    flags = (
        f"{LLAMA_FLAGS} --tensor-model-parallel-size 8 --micro-batch-size 1 --global-batch-size 8"
    )
    command = shlex.split(f"torchrun --nproc-per-node 8 pretrain_gpt.py {flags} --save ckpt")
    words = ["cluster=h100", "parallelism=none", "memory=none", "recipe.micro_batch=1,2"]
    words += ["search.trials=2", "search.tolerance=0", "--", *command]
    first, second = ask(*words), ask(*words)
    assert not Path("starts").exists()
    assert "--save" not in first["command"]

    Path("other.log").write_text(" tensor_model_parallel_size ...... 4\n")
    assert "it ran with tp=4" in refusal(first["out"], 0, "other.log")
    on_the_node = os.environ | {"PATH": f"{STAND_INS}:{commands.BIN}:{os.environ['PATH']}"}
    tell(first, run(first, on_the_node))
    result = tell(second, run(second, on_the_node))["result"]
    assert {"key": "--micro-batch-size", "from": 1, "to": 2} in result["edits"]
    assert "--save ckpt" in Path(first["out"], "tuned/launch.sh").read_text()
    assert "--exit-interval" not in result["command"]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("trainer=trace", "runs of the whole job"), ("recipe.precision=fp8", "add gate.steps=0")],
)
def test_what_only_a_sweep_can_run_is_refused(setting, reason):
    with pytest.raises(autotune.BadInput, match=reason):
        autotune.ask("model=gpt2", "cluster=h100", "parallelism=none", "memory=none", setting)


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_asks_and_tells_side_by_side_and_from_standard_input():
    def one_trial(_):
        asked = json.loads(commands.autotune("ask", "--json", *TEMPLATE).stdout)
        commands.autotune("tell", "mine", asked["number"], "-", input=run(asked).read_text())

    with ThreadPoolExecutor() as threads:
        list(threads.map(one_trial, range(2)))
    assert len({trial.recipe for trial in stored() if trial.outcome.status == "ok"}) == 2


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_the_built_in_trainer_runs_as_printed(fake_ray):
    words = [*SMALL, "cluster.devices=1", "parallelism=none", "memory=none", "search.trials=1"]
    asked = autotune.ask(*words, "search.repeats=0")
    told = autotune.tell(asked.out, asked.number, run(asked.to_json()))
    figures = told.result.best.outcome.figures
    assert (figures.time_evidence, figures.memory_evidence) == ("measured", "measured")
    assert autotune.sweep(*words, "search.repeats=0").trials == told.result.trials


@pytest.mark.heavy
def test_any_script_has_its_first_run_as_trial_0_and_never_gets_to_save():
    shutil.copy(PROJECT_FILES / "loop.py", ".")
    Path("out").mkdir()
    Path("out/model.pt").write_text("mine")
    Path("notes.py").write_text("open('notes.txt', 'w').close()\n")
    python = shlex.quote(sys.executable)
    Path("job.sh").write_text(f'{python} notes.py\n{python} loop.py "$@"\ntouch uploaded\n')
    words = ["trainer.steps=4", "recipe.micro_batch=8", "trainer.batch_flags=batch,accum"]
    words += ["search.tolerance=0", "--", "bash", "job.sh", "--batch", "2", "--accum", "4"]
    first = ask(*words)
    assert ask(*words)["waiting"] == [0]
    Path("notes.txt").write_text("saved while the trial waited")
    assert tell(first, run(first))["status"] == "ok"
    second = ask(*words)
    assert second["command"].endswith("job.sh --batch 8 --accum 1")
    result = tell(second, run(second))["result"]
    assert [trial["tokens_per_step"] for trial in result["trials"]] == [8, 8]
    assert Path("out/model.pt").read_text() == "mine"
    assert Path("notes.txt").read_text() == "saved while the trial waited"
    assert not Path("uploaded").exists()
    resumed = in_process("sweep", first["out"], "search.repeats=0", "--json")
    assert json.loads(resumed.stdout)["trials"] == result["trials"]
