"""A told log says whose it is, and how its run ended, however it was saved."""

from dataclasses import replace

import pytest

from autotune.schema.errors import BadInput
from autotune.tuning.handout.log import log_of, read_told_log
from autotune.tuning.handout.record import Handout

HANDOUT = Handout(number=3, token="0123abcd", command="", line="", working_folder="")


def run_log(start_s, end_s, status, text="", token=HANDOUT.token):
    mark = f"autotune: trial 3 [{token}]"
    return f"{mark} started at {start_s}\n{text}\n{mark} ended at {end_s} with status {status}\n"


@pytest.mark.parametrize(
    "content",
    [
        run_log(10, 70, 0).replace("\n", "\r\n").encode("utf-8-sig"),
        run_log(10, 70, 0).encode("utf-16"),
        b"\xff\x00 not text\n" + run_log(10, 70, 0).replace("autotune", " 0: autotune").encode(),
    ],
    ids=["Windows", "PowerShell", "labelled by srun, after stray bytes"],
)
def test_the_marks_are_read_in_any_encoding(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    log = log_of(HANDOUT, "log", read_told_log(str(tmp_path / "log")))
    assert (log.started_at_s, log.ended_at_s, log.exit_status) == (10, 70, 0)


def test_any_node_that_fails_fails_the_run():
    log = log_of(HANDOUT, "log", run_log(10, 70, 0) + run_log(11, 72, 1))
    assert (log.started_at_s, log.ended_at_s, log.exit_status) == (10, 72, 1)


def test_only_the_last_attempt_of_a_requeued_job_counts():
    log = log_of(HANDOUT, "log", run_log(10, 70, 143, "preempted") + run_log(200, 260, 0))
    assert (log.started_at_s, log.exit_status, "preempted" in log.text) == (200, 0, False)


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_attempt_that_was_killed_and_the_wait_after_it_do_not_count(nodes):
    killed = run_log(10, 70, 0, "lost").rpartition("autotune")[0]
    log = log_of(replace(HANDOUT, nodes=nodes), "log", nodes * (killed + run_log(9000, 9060, 0)))
    assert (log.started_at_s, log.ended_at_s, "lost" in log.text) == (9000, 9060, False)


def test_a_node_that_starts_late_is_of_the_same_attempt():
    text = run_log(10, 700, 0, "steps") + run_log(600, 700, 0)
    assert log_of(replace(HANDOUT, nodes=2), "log", text).text == text


def test_the_last_line_that_explains_a_crash_is_the_runs_own():
    assert log_of(HANDOUT, "log", run_log(10, 70, 1, "No data.")).output.endswith("No data.\n")


def test_the_same_number_of_another_sweep_is_refused():
    with pytest.raises(BadInput, match="trial 3 of another sweep"):
        log_of(HANDOUT, "log", run_log(10, 70, 0, token="ffffffff"))


def test_a_log_that_grows_while_it_is_watched_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "log"
    path.write_text("step 1\n")
    monkeypatch.setattr("time.sleep", lambda seconds: path.write_text("step 1\nstep 2\n"))
    with pytest.raises(BadInput, match="still being written"):
        read_told_log(str(path))
