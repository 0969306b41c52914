"""A sweep with a plug-in opens without it, and resumes only with the very same code.

stored/plugin is such a sweep, with made-up steps and a plug-in that is gone. Never regenerate it.
"""

import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import autotune
from autotune.display.report.write import stored_result
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.run import Run
from autotune.storage.mlflow.trial_values import trial_params
from support.commands import GRID_SWEEP, SMALL, in_process
from support.plugins import has_run, write_plugin

STORED = Path(__file__).parent.parent / "stored" / "plugin"
ONE_RECIPE = ["parallelism=none", "memory=none", "recipe.micro_batch=4"]
LOOPBACK = {"PET_LOCAL_ADDR": "127.0.0.1"}
SCALED = "matrices = ('mlp.*',)\ndef matmul(self, x, w): return x @ w.T * {}"


@pytest.fixture
def old(here):
    folder = shutil.copytree(STORED, here / "old")
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.executescript((STORED / "study.sql").read_text())
    return folder


def test_a_stored_sweep_opens_whole_and_runs_nothing(old, here):
    namesake = write_plugin(here / "conf", "halved")
    result = stored_result(old, namesake.parent)
    assert [trial.recipe.technique for trial in result.trials] == [None, "halved"]
    assert result.best.recipe.technique == "halved"
    assert result.problem.technique("halved").cost.forward_share == 0.5
    assert trial_params(result.request, result.best)["technique"] == "halved"
    assert "halved" in json.dumps(result.to_json())
    assert "halved" in autotune.report(old).out.read_text()

    plan = in_process("plan", old / "config.yaml", "--config-dir", namesake.parent)
    assert "halved, whose code is not run" in " ".join((plan.stdout + plan.stderr).split())
    assert len(autotune.predict(old / "runs.csv").rows) == 2
    exported = autotune.export(old, config_dir=namesake.parent)
    assert "--technique halved" in exported.files["launch.sh"]
    assert "stored sweep's copy of the plug-in halved" in " ".join(exported.warnings)
    assert exported.files["run.json"].count("x @ w.T * 0.5") == 1
    with pytest.raises(BadInput, match=r"No exact export to megatron.*technique"):
        autotune.export(old, to="megatron")
    assert not has_run(namesake)


def test_a_plugin_that_is_gone_may_still_be_named_in_its_sweep(old):
    done = in_process("explain", old, "recipe.technique=halved", "recipe.micro_batch=2")
    assert "mb2 bf16 halved" in done.stdout
    assert "halved, whose code is not run" in " ".join(done.stderr.split())


def test_what_needs_the_code_says_so(old):
    for command in ("sweep", "train", "ask"):
        assert (
            "Add the --config-dir that has halved.py" in in_process(command, old, status=2).stderr
        )
    run_file = old / "best.json"
    run_file.write_text(run_file.read_text().replace("* 0.5", "* 5"))
    with pytest.raises(BadInput, match="needs the code of the plug-in halved"):
        autotune.export(old)


def test_a_sweep_that_lost_its_record_runs_nothing(old, here):
    namesake = write_plugin(here / "conf", "halved")
    config = old / "config.yaml"
    text = config.read_text()
    config.write_text(text.replace("sha256", "sha"))
    with pytest.raises(BadInput, match="damaged section plugins"):
        stored_result(old, namesake.parent)
    config.write_text(text.partition("\nplugins:")[0])
    with pytest.raises(BadInput, match="no record of its plug-in halved"):
        stored_result(old, namesake.parent)
    assert not has_run(namesake)


def test_a_run_file_holds_only_its_own_plugin_and_runs_it_only_if_named(here):
    mine, _ = write_plugin(here, "mine"), write_plugin(here, "other")
    request = load_request([*SMALL, "recipe.technique=mine,other"], config_dir=here)
    document = request.run(request.problem.framework.default_recipe).to_json()
    assert "plugin" not in document
    autotune.train(*SMALL, *ONE_RECIPE, "recipe.technique=mine", config_dir=here, write="run.json")
    run = Run.from_json(json.loads(Path("run.json").read_text()))
    assert [plugin.source for plugin in run.problem.plugins] == [mine.read_text()]

    Path(f"{mine}.ran").unlink()
    command = [sys.executable, "-m", "autotune.trainers", "run.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "add --technique mine" in done.stderr
    assert not has_run(mine)


@pytest.mark.heavy
def test_an_edited_plugin_shares_no_trial_with_its_earlier_self(here, fake_ray):
    write_plugin(here / "conf", "mine")
    words = ["recipe.technique=null,mine", "trainer.entry=support.trainers.made_up_steps"]
    in_process(
        *GRID_SWEEP, *ONE_RECIPE, *words, "search.repeats=0", "out=s", "--config-dir", "conf"
    )
    (here / "conf").rename(here / "moved")
    assert "Starting the workers" not in in_process("sweep", "s", "--config-dir", "moved").stderr

    write_plugin(here / "moved", "mine", "def cost(self, problem): return Cost(forward_share=2)")
    said = " ".join(in_process("sweep", "s", "--config-dir", "moved").stderr.split())
    assert "not reused, since the plug-in mine was a file with SHA-256" in said
    [earlier] = (here / "s" / "earlier").iterdir()
    for folder, share in ((earlier, 1), (here / "s", 2)):
        result = stored_result(folder)
        assert len(result.trials) == 2
        assert result.problem.technique("mine").cost.forward_share == share


@pytest.mark.heavy
def test_a_trial_that_is_handed_out_runs_and_is_told_without_the_file(here, quick_mlflow):
    path = write_plugin(here / "conf", "mine", SCALED.format(2))
    words = [*SMALL, *ONE_RECIPE, "cluster.devices=1", "recipe.technique=mine", "out=s"]
    words += ["recipe.micro_batch=4,8", "search.sampler=grid"]  # so that the sweep goes on
    asked = autotune.ask(*words, "search.repeats=0", config_dir="conf")
    source = path.read_text()
    path.unlink()
    Path(f"{path}.ran").unlink()
    with Path("log").open("w") as log:
        words = shlex.split(asked.command)
        subprocess.run(words, stdout=log, stderr=log, env=os.environ | LOOPBACK, check=True)
    Path(f"{path}.ran").unlink()  # The trainer has run it.

    told = in_process("tell", "s", asked.number, "log")
    assert told.stdout.endswith("ask s --config-dir conf\n")
    assert not has_run(path)
    assert stored_result(Path("s")).best.recipe.technique == "mine"
    assert json.loads(Path("s/best.json").read_text())["plugin"]["source"] == source


@pytest.mark.heavy
def test_each_plugin_trains_as_itself_on_a_reused_worker(here, fake_ray):
    # Each removes its own file once the driver has it, as on a node that never had one.
    for name, factor in (("same", 1), ("tripled", 3)):
        vanish = "\nimport pathlib; pathlib.Path(__file__).unlink(missing_ok=True)"
        write_plugin(here / "conf", name, SCALED.format(factor) + vanish)
    words = ["recipe.technique=null,same,tripled", "search.repeats=0", "search.prune=false"]
    in_process(*GRID_SWEEP, *ONE_RECIPE, *words, "out=s", "--config-dir", "conf")
    result = stored_result(Path("s"))
    losses = {
        trial.recipe.technique: [step.loss for step in trial.outcome.steps]
        for trial in result.trials
    }
    assert losses["same"] == pytest.approx(losses[None])
    assert losses["tripled"] != pytest.approx(losses[None])
