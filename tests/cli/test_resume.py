"""A resumed sweep retries infrastructure failures, and says what it never measured."""

import json
import os

import pytest

from support.commands import GRID_SWEEP, in_process

SWEEP = [*GRID_SWEEP, "trainer.entry=support.flaky.train", "search.repeats=0", "out=out"]


@pytest.fixture
def sweep(here, fake_ray):
    """Return a function that sweeps with a fault, and gives the result and the sizes that ran."""

    def sweep(*words, fault="", at="8", status=0):
        runs = here / "runs"
        runs.write_text("")
        environment = os.environ | {"RUNS": str(runs), "FAULT": fault, "FAULT_AT": at}
        done = in_process(*SWEEP, *words, env=environment, status=status)
        return json.loads(done.stdout), [int(size) for size in runs.read_text().split()]

    return sweep


def winner(result):
    return result["best"]["recipe"]["micro_batch"]


def test_a_busy_gpu_excludes_no_recipe_and_the_verdict_names_what_never_ran(sweep):
    first, runs = sweep("search.trials=4", fault="busy")
    assert (winner(first), first["unmeasured"], runs) == (4, [3], [1, 2, 4, 8, 8])
    assert sweep("search.trials=4", fault="busy")[1] == [8, 8]

    result, runs = sweep("search.trials=4")
    assert (winner(result), result["unmeasured"], runs) == (8, [], [8])
    assert [trial["number"] for trial in result["trials"]] == [0, 1, 2, 5]
    assert [trial["number"] for trial in result["retried"]] == [3, 4]
    assert sweep("search.trials=4") == (result, [])


def test_the_summary_and_the_report_caution_against_the_winner(sweep, here):
    sweep(fault="bug")
    environment = os.environ | {"RUNS": "runs", "FAULT": "bug", "FAULT_AT": "8"}
    summary = in_process(*(word for word in SWEEP if word != "--json"), env=environment).stdout
    caution = "mb8 fp32 might win, but was never measured: trial 4 ended as failed"
    for text in (" ".join(summary.split()), (here / "out/report.html").read_text()):
        assert caution in text.replace("bf16", "fp32")


def test_a_crash_runs_again_and_an_oom_does_not(sweep):
    assert sweep(fault="bug")[1] == [1, 2, 4, 8]
    assert sweep(fault="bug")[1] == [8]
    assert winner(sweep()[0]) == 8
    assert sweep("out=other", fault="oom")[1] == [1, 2, 4, 8]
    assert sweep("out=other")[1] == []


def test_where_nothing_has_finished_no_recipe_is_blamed(sweep):
    for _ in range(3):
        sweep("search.trials=2", fault="bug", at="1 2", status=1)
    result, runs = sweep("search.trials=2")
    assert (winner(result), runs) == (2, [1, 2])


def test_retries_that_fail_again_do_not_keep_new_recipes_from_running(sweep):
    words = ["job.global_batch=16"]
    assert sweep(*words, fault="busy", at="2 4 8")[0]["stop_reason"] == "failing"
    assert winner(sweep(*words, fault="busy", at="2 4 8")[0]) == 16


def test_a_finalist_dropped_for_an_infrastructure_failure_gets_back_in(sweep):
    first, _ = sweep("search.repeats=2", fault="busy when repeated")
    assert (winner(first), first["dropped"]) == (4, [3])
    result, _ = sweep("search.repeats=2")
    assert (winner(result), result["dropped"]) == (8, [])


def test_a_frozen_rank_is_noticed_long_before_the_deadline(sweep):
    result, runs = sweep(
        "recipe.micro_batch=4,8", "trainer.hang_s=1", "trainer.timeout_s=3600", fault="freezes"
    )
    frozen = result["trials"][1]
    assert (frozen["status"], runs) == ("timeout", [4, 8, 8])
    assert frozen["message"].startswith("It hung: step 3 took")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("the license server said no", "failed"),
        ("NCCL WARN Failed to CUDA calloc 6291456 bytes", "oom"),
    ],
)
def test_what_a_dying_rank_printed_is_kept_and_quoted(sweep, here, words, status):
    trial = sweep("recipe.micro_batch=4,8", fault=f"prints {words}")[0]["trials"][1]
    assert trial["status"] == status
    assert words in trial["message"]
    assert words in (here / "out" / trial["log"] / "rank-0.log").read_text()
