"""A plug-in that fails in a step is named, with its file and line."""

import sys
from dataclasses import replace

import pytest

from autotune.schema.plugin import Plugin
from autotune.schema.plugin_code import plugin_fault
from support.plugins import BODY_LINE, write_plugin
from support.problems import LLAMA, make_problem, make_run


def plugin_that(folder, statement):
    body = f"matrices = ('mlp.*',)\ndef matmul(self, x, w): {statement}"
    path = write_plugin(folder, "mine", body)
    return Plugin(name="mine", path=str(path), source=path.read_text())


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("return x @ w", "RuntimeError: mat1 and mat2 shapes"),
        ("import sys; sys.exit(0)", "it calls sys.exit(0)"),
    ],
)
def test_a_fault_in_a_step_is_the_plugins(ranks, tmp_path, statement, reason):
    plugin = plugin_that(tmp_path, statement)
    problem = replace(make_problem(LLAMA, devices=1), plugins=(plugin,))
    failure = ranks.train(make_run(problem, technique="mine"))
    assert (failure.status, failure.of_machine) == ("failed", False)
    assert failure.message.startswith(
        f"In the plug-in mine ({plugin.path}, line {BODY_LINE + 1}): {reason}"
    )


def test_an_exit_on_a_signal_is_not_the_plugins(tmp_path):
    def handler():
        sys.exit(1)

    with pytest.raises(SystemExit) as caught:
        plugin_that(tmp_path, "x()").technique.matmul(handler, None)
    assert plugin_fault(caught.value) is None
