"""Earlier runs count only for the problems that they are related to."""

from dataclasses import replace

from autotune.search.history import is_related, is_same
from support.requests import request_of


def problem_on(cluster, framework, name=None):
    problem = request_of(f"model=gpt2 cluster={cluster} framework={framework}").problem
    return replace(problem, framework=replace(problem.framework, name=name or framework))


def test_runs_are_related_by_the_frameworks_implementation_and_not_by_its_name():
    megatron = problem_on("h100", "megatron")
    assert is_same(megatron, problem_on("h100", "megatron", name="ours"))
    assert is_related(megatron, problem_on("a100-80gb", "megatron", name="ours"))
    assert not is_same(megatron, problem_on("h100", "torchtitan", name="megatron"))
    assert not is_related(megatron, problem_on("a100-80gb", "torchtitan", name="megatron"))


def test_profiles_without_a_target_are_told_apart_by_how_they_work():
    generic = problem_on("h100", "generic")
    assert is_same(generic, problem_on("h100", "generic framework.launch_us=5", name="ours"))
    for other in ("nanotron", "megatron", "deepspeed", "torchtitan", "transformers"):
        assert not is_same(generic, problem_on("h100", f"{other} framework.target=null"))
