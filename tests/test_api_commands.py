"""Each command has a Python function, which gives what the command prints as JSON."""

import argparse
import inspect
import json
import pickle
import pkgutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import autotune
import autotune.api
from autotune.cli.main import COMMANDS
from autotune.inputs.datasets import process
from autotune.inputs.datasets.counting import count_tokens
from support.commands import SMALL, in_process
from support.own_data import write_jsonl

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


def test_a_word_of_a_command_may_be_a_number():
    command = "trl", "sft", "--max_length", 256
    assert autotune.plan(*GPT2, "--", *command).answers[0].problem.job.seq_len == 256
    with pytest.raises(autotune.BadInput, match="unpack a list"):
        autotune.plan(*GPT2, "--", list(command))


def test_max_gives_the_length_that_its_answers_have():
    plan = autotune.plan(*GPT2, "framework=trl", job={"seq_len": "max"})
    [longest] = plan.largest
    assert set(plan.to_dataframe()["job.seq_len"]) == {longest.value}
    assert f"max_length={longest.value}" in plan._repr_html_()
    assert pickle.loads(pickle.dumps(plan)).to_json() == plan.to_json()


def test_a_dataset_is_a_path_and_its_columns_are_a_list(here, monkeypatch):
    # Counting in this process saves the imports of another.
    monkeypatch.setattr(process, "ask", lambda question: count_tokens(question, lambda *_: None))
    path = write_jsonl(here / "my, data.jsonl", [{"Q": "q" * 40, "A": "a" * 80, "text": "x"}] * 20)
    job = {"dataset": path, "dataset_columns": ["Q", "A"], "tokenizer": "estimate"}
    plan = autotune.plan(*GPT2, job=job)
    # The two columns are 30 tokens of four characters, and an end token follows.
    assert plan.answers[0].problem.job.tokens == 20 * 31
    assert "Epoch" in plan._repr_html_()


def test_a_table_in_memory_is_refused_with_the_way_out():
    with pytest.raises(autotune.BadInput, match=r"plan\.prices .*DataFrame.* Save it to a file"):
        autotune.plan(*GPT2, {"plan.prices": pd.DataFrame({"gpu": ["h100"], "price": [2]})})


def test_two_dashes_before_settings_only_end_the_flags(here):
    assert in_process("explain", "--", *GPT2).stdout == in_process("explain", *GPT2).stdout != ""


def test_a_result_that_is_unpickled_in_a_new_process_still_shows_itself():
    plan = autotune.plan(*GPT2)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)._repr_html_())"
    shown = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(plan))
    assert shown.decode().strip() == plan._repr_html_()


def test_a_dry_run_has_a_row_for_each_of_its_first_trials(here):
    dry_run = autotune.sweep(*SMALL, dry_run=True)
    micro_batches = [entry["recipe"]["micro_batch"] for entry in dry_run.to_json()["first"]]
    assert list(dry_run.to_dataframe()["recipe.micro_batch"]) == micro_batches


@pytest.mark.heavy
def test_train_returns_each_step(here, fake_ray):
    trained = autotune.train(*SMALL, "cluster.devices=1")
    assert trained.outcome.status == "ok"
    assert list(trained.to_dataframe()["loss"]) == [step.loss for step in trained.outcome.steps]
    assert "measured" in repr(trained)
