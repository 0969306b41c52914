"""Make problems and explanations from command-line words.

The trainer's tests must not use this, since they must run with torch alone.
"""

from functools import cache

from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain


@cache
def request_of(words):
    return load_request(words.split())


def problem_of(words):
    return request_of(words).problem


@cache
def explained(words):
    return explain(request_of(words))


def step_s(words):
    return explained(words).estimate.prediction.step_time_s


def memory_of(words):
    """Return the bytes by category, on the stage with the highest peak."""
    return explained(words).account.fullest.memory_bytes
