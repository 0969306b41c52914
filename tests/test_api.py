"""`autotune.plan` and `autotune.sweep` do from Python what the commands do."""

import json
import subprocess
import sys

import pytest

import autotune
from support import commands


def test_words_dicts_and_keywords_give_the_plan_of_the_command_line():
    words = [
        "model=llama3-8b",
        "cluster=h100",
        "cluster.devices=8",
        "recipe.zero=2,3",
        "job.grad_clip=null",
    ]
    expected = json.loads(
        commands.in_process("plan", *words, "recipe.compile=false", "--json").stdout
    )
    planned = autotune.plan(
        {"cluster.devices": 8, "job": {"grad_clip": None}},
        model="llama3-8b",
        cluster="h100",
        recipe={"zero": [2, 3], "compile": False},
    )
    assert isinstance(planned, autotune.Plan)
    assert planned.to_json() == autotune.plan(*words, "recipe.compile=false").to_json() == expected


def test_lists_of_names_and_of_clusters_are_axes():
    planned = autotune.plan(
        {"recipe.recompute": ["selective", "full"]}, model="gpt2", cluster=["h100", "mi300x"]
    )
    assert {answer.problem.cluster.device for answer in planned.answers} == {"h100", "mi300x"}
    assert {answer.recipe.recompute for answer in planned.answers} == {"selective"}


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ([{"job.seq_length": 8}], autotune.BadInput, "seq_len"),
        ([["model=gpt2"]], autotune.BadInput, "is not a setting"),
        (["model=llama3-70b", "cluster=cpu", "cluster.memory=64MiB"], autotune.NothingFits, "fit"),
    ],
)
def test_errors_are_typed(settings, error, message):
    with pytest.raises(error, match=message):
        autotune.plan(*settings)


def test_the_package_loads_nothing_until_it_is_used_and_a_plan_no_heavy_library():
    program = """
import sys, autotune
assert "numpy" not in sys.modules
autotune.plan(model="gpt2", cluster="h100")
print([name for name in ("torch", "ray", "mlflow", "pandas", "plotly") if name in sys.modules])
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
        == "[]\n"
    )


@pytest.mark.heavy
def test_one_process_sweeps_twice_and_the_second_resumes_the_first(here):
    program = f"""
import autotune

class Counter(autotune.Observer):
    def trial_finished(self, number, outcome):
        print(number, outcome.status)

first = autotune.sweep(*{commands.SMALL}, search={{"trials": 1, "repeats": 0}}, observer=Counter())
later = autotune.sweep(first.out, "search.trials=2", "search.prune=false", observer=Counter())
assert isinstance(later, autotune.SweepResult) and later.trials[0] == first.best
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout) == (0, "0 ok\n1 ok\n"), done.stderr
