"""A sweep that was begun before a recipe field existed goes on with that field's simplest value."""

import json

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.storage.folder import open_folder
from autotune.storage.later_fields import ADDED_SINCE_THE_FIRST
from autotune.storage.location import as_resumed
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.preflight import find_candidates

SWEEP = [
    *("model=llama3.2-1b", "cluster=h100", "cluster.devices=2", "job.seq_len=512"),
    *("framework=transformers", "trainer=command", "baseline.micro_batch=1", "baseline.zero=3"),
]
COMMANDS = ["train.py {flags}", "train.py {micro_batch} {accumulation_steps}"]


def begun_earlier(words):
    """Return the folder of this sweep, with the manifest that a release without the fields left."""
    with open_folder(load_request(words)) as folder:
        path = folder.path / "sweep.json"
    manifest = json.loads(path.read_text())
    for field in ADDED_SINCE_THE_FIRST:
        manifest["recipe_fields"].remove(field)
        manifest["identity"].pop(f"recipe.{field}", None)
        manifest["identity"]["baseline"].pop(field, None)
    path.write_text(json.dumps(manifest))
    return folder.path


@pytest.mark.parametrize("command", COMMANDS)
def test_its_recipes_are_still_candidates_each_time_that_it_resumes(here, command):
    words = [*SWEEP, f"trainer.command={command}"]
    assert not load_request(words).baseline.sync_each_batch
    path = begun_earlier(words)
    for again in (words, words, [str(path)]):
        request = as_resumed(load_request(again))
        with open_folder(request) as folder:
            assert folder.path.resolve() == path.resolve()
        recipes = find_candidates(request, Observer()).recipes
        assert recipes.values_of("sync_each_batch") == {True}


def test_a_later_field_that_is_pinned_makes_another_sweep(here):
    words = [*SWEEP, f"trainer.command={COMMANDS[0]}", "out=old"]
    begun_earlier(words)
    request = as_resumed(load_request([*words, "recipe.sync_each_batch=false"]))
    with pytest.raises(BadInput, match="sync_each_batch"), open_folder(request):
        pass


def in_framework(name, *more):
    return [*SWEEP[:4], f"framework={name}", *SWEEP[5:7], f"trainer.command={COMMANDS[0]}", *more]


def opened(words):
    """Return the profile and the folder in which a sweep of these words runs."""
    request = as_resumed(load_sweep_request(words, None, None, Observer()))
    with open_folder(request) as folder:
        return request.problem.framework.name, folder.path


@pytest.mark.parametrize(("name", "out"), [("nemo", []), ("megatron-bridge", ["out=old"])])
def test_a_sweep_begun_under_a_former_alias_resumes_in_that_profile(here, name, out):
    path = begun_earlier(in_framework("megatron", *out))
    for _ in range(2):
        assert opened(in_framework(name, *out)) == ("megatron", path)
    assert opened(in_framework(name, "out=new"))[0] == "megatron-bridge"


def test_a_later_sweep_of_megatron_is_not_one_of_megatron_bridge(here):
    _, path = opened(in_framework("megatron"))
    name, other_path = opened(in_framework("nemo"))
    assert (name, other_path == path) == ("megatron-bridge", False)
