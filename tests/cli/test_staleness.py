"""Stored trials are reused only while all that their figures depend on is unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.commands import GRID_SWEEP, SMALL, in_process

SCRIPT = """
import json, sys
from settings import STEP_S
slowdown = json.load(open(sys.argv[1]))["slowdown"]
open("metrics.json", "a").write("{}")
for step in range(1, 9):
    print(json.dumps({"autotune": {"step": step, "step_time_s": STEP_S * slowdown, "peak_gib": 2}}))
"""
COMMAND = [
    *("sweep", "model=gpt2", "cluster=h100", "search.trials=1", "search.repeats=0", "--json"),
    "trainer.command={python} -B train.py config.json --batch {micro_batch} {accumulation_steps}",
]
MADE_UP = [
    *GRID_SWEEP,
    "trainer.entry=support.trainers.made_up_steps",
    "search.trials=2",
    "search.repeats=0",
]


def run_sweep(*words, **options):
    """Return the sweep's result, and its messages on one line."""
    done = in_process(*words, **options)
    return json.loads(done.stdout), " ".join(done.stderr.split())


def forget_conditions(result):
    """Leave in the manifest only what the first release wrote."""
    manifest = Path(result["out"], "sweep.json")
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({key: stored[key] for key in ("format", "id", "identity")}))


@pytest.fixture
def project(here, quick_mlflow):
    files = {
        "train.py": SCRIPT,
        "settings.py": "STEP_S = 1",
        "config.json": '{"slowdown": 1}',
        "metrics.json": "",
    }
    for name, text in files.items():
        (here / name).write_text(text)
    return here


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("train.py", SCRIPT.replace("STEP_S *", "2 * STEP_S *")),
        pytest.param("settings.py", "STEP_S = 2", marks=pytest.mark.heavy),
        pytest.param("config.json", '{"slowdown": 2}', marks=pytest.mark.heavy),
    ],
    ids=["script", "module", "config"],
)
def test_an_edited_file_gives_a_new_sweep_and_undoing_the_edit_gives_the_old(project, file, text):
    first, _ = run_sweep(*COMMAND)
    original = (project / file).read_text()
    (project / file).write_text(text)
    second, notes = run_sweep(*COMMAND)
    assert f"The trials in {first['out']} are not reused, since {file} has changed." in notes
    assert (first["best"]["step_time_s"], second["best"]["step_time_s"]) == (1, 2)
    assert run_sweep(*COMMAND)[0] == second
    (project / file).write_text(original)
    assert run_sweep(*COMMAND)[0] == first


def test_a_named_folder_starts_afresh_and_keeps_the_earlier_sweep_whole(project):
    first, _ = run_sweep(*COMMAND, "out=out")
    (project / "settings.py").write_text("STEP_S = 3")
    second, notes = run_sweep("sweep", "out", "--json")
    [earlier] = Path("out/earlier").iterdir()
    assert f"settings.py has changed. They are kept in {earlier}." in notes
    assert second["best"]["step_time_s"] == 3
    assert json.loads((earlier / "result.json").read_text()) == first
    assert '"step_time_s": 1' in (earlier / first["best"]["log"]).read_text()
    in_process("report", earlier)


def test_a_script_with_a_typo_runs_once_it_is_fixed(project):
    (project / "train.py").write_text(SCRIPT.replace("json.load", "json.lod"))
    in_process(*COMMAND, "out=out", status=1)
    (project / "train.py").write_text(SCRIPT)
    assert [trial["status"] for trial in run_sweep(*COMMAND, "out=out")[0]["trials"]] == ["ok"]


def test_a_config_that_was_missing_at_first_is_watched_once_it_is_there(project):
    (project / "config.json").unlink()
    in_process(*COMMAND, status=1)
    for slowdown in (2, 3):
        (project / "config.json").write_text(json.dumps({"slowdown": slowdown}))
        assert run_sweep(*COMMAND)[0]["best"]["step_time_s"] == slowdown


def test_a_sweep_of_the_first_release_resumes_and_is_watched_from_then_on(project):
    first, notes = run_sweep(*COMMAND)
    assert "The command rewrites metrics.json" in notes
    forget_conditions(first)
    again, notes = run_sweep(*COMMAND)
    assert again == first
    assert "which are taken to be as they were" in notes
    (project / "settings.py").write_text("STEP_S = 3")
    assert run_sweep(*COMMAND)[0]["best"]["step_time_s"] == 3


def test_a_first_trial_whose_null_loss_turns_out_to_be_a_nan_does_not_win(project):
    (project / "train.py").write_text(
        "import json, sys\nsize = int(sys.argv[3])\nfor step in range(1, 9):\n"
        "    loss = None if size == 1 else 2\n"
        "    print(json.dumps({'autotune': {'step_time_s': size, 'loss': loss}}))"
    )
    result, _ = run_sweep(
        *COMMAND, "search.trials=2", "recipe.micro_batch=1,2", "search.sampler=grid"
    )
    assert [trial["status"] for trial in result["trials"]] == ["ok", "rejected"]
    assert result["best"]["recipe"]["micro_batch"] == 2


def test_a_resume_from_another_folder_moves_nothing(project):
    run_sweep(*COMMAND, "out=out")
    done = in_process("sweep", ".", cwd=project / "out", status=2)
    assert "ran train.py, which is not here" in done.stderr
    assert not (project / "out/earlier").exists()


@pytest.mark.heavy
def test_a_new_version_in_the_commands_python_and_a_new_network_setting_are_noticed(project):
    def with_version(version, **variables):
        metadata = project / "site/deepspeed-0.dist-info/METADATA"
        metadata.parent.mkdir(parents=True, exist_ok=True)
        metadata.write_text(f"Name: deepspeed\nVersion: {version}\n")
        environment = os.environ | {"PYTHONPATH": "site"} | variables
        _, notes = run_sweep(*COMMAND, "out=out", env=environment)
        return notes

    with_version("1.0")
    assert "not reused" not in with_version("1.0", NCCL_DEBUG="INFO")
    assert "the version of deepspeed was 1.0 and is now 2.0" in with_version("2.0")
    assert "is now NCCL_P2P_DISABLE=1" in with_version("2.0", NCCL_P2P_DISABLE="1")


@pytest.mark.heavy
def test_a_new_torch_is_noticed_by_the_built_in_trainer(here, fake_ray, monkeypatch):
    first, _ = run_sweep(*MADE_UP)
    monkeypatch.setattr("autotune.inputs.machine.cache.version", lambda name: "99.0")
    second, notes = run_sweep(*MADE_UP)
    assert "the version of torch was" in notes
    assert second["out"] == f"{first['out']}-2"


@pytest.mark.parametrize("recorded", [True, False], ids=["current manifest", "first release's"])
@pytest.mark.heavy
def test_a_projection_depends_on_the_links(here, fake_ray, recorded):
    words = ["sweep", *SMALL, "cluster=h100", "cluster.devices=16", "job.global_batch=16"]
    words += ["parallelism=none", "memory=none", "recipe.micro_batch=1", "trainer=trace", "--json"]
    first, _ = run_sweep(*words)
    if not recorded:
        forget_conditions(first)
    slow, notes = run_sweep(*words, "cluster.nic_gbps_per_node=0.01")
    assert "cluster.nic_gbps_per_node was 3200.0 and is now 0.01" in notes
    assert slow["best"]["step_time_s"] > 2 * first["best"]["step_time_s"]
    assert run_sweep(*words, "cluster.price_per_device_hour=2")[0]["out"] == first["out"]


def test_a_measurement_does_not_depend_on_the_links(here, fake_ray):
    first, _ = run_sweep(*MADE_UP)
    assert run_sweep(*MADE_UP, "cluster.link_gb_per_s=0.5")[0] == first


@pytest.mark.heavy
def test_an_axis_that_a_later_release_opens_orphans_no_sweep(here, fake_ray, monkeypatch):
    first, _ = run_sweep(*MADE_UP)
    opened = [*MADE_UP, "recipe.fused_loss=auto"]
    assert run_sweep(*opened)[0]["out"] != first["out"]  # typed by the user, it is another sweep
    shutil.rmtree(run_sweep(*opened)[0]["out"])

    monkeypatch.setattr("autotune.storage.widening.default_axes", lambda: ["fused_loss"])
    later, notes = run_sweep(*opened, "search.trials=3")
    assert (later["out"], later["trials"][:2]) == (first["out"], first["trials"])
    assert "goes on in a wider space, with fused_loss open" in notes


@pytest.mark.parametrize("extra", [[], ["--dry-run"]], ids=str)
def test_a_secret_is_refused_before_anything_is_written(here, extra):
    done = in_process(*COMMAND[:-1], f"{COMMAND[-1]} --hub_token s3cret", *extra, status=2)
    assert "trainer.command sets --hub_token" in done.stderr
    assert "s3cret" not in done.stderr + done.stdout
    assert not list(here.iterdir())
