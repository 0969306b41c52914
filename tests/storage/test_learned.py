"""A sweep's lessons are shown, stored, and written as files that a later plan reads."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from autotune.display.report.sweep import sweep_page
from autotune.display.terminal.sweep import print_summary
from autotune.display.text.lessons import lesson_commands
from autotune.inputs.config.request import load_request
from autotune.schema.lesson import Lesson
from autotune.storage.folder import Folder
from autotune.storage.learned import CLUSTER_FILE, learned_files, stored_lessons
from autotune.storage.mlflow.verdict_values import sweep_description
from support.browser import Dom
from support.commands import in_process
from support.outcomes import make_result, make_trial, measured
from support.requests import request_of

WORDS = "model=gpt2 cluster=h100 cluster.devices=16 framework=megatron"
NETWORK = Lesson(sentence="the network is 4x slower", cluster={"nic_busbw_gb_per_s": 11.0})
KERNELS = Lesson(sentence="matmuls take 1.5x as long", framework={"kernel_factor": 1.5})


def saved(here, *lessons, words=WORDS):
    out = here / "my sweep"
    out.mkdir(exist_ok=True)
    result = make_result(request_of(words), out, [make_trial(0, measured(1.0), precision="bf16")])
    result = replace(result, lessons=lessons)
    Folder(out, "id").write_result(result)
    return result


@pytest.mark.parametrize("more_words", ["", "framework.launch_us=7 model.layers=6 job.seq_len=256"])
def test_the_printed_command_plans_with_the_lessons_and_all_else_as_it_was(
    here, capsys, more_words
):
    result = saved(here, NETWORK, KERNELS, words=f"{WORDS} {more_words}")
    print_summary(result)
    [line] = re.findall(r" plan (.*)", capsys.readouterr().out.replace("# plan", ""))
    *settings, flag, config_dir = shlex.split(line)
    problem = load_request(settings, config_dir=here / config_dir).problem
    assert (problem.model, problem.job) == (result.problem.model, result.problem.job)
    assert replace(problem.cluster, name=None) == replace(
        result.problem.cluster, name=None, nic_busbw_gb_per_s=11.0
    )
    assert problem.framework == replace(result.problem.framework, aliases=(), kernel_factor=1.5)
    pinned = ["recipe.tp=1", "recipe.pp=1", "--json"]
    assert json.loads(in_process("plan", *settings, flag, config_dir, *pinned).stdout)["ranked"]


def test_a_model_that_no_preset_names_is_asked_for(here):
    result = saved(here, NETWORK)
    problem = replace(result.problem, model=replace(result.problem.model, name="ours"))
    result = replace(result, request=replace(result.request, problem=problem))
    [(purpose, command)] = lesson_commands(result)
    assert purpose.endswith("add your model= and job")
    assert "model=" not in command


def test_they_are_shown_everywhere_as_inferred_and_are_stored(here, capsys):
    result = saved(here, NETWORK)
    print_summary(result)
    above_the_verdict = capsys.readouterr().out.partition("Winner:")[0]
    for text in (above_the_verdict, Dom(sweep_page(result).html()).text, sweep_description(result)):
        assert NETWORK.sentence in text
        assert "not measured" in text
    assert stored_lessons(result.out) == (NETWORK,)


def test_a_later_result_removes_what_it_no_longer_holds_but_never_the_users_file(here):
    out = saved(here, NETWORK, KERNELS).out
    saved(here, NETWORK)
    assert learned_files(out) == [out / CLUSTER_FILE]
    saved(here)
    assert not (out / CLUSTER_FILE).exists()
    (out / CLUSTER_FILE).write_text("device: mine")
    saved(here, NETWORK)
    assert ((out / CLUSTER_FILE).read_text(), learned_files(out)) == ("device: mine", [])
