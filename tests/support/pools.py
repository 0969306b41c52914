"""One trial of the real trainer on a pool of workers."""

from support.problems import make_problem, make_run


def train(pool, timeout_s=120, checkpoint=None, **problem):
    pool.submit(7, make_run(make_problem(**problem), zero=3, micro_batch=2), timeout_s, checkpoint)
    *steps, (number, outcome) = pool.updates()
    assert number == 7
    assert tuple(step for _, step in steps) == outcome.steps
    return outcome
