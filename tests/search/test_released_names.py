"""The prior and the sampler keep their released names, which no tool can rename in strings."""

import inspect
from dataclasses import fields

import pytest

from autotune.search import prior, sampler

FIELDS = {
    "Prior": (
        "grid speed time_shares time_error peak_bytes limit_bytes fullness state_share "
        "memory_error offload_fit_probability"
    ),
    "Situation": "observations running answers forecast outlook untried eligible",
    "Aim": "speed memory tolerance headroom min_fit_probability caution",
}
ARGUMENTS = {
    "Prior.of": "problem recipes model_axes",
    "Prior.from_estimates": "candidates speeds peaks_bytes limit_bytes time_error memory_error",
    "Prior.joined": "parts",
    "Prior.with_overhead": "self overhead_bytes",
    "Prior.take": "self rows",
    "Belief": "prior",
    "report": "trial peak_bytes oom speed noise timed",
    "distributions_of": "grid",
    "BeliefSampler": "prior aim params",
    "BeliefSampler.situation": "self study",
    "BeliefSampler.rule_out": "self rows",
    "BeliefSampler.choose": "self situation rows",
    "BeliefSampler.ask": "self study row",
    "BeliefSampler.recall": "self study trial values",
    "BeliefSampler.forget": "self study number",
}


def find(dotted_name):
    name, _, attribute = dotted_name.partition(".")
    found = getattr(prior if name == "Prior" else sampler, name)
    return getattr(found, attribute) if attribute else found


@pytest.mark.parametrize("name", FIELDS)
def test_a_class_keeps_its_fields(name):
    assert {field.name for field in fields(find(name))} >= set(FIELDS[name].split())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_function_keeps_its_arguments(name):
    released = ARGUMENTS[name].split()
    assert list(inspect.signature(find(name)).parameters)[: len(released)] == released


def test_a_sampler_keeps_its_attributes():
    built = find("BeliefSampler")(find("Prior.from_estimates")([{"a": 1}, {"a": 2}], [1, 2]))
    assert all(hasattr(built, name) for name in ("belief", "aim", "distributions"))
    assert all(hasattr(find("Situation"), name) for name in ("gain_probability", "converged"))
