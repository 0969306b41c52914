"""Describe the problem that is being solved: the model, the job and the cluster."""

from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.tasks import TASKS
from autotune.schema.units import counted, format_bytes


def describe_problem(problem: Problem) -> str:
    """Return the model, the job and the cluster in one phrase."""
    cluster = problem.cluster
    is_cpu_ranks = cluster.platform == "cpu" and not cluster.pools
    devices = counted(cluster.devices, "CPU rank") if is_cpu_ranks else cluster.label
    memory = " and ".join(format_bytes(part.memory_bytes) for part in cluster.kinds)
    return f"{describe_job(problem)}, on {devices} with {memory} each"


def problem_sentence(problem: Problem) -> str:
    """Return the sentence that opens a summary. It also names the framework."""
    return f"{describe_problem(problem)}, in {describe_framework(problem.framework)}."


def describe_framework(framework: Framework) -> str:
    """Return the profile's name with its version, such as "trl (TRL 1.20)"."""
    return f"{framework.name} ({framework.version})" if framework.version else framework.name


def describe_job(problem: Problem) -> str:
    """Return the model, its adapter and a step's batch in one phrase."""
    model, job = problem.model, problem.job
    text = f"{model.name} ({problem.workload.stack.parameters:,} parameters)"
    if job.task != "lm":
        text += f", {TASKS[job.task].title}"
    if job.adapter != "none":
        text += f", {job.adapter} of rank {job.lora_rank}"
        if job.lora_targets:
            text += f" on {', '.join(job.lora_targets)}"
    return f"{text}, {_describe_batch(problem)}"


def _describe_batch(problem: Problem) -> str:
    job = problem.job
    examples = counted(job.global_batch, TASKS[job.task].example)
    tokens = f"{job.global_batch} x {job.seq_len} tokens a step"
    if job.task == "grpo":
        generated = job.seq_len - job.prompt_len
        tokens = f"{examples} a step of {job.prompt_len} prompt + {generated} generated tokens"
    elif job.sequences_per_example > 1:
        tokens = f"{examples} a step of {job.sequences_per_example} x {job.seq_len} tokens"
    if not job.lengths:
        return tokens
    lengths = f"{job.lengths.mean:,.0f} tokens on average and {job.lengths.max:,} at most"
    if job.packing:
        return f"{tokens}, packed from sequences of {lengths}"
    if job.sequences_per_example > 1:
        return f"{examples} a step, of sequences of {lengths}"
    return f"{examples} a step of {lengths}"


def describe_routing(problem: Problem) -> str | None:
    """Return what the figures assume about the experts' load, or None for a dense model."""
    if not problem.model.experts:
        return None
    imbalance = problem.job.expert_imbalance
    if imbalance is None:
        return (
            "left to the router (job.expert_imbalance=null): "
            "predicted as balanced, and a short run misses its drift"
        )
    if imbalance == 1:
        return (
            "held balanced (job.expert_imbalance=1). "
            "Real training drifts from that, so state your own, such as 1.3"
        )
    return f"the busiest expert is held at {imbalance:g} times the mean load (job.expert_imbalance)"
