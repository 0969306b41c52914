"""`autotune replay` runs the search against the rows of a run table."""

import json
import random
import re

import pytest

from autotune.cli.main import main
from support.tables import as_csv, rows_of


@pytest.fixture
def replayed(here, capsys):
    """Return a function that replays rows, and gives each group's order of trials."""

    def run(rows, *words):
        (here / "runs.csv").write_text(as_csv(*rows))
        assert main(["replay", "runs.csv", *words, "--json"]) == 0
        groups = json.loads(capsys.readouterr().out)["groups"]
        return {group["group"]: group["order"] for group in groups}

    return run


def slow_links(recipe):
    return 1 + 0.15 * recipe.tp


@pytest.mark.parametrize("sampler", ["belief", "tpe", "random", "grid"])
def test_the_outcomes_of_rows_not_yet_picked_cannot_change_the_order(replayed, sampler):
    rows = rows_of(slowdown=slow_links, group="a")
    generator = random.Random(0)
    order = replayed(rows, f"search.sampler={sampler}")["a"]
    assert len(set(order)) == 8

    def scrambled(row):
        figures = {
            "step_time_s": generator.uniform(0.1, 30),
            "peak_reserved_gib": generator.uniform(1, 79),
        }
        return row | figures | {"status": generator.choice(["ok", "oom"])}

    for revealed in (0, 1, 3, 7):
        changed = [
            row if number in order[:revealed] else scrambled(row) for number, row in enumerate(rows)
        ]
        new_order = replayed(changed, f"search.sampler={sampler}")["a"]
        assert new_order[: revealed + 1] == order[: revealed + 1]


def test_the_outcomes_of_picked_rows_change_the_order(replayed):
    assert replayed(rows_of(slowdown=slow_links, group="a")) != replayed(rows_of(group="a"))


def test_groups_are_independent_and_rows_count_over_the_whole_table(replayed):
    first, second = rows_of(slowdown=slow_links, bloat=1.3, group="a"), rows_of(group="b")
    alone = replayed(second)["b"]
    assert replayed([*first, *second])["b"] == [len(first) + row for row in alone]


def test_a_replay_goes_through_every_timed_and_oom_row_and_no_other(replayed):
    rows = rows_of(group="a")
    assert {row["status"] for row in rows} == {"ok", "oom"}
    others = [
        rows[0] | {"status": "failed"},
        rows[0] | {"status": "ok", "step_time_s": ""},
        rows[0] | {"hidden": "?"},
    ]
    assert sorted(replayed([*rows, *others], "search.trials=999")["a"]) == list(range(len(rows)))


def test_whatever_the_priors_bias_the_best_takes_three_trials_and_a_sweep_under_one_oom(replayed):
    ooms = []
    for bloat in (0.75, 1, 1.33):
        rows = rows_of("job.seq_len=8192", slowdown=slow_links, bloat=bloat, group="a")
        tried = [rows[number] for number in replayed(rows)["a"]]
        ooms.append(sum(row["status"] == "oom" for row in tried))
        best_tried_s = min(row.get("step_time_s", 999) for row in tried[:3])
        best_s = min(row.get("step_time_s", 999) for row in rows)
        assert best_tried_s <= 1.02 * best_s
    assert sum(ooms) < len(ooms)


def test_without_json_a_summary_is_printed(here, capsys):
    (here / "runs.csv").write_text(as_csv(*rows_of(group="mine")))
    assert main(["replay", "runs.csv"]) == 0
    assert "1 of 1 group came within 2% of their best speed" in capsys.readouterr().out


@pytest.mark.parametrize("words", ["replay runs.csv", "plan cluster=h100 search.history=runs.csv"])
def test_a_measurement_that_cannot_be_read_is_named(here, capsys, words):
    first, *others = rows_of(group="mine")
    (here / "runs.csv").write_text(
        as_csv(first | {"status": "ok", "step_time_s": "1.5.2"}, *others)
    )
    assert main(words.split()) == 0
    assert re.search("1 row.*Line 2: step_time_s=1.5.2", capsys.readouterr().err)


def test_a_table_is_not_its_own_history(replayed):
    rows = rows_of(slowdown=slow_links, group="a")
    assert replayed(rows, "search.history=.") == replayed(rows)


def test_a_word_in_place_of_an_ooms_time_is_not_an_error(here, capsys):
    rows = [
        row | {"step_time_s": "OOM"} if row["status"] == "oom" else row
        for row in rows_of(group="mine")
    ]
    (here / "runs.csv").write_text(as_csv(*rows))
    assert main(["replay", "runs.csv"]) == 0
    assert capsys.readouterr().err == ""
