"""Trials on a pool of Ray's workers, without a sweep around them."""

from types import SimpleNamespace

from autotune.tuning.runners.protocol import Submission
from autotune.tuning.runners.retries import Retrier
from support.outcomes import PREDICTION
from support.problems import make_problem, make_run


def train(pool, timeout_s=120, pruning_point=None, **problem):
    """Run one trial of the pool's trainer, and return its outcome."""
    pool.submit(
        7, make_run(make_problem(**problem), zero=3, micro_batch=2), timeout_s, pruning_point
    )
    *steps, (number, outcome) = pool.updates()
    assert number == 7
    assert tuple(step for _, step in steps) == outcome.steps
    return outcome


class RetriedTrials:
    """A pool's trials, each run once more after an infrastructure failure, as in a sweep."""

    def __init__(self, pool, note):
        runner = SimpleNamespace(
            retries_by_itself=False,
            submit=lambda asked: pool.submit(asked.number, asked.run, asked.timeout_s),
            updates=pool.updates,
        )
        self._retrier = Retrier(runner, float, note)

    def submit(self, number, run, timeout_s):
        self._retrier.submit(
            Submission(number=number, run=run, prediction=PREDICTION, timeout_s=timeout_s)
        )

    def updates(self):
        return self._retrier.updates()
