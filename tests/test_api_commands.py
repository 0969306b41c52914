"""Each command has a Python function, which gives what the command prints as JSON."""

import argparse
import http.client
import inspect
import json
import pkgutil
from urllib.parse import urlsplit

import numpy as np
import pytest

import autotune
import autotune.api
from autotune.cli.main import COMMANDS
from autotune.storage.mlflow.tracking import EXPERIMENT, Tracking
from support.commands import SMALL, in_process

FUNCTIONS = [name for name in autotune.__all__ if name.islower()]
GPT2 = ["model=gpt2", "cluster=h100", "cluster.devices=1"]
RUNS = """\
layers,hidden,heads,ffn_hidden,vocab,device,devices,seq_len,global_batch,micro_batch,step_time_s
12,768,12,3072,50304,h100,1,1024,8,1,0.09
12,768,12,3072,50304,h100,1,1024,8,8,0.04
"""


def test_the_commands_and_the_functions_are_the_same():
    assert set(FUNCTIONS) == set(COMMANDS) - {"completion"}  # which only a shell can use
    assert autotune.__all__ == autotune.api.__all__
    # Importing a sub-package would put it in the place of a function of its name.
    assert {module.name for module in pkgutil.iter_modules(autotune.__path__)}.isdisjoint(FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_argument_of_a_command_is_a_parameter_of_its_function(name):
    parser = argparse.ArgumentParser(add_help=False)
    COMMANDS[name].add_arguments(parser)
    arguments = {action.dest.replace("overrides", "settings") for action in parser._actions}
    assert arguments - {"json"} <= set(inspect.signature(getattr(autotune, name)).parameters)


@pytest.mark.parametrize(
    ("name", "words", "flags", "keywords"),
    [
        ("explain", GPT2, [], {}),
        ("shape", [*SMALL, "parallelism=none", "memory=none"], [], {}),
        ("replay", ["runs.csv", "search.trials=2"], [], {}),
        ("export", GPT2, ["--to", "transformers"], {"to": "transformers"}),
        ("report", [*GPT2, "out=page.html"], [], {}),
        ("config", GPT2, [], {}),
        ("presets", ["model"], [], {}),
        ("sweep", SMALL, ["--dry-run"], {"dry_run": True}),
        ("train", SMALL, ["--write", "run.json"], {"write": "run.json"}),
    ],
)
def test_a_function_is_silent_and_gives_its_commands_json(
    here, capfd, name, words, flags, keywords
):
    (here / "runs.csv").write_text(RUNS)
    result = getattr(autotune, name)(*words, **keywords)
    assert capfd.readouterr() == ("", "")
    printed = in_process(name, *words, *flags, "--json").stdout
    assert json.loads(json.dumps(result.to_json())) == json.loads(printed)


def test_a_config_is_read_back_from_its_yaml(here):
    config = autotune.config(*GPT2, job={"seq_len": 256})
    (here / "mine.yaml").write_text(config.to_yaml())
    assert autotune.config(here / "mine.yaml").sections["job"]["seq_len"] == 256


def test_a_command_is_refused_where_it_would_be_ignored():
    with pytest.raises(autotune.BadInput, match="take a command after --"):
        autotune.shape(*GPT2, "--", "python", "train.py")


def test_python_lists_and_arrays_compare_jobs():
    jobs = {"job.seq_len": np.array([256, 512]), "job.adapter": ["lora", "qlora"]}
    frame = autotune.plan(*GPT2, jobs).to_dataframe()
    assert sorted(zip(frame["job.seq_len"], frame["job.adapter"], strict=True)) == [
        (256, "lora"),
        (256, "qlora"),
        (512, "lora"),
        (512, "qlora"),
    ]


@pytest.mark.heavy
def test_train_returns_each_step(here, fake_ray):
    trained = autotune.train(*SMALL, "cluster.devices=1")
    assert trained.outcome.status == "ok"
    assert list(trained.to_dataframe()["loss"]) == [step.loss for step in trained.outcome.steps]
    assert "measured" in repr(trained)


@pytest.mark.heavy
def test_the_ui_answers_until_it_is_stopped(here, quick_mlflow):
    Tracking.from_environment().client().create_experiment(EXPERIMENT)
    with autotune.ui(port=0) as ui:
        port = urlsplit(ui.link).port
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        assert connection.getresponse().status == http.client.OK
        connection.close()
    with pytest.raises(ConnectionRefusedError):
        connection.connect()
