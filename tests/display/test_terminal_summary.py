"""A sweep's summary ends on a short verdict that can be pasted into a shell."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.display.terminal.sweep import print_summary
from autotune.display.text.paths import shown_path
from autotune.schema.outcome import Outcome
from support.outcomes import make_trial, repeated_result

TIE = {1: [3.0], 2: [1.0, 1.02, 0.99], 4: [1.01, 0.98, 1.01]}


def summary(result, capsys):
    print_summary(result)
    return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)


def test_it_ends_on_the_verdict_and_one_command_with_a_relative_path(here, capsys):
    result = replace(repeated_result(TIE), out=here / "my sweeps" / "one")
    ending = summary(result, capsys).split("\n\n")[-1].splitlines()
    headings = [line[:10].strip() for line in ending]
    assert headings == ["Winner:", "", "Speed-up:", "Tie:", "Change:", "Results:", "Next:", ""]
    assert shlex.split(ending[-1])[1:] == ["train", "my sweeps/one", "trainer.steps=100"]


def test_a_narrow_terminal_drops_columns_and_cuts_no_figure(here, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "72")
    printed = summary(repeated_result(TIE), capsys)
    table = printed.partition("Stopped")[0]
    assert "spread" not in table
    assert "…" not in table
    assert re.search(r"mb1 fp32 .* single run .* baseline", table)
    assert max(map(len, table.splitlines())) <= 72


def test_a_rival_that_never_ran_again_is_not_called_a_tie(here, capsys):
    printed = summary(repeated_result({2: [1.0], 4: [1.0]}, "search.repeats=0"), capsys)
    assert "Tie:" not in printed
    assert "trial 1 may be as fast, but no repeats confirm it" in printed


def test_a_gain_that_the_noise_hides_is_followed_by_more_repeats(here, capsys):
    runs = {1: [1.0, 1.4, 0.9], 2: [1.0, 0.9, 1.1]}
    printed = summary(repeated_result(runs, "baseline.micro_batch=1 search.trials=2"), capsys)
    assert "unproven" in printed
    assert printed.endswith(" sweep out search.repeats=4\n")


def test_memory_probes_are_counted_and_have_no_speed(here, capsys):
    result = repeated_result(TIE)
    outcome = Outcome(status="oom", trainer="trace", needed_evidence="traced", device_s=0)
    result = replace(result, probes=(make_trial(3, outcome, result.problem.model, micro_batch=8),))
    assert "Probed:   the memory of 1 recipe (traced): 1 did not fit" in summary(result, capsys)
    [probe] = result.to_json()["probes"]
    assert (probe["number"], probe["status"]) == (3, "oom")
    assert "tokens_per_s_per_device" not in probe


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("{here}/sweeps/one", "sweeps/one"),
        ("{here}", "."),
        ("{here}/-one", "./-one"),
        ("{here}/../beside it", "'../beside it'"),
        ("link/one", "link/one"),
        ("link/../one", "deep/one"),
        ("/mnt/one", "/mnt/one"),
    ],
)
def test_a_path_is_shown_as_it_would_be_typed(here, path, shown):
    (here / "deep/er").mkdir(parents=True)
    (here / "link").symlink_to("deep/er")
    assert shown_path(Path(path.format(here=here))) == shown
