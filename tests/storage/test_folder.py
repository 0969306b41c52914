"""A sweep finds, locks and fills its folder, and overwrites nothing else."""

import csv
import json
from operator import itemgetter

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.run import Run
from autotune.storage.folder import open_folder
from support.outcomes import make_result, make_trial, measured


def opened(words=""):
    with open_folder(load_request(words.split())) as folder:
        return folder


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".lock"}


def test_the_default_folder_follows_the_problem_and_not_the_budget(here):
    first = opened()
    assert first.path.parent.name == "sweeps"
    assert first.path.name.startswith("tiny-")
    assert opened("search.trials=50 trainer.timeout_s=9") == first == opened(str(first.path))
    others = [
        "job.seq_len=32",
        "model.layers=1",
        "cluster.memory=99MiB",
        "recipe.zero=3",
        "trainer.steps=20",
        "model.heads=4,8",
        "baseline.zero=3",
        "search.objective=memory",
    ]
    assert len({first.path, *(opened(words).path for words in others)}) == 1 + len(others)


def test_the_text_counts_by_its_content_and_not_its_name(here):
    for name, text in {"a": "same", "b": "same", "c": "other"}.items():
        (here / name).write_text(text)
    assert opened("job.data=a") == opened("job.data=b") != opened("job.data=c")


def test_a_different_sweep_is_refused_with_the_difference_and_nothing_is_touched(here):
    before = contents(opened("out=mine").path)
    with pytest.raises(BadInput, match=r"job.seq_len is 64 there and 32 here"):
        opened("out=mine job.seq_len=32")
    assert contents(here / "mine") == before


def test_a_newer_format_is_refused(here):
    manifest = opened("out=mine").path / "sweep.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(BadInput, match="has format 2"):
        opened("out=mine")


def test_the_users_own_files_are_never_overwritten(here):
    (here / "config.yaml").write_text("mine")
    with pytest.raises(BadInput, match=r"config\.yaml would be overwritten"):
        opened("out=.")
    with pytest.raises(BadInput, match="cannot be written"):
        opened("out=config.yaml")
    assert contents(here) == {"config.yaml": b"mine"}


def test_a_second_driver_is_refused(here):
    with open_folder(load_request([])), pytest.raises(BadInput, match="Another sweep is running"):
        opened()


def test_the_result_files_agree_and_the_winner_loads_again(here):
    request = load_request([])
    trials = (
        make_trial(0, measured(2.0)),
        make_trial(1, measured(1.0), zero=3),
        make_trial(2, Outcome(status="oom"), tp=2),
    )
    with open_folder(request) as folder:
        folder.write_result(make_result(request, folder.path, trials))

    assert json.loads((folder.path / "result.json").read_text())["best"]["recipe"]["zero"] == 3
    assert load_request([str(folder.path / "best.yaml")]) == request.pinned_to(trials[1].recipe)
    best_run = Run.from_json(json.loads((folder.path / "best.json").read_text()))
    assert best_run == request.run(trials[1].recipe)
    rows = csv.DictReader((folder.path / "runs.csv").read_text().splitlines())
    cells = itemgetter("dp", "status", "step_time_s", "sequence_parallel")
    assert [cells(row) for row in rows] == [
        ("2", "ok", "2.0", "false"),
        ("2", "ok", "1.0", "false"),
        ("1", "oom", "", "false"),
    ]
