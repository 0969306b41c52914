"""stored/format1 is from a release whose trials had no pipeline or context parallelism.

Never regenerate it.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from autotune.schema.run import Run
from support.browser import Dom
from support.commands import SMALL, in_process

STORED = Path(__file__).parent.parent / "stored" / "format1"
# The formats are those of the machine that ran it.
AS_FIRST_TYPED = [*SMALL, "cluster.memory=64MiB", "out=old", "cluster.formats=fp32"]


@pytest.fixture
def old(here):
    shutil.copytree(STORED, here / "old")
    with closing(sqlite3.connect(here / "old" / "study.db")) as database:
        database.executescript((STORED / "study.sql").read_text())
    return json.loads((STORED / "result.json").read_text())


def holds(new, stored):
    """Return whether every stored key has its stored value. There may be more keys."""
    if isinstance(stored, dict):
        return all(holds(new[key], value) for key, value in stored.items())
    return new == stored


def has_first_runs(trials, old):
    """Return whether the trials begin with the stored ones, which were given by their first run."""
    pairs = zip(trials[: len(old["trials"])], old["trials"], strict=True)
    return all(holds(new | new["single_runs"][0], stored) for new, stored in pairs)


@pytest.mark.parametrize(
    "words", [["old"], [*AS_FIRST_TYPED, "search.trials=3", "search.repeats=1"]]
)
def test_an_old_sweep_opens_with_all_its_trials(old, words, quick_mlflow):
    done = in_process("sweep", *words, "--json")
    assert "Starting the workers" not in done.stderr
    result = json.loads(done.stdout)
    assert len(result["trials"]) == 3
    assert has_first_runs(result["trials"], old)
    assert holds(result["best"], old["best"])


@pytest.mark.heavy
def test_an_old_sweep_resumes_in_a_wider_space_and_repeats_no_trial(old, fake_ray):
    words = [
        "old",
        "search.trials=12",
        "search.repeats=0",
        "search.sampler=random",
        "search.prune=false",
        "--json",
    ]
    trials = json.loads(in_process("sweep", *words).stdout)["trials"]
    assert has_first_runs(trials, old)
    assert [trial["status"] for trial in trials] == ["ok"] * 12
    assert len({json.dumps(trial["recipe"]) for trial in trials}) == 12
    assert any(trial["recipe"]["pp"] > 1 for trial in trials)


def test_an_old_sweeps_winner_and_run_table_are_read(old):
    recipe = Run.from_json(json.loads((STORED / "best.json").read_text())).recipe
    assert holds(vars(recipe), old["best"]["recipe"])
    explained = json.loads(in_process("explain", "old", "--json").stdout)
    assert holds(explained["recipe"], old["best"]["recipe"])
    planned = in_process("plan", *AS_FIRST_TYPED, "search.history=old/runs.csv")
    assert "3 of this very problem" in planned.stderr


def test_an_old_sweep_gets_a_report_and_its_files_are_unchanged(old, here):
    before = {path: path.read_bytes() for path in (here / "old").iterdir()}
    assert json.loads(in_process("report", "old", "--json").stdout) == {"out": "old/report.html"}
    texts = Dom((here / "old/report.html").read_text()).texts
    assert f"{old['best']['tokens_per_s_per_device']:,.0f}" in texts
    assert "Stopped after 3 trials: search.trials is reached." in texts
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("words", "damaged", "status", "message"),
    [
        (["old", "search.trials=9"], None, 2, "Only out= can"),
        (["old", "out=old/runs.csv"], None, 2, "would be overwritten"),
        (["."], None, 2, "has no sweep.json"),
        ([], None, 2, "There is no sweep"),
        (["old"], b"not a database", 1, "study.db cannot be used"),
        (["old"], b"", 1, "study.db"),
    ],
)
def test_a_report_that_cannot_be_written_says_why(old, here, words, damaged, status, message):
    if damaged is not None:
        (here / "old/study.db").write_bytes(damaged)
    assert message in in_process("report", *words, status=status).stderr
