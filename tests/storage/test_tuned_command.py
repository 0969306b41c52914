"""The tuned command is read back from a sweep's stored result, for `autotune report`."""

import json
from dataclasses import replace

import pytest

from autotune.schema.tuned import Edit, Suggestion, TunedCommand
from autotune.storage.folder import Folder
from autotune.storage.tuned_command import stored_tuned_command
from support.outcomes import SWEEP, make_result, make_trial, run
from support.requests import request_of

EDITS = (
    Edit(key="optim", old=None, new="${x}", place="my config.yaml"),
    Edit(key="bf16", old=False, new=True, place="train.py, line 3", is_in_code=True),
)


@pytest.fixture
def result(here):
    tuned = TunedCommand(
        words=("python", "train.py"),
        edits=EDITS,
        launch_script=here / "tuned" / "launch.sh",
        training_s=(None, 60.0),
        suggestions=(Suggestion(setting="recipe.extra.packing=true", gain=0.5),),
    )
    result = replace(make_result(request_of(SWEEP), here, [make_trial(0, run(1.0))]), tuned=tuned)
    Folder(here, "id").write_result(result)
    return result


def test_it_reads_back_as_it_was(result):
    assert stored_tuned_command(result) == result.tuned


def test_the_edits_of_an_earlier_winner_are_not_shown(result):
    trials = [*result.trials, make_trial(1, run(0.5), micro_batch=2)]
    assert stored_tuned_command(make_result(result.request, result.out, trials)) is None


def test_a_result_without_places_still_gives_its_edits(result, here):
    stored = result.to_json()
    del stored["edit_places"]
    (here / "result.json").write_text(json.dumps(stored))
    assert [edit.key for edit in stored_tuned_command(result).edits] == ["optim", "bf16"]
