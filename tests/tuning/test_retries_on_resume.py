"""A resumed sweep runs again the trials whose failure may not be their recipe's."""

from dataclasses import replace

import pytest

from autotune.schema.outcome import Outcome
from autotune.tuning.resume import retries_on_resume
from support.outcomes import make_trial, measured


@pytest.mark.parametrize(
    ("stored_s", "now_s", "retried"),
    [
        (10, 60, True),
        (10, None, True),
        (None, 60, True),
        (10, 10, False),
        (10, 5, False),
        (None, None, False),
    ],
)
def test_a_timeout_runs_again_under_a_deadline_that_may_be_longer(stored_s, now_s, retried):
    trial = replace(make_trial(0, Outcome(status="timeout")), timeout_s=stored_s)
    retries = retries_on_resume([trial], [], now_s)
    assert (retries.first, retries.last) == ([trial] if retried else [], [])


def test_a_known_outside_cause_runs_first_and_an_unknown_one_last():
    bug = Outcome(status="failed", message="ValueError: the heads do not divide")
    lost_file = Outcome(status="failed", message="OSError: [Errno 116] Stale file handle")
    unknown = make_trial(0, bug)
    known = make_trial(1, lost_file, zero=1)
    retries = retries_on_resume([unknown, known, make_trial(2, measured(1), zero=2)], [], None)
    assert (retries.first, retries.last) == ([known], [unknown])
