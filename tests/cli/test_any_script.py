"""Any PyTorch script after -- is timed with no edit, and searched over the flags that are named."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.request import CommandSettings, template_setting
from autotune.inputs.commands.script import ScriptStack
from autotune.inputs.commands.words import parse_command
from autotune.schema.reports import Setup
from support.commands import autotune, in_process
from support.fine_tuning import PROJECT_FILES

QUICK = ["sweep", "--json", "trainer.steps=4", "search.repeats=0"]
LOOP = [sys.executable, "loop.py", "--batch", "2", "--accum", "4"]


@pytest.fixture(autouse=True)
def users_files(here, quick_mlflow):
    shutil.copy(PROJECT_FILES / "loop.py", here)
    Path("out").mkdir()
    Path("out/model.pt").write_text("A trial that resumed from this would fail.")


@pytest.mark.heavy
def test_named_flags_are_searched_and_the_users_files_stay(here):
    words = [*QUICK, "search.trials=2", "recipe.micro_batch=8", "recipe.extra.prefetch=true"]
    words += ["trainer.batch_flags=batch,accum", "--", *LOOP]
    result = json.loads(in_process(*words).stdout)
    assert result["command"] == [*LOOP[:3], "8", "--accum", "1", "--prefetch"]
    assert result["edits"] == [
        {"key": "--batch", "from": 2, "to": 8},
        {"key": "--accum", "from": 4, "to": 1},
        {"key": "--prefetch", "from": False, "to": True},
    ]
    assert result["parameters"] == 8 * 27 + 8 + 288 * 10 + 10
    assert [trial["tokens_per_step"] for trial in result["trials"]] == [8, 8]
    assert result["baseline"]["step_time_s"] >= 4 * 0.04  # Two optimizers make one step.
    assert result["baseline"]["recipe"]["precision"] == "fp32"
    assert Path("out/model.pt").read_text().startswith("A trial")
    assert sorted(path.name for path in here.iterdir()) == ["loop.py", "out", "sweeps"]

    # Settings that are refused are forgotten.
    for refused in ("recipe.tp=2", "recipe.micro_batch=4"):
        in_process("sweep", result["out"], refused, status=2)

    # The same command, or the folder alone, resumes and runs nothing.
    for again in (words, ["sweep", result["out"], "--json"]):
        resumed = in_process(*again)
        assert json.loads(resumed.stdout) == result
        assert "Running your command" not in resumed.stderr
    assert (
        "tuned/launch.sh"
        in Path(in_process("report", result["out"]).stdout.split()[-1]).read_text()
    )


@pytest.mark.parametrize(
    ("before", "name", "old", "new", "after"),
    [
        ("--workers 0 mine", "workers", 0, 4, "--workers 4 mine"),
        ("--kernel math mine 3", "kernel", "math", "flash", "--kernel flash mine 3"),
        ("--amp mine", "amp", True, False, "mine"),
        ("--amp False mine", "amp", False, True, "--amp true mine"),
        ("--workers=0 mine", "workers", 0, 4, "--workers=4 mine"),
    ],
)
def test_positional_arguments_after_a_searched_flag_stay(before, name, old, new, after):
    command = parse_command(["python", "t.py", *before.split()])
    trainer = CommandSettings([], command, None).first_run_request().trainer
    stack, draft = ScriptStack(command, Setup(tool="script"), trainer), Draft(command, Path())
    assert stack.switch_value(name, [old, new]) == old
    stack.set_switch(draft, name, old, new)
    assert " ".join(draft.command.arguments) == after


@pytest.mark.heavy
def test_an_edit_starts_afresh_and_a_broken_edit_loses_nothing():
    words = [*QUICK, "out=mine", "--", *LOOP]
    assert "The script is only timed" in in_process(*words).stderr
    script = Path("loop.py").read_text()

    Path("loop.py").write_text(f"import a_missing_package\n{script}")
    assert "No module named 'a_missing_package'" in in_process(*words, status=1).stderr
    assert Path("mine/study.db").exists() and not Path("mine/earlier").exists()

    Path("loop.py").write_text(f"# An edit.\n{script}")
    assert "not reused, since loop.py has changed" in in_process(*words).stderr
    assert len(list(Path("mine/earlier").glob("*/first-run/log.txt"))) == 1
    assert "holds a different sweep" in in_process(*words, "--prefetch", status=2).stderr


@pytest.mark.heavy
def test_a_flag_that_changes_the_global_batch_is_an_error():
    result = json.loads(in_process(*QUICK, "recipe.extra.batch=2,8", "--", *LOOP).stdout)
    assert result["trials"][1]["status"] == "failed"
    assert "a step had 32 examples, and the baseline's had 8" in result["trials"][1]["message"]
    assert result["edits"] == []


@pytest.mark.heavy
def test_a_run_that_passes_the_memory_limit_is_out_of_memory():
    done = in_process(*QUICK, "cluster.memory=100MiB", "--", *LOOP, status=3)
    [trial] = json.loads(done.stdout)["trials"]
    assert (trial["status"], trial["memory_evidence"]) == ("oom", "measured")
    assert trial["needed_gib"] > 0.1


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-I", *LOOP[1:]],
        pytest.param(["env", "PYTHONPATH=.", *LOOP], marks=pytest.mark.heavy),
        [sys.executable, "-c", "pass"],
    ],
)
def test_a_command_that_cannot_be_hooked_is_stopped_at_once(command):
    assert "It cannot be hooked" in in_process(*QUICK, "--", *command, status=1).stderr
    assert Path("out/model.pt").read_text().startswith("A trial")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- no-such-program", "no-such-program, which is not a program here"),
        ("-- python t.py --hub_token hf_secret", "--hub_token"),
        ("job.global_batch=4 -- python t.py", "comes from the command"),
        ("trainer.batch_flags=batch -- python t.py", "must name two flags"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, message):
    assert message in in_process("sweep", *words.split(), status=2).stderr
    assert not list(Path().glob("sweeps/*/first-run*"))


def test_the_users_own_sitecustomize_still_runs(here):
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("import sys; sys.is_customised = True")
    Path("t.py").write_text("import sys; raise ValueError(f'customised: {sys.is_customised}')")
    words = ["--", "PYTHONPATH=mine", sys.executable, "t.py"]
    assert "customised: True" in in_process(*QUICK, *words, status=1).stderr


def test_a_folder_of_the_users_own_is_not_taken_over():
    Path("hook").mkdir()
    assert (
        "its hook would be overwritten"
        in in_process("sweep", "out=.", "--", *LOOP, status=2).stderr
    )
    assert Path("hook").exists()


def test_a_command_with_fields_is_a_template():
    words = ["model=gpt2", "cluster=h100", "--dry-run", "--json", "--", "t", "-b", "{micro_batch}"]
    first = json.loads(in_process("sweep", *words).stdout)["first"][0]
    assert first["command"] == f"t -b {first['recipe']['micro_batch']}"
    assert template_setting(["t", "--run_name", "{model}-{precision}"]) is None


@pytest.mark.heavy
def test_ray_workers_run_trials_side_by_side_and_mlflow_has_them():
    from autotune.storage.mlflow.tracking import Tracking

    Path("ranks.py").write_text(
        "import os, runpy, time\nimport torch.distributed\n"
        "torch.distributed.init_process_group('gloo')\n"
        "print('port', os.environ['MASTER_PORT'])\n"
        "runpy.run_path('loop.py')\n"
    )
    launcher = [Path(sys.executable).with_name("torchrun"), "--master-addr", "127.0.0.1"]
    words = [*QUICK, "search.concurrency=2", "search.trials=3", "search.sampler=grid"]
    words += ["trainer.batch_flags=batch,accum", "--", *launcher, "ranks.py", *LOOP[2:]]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = autotune(*words, env=environment)
    assert "Trials run on 2 Ray workers with 1 CPU each" in done.stderr
    assert done.stderr.index("trial 2: mb") < done.stderr.index("trial 1: ok")
    assert [trial["status"] for trial in json.loads(done.stdout)["trials"]] == ["ok"] * 3
    logs = "".join(log.read_text() for log in Path().glob("sweeps/*/**/log.txt"))
    assert len(set(re.findall(r"^port (\d+)", logs, re.MULTILINE))) == 3

    client = Tracking.from_environment().client()
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, "metrics.tokens_per_step = 8")
    assert len(runs) == 3
