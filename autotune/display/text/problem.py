"""What is being solved."""

from autotune.schema.problem import Problem
from autotune.schema.units import counted, format_bytes


def describe_job(problem: Problem) -> str:
    model, job = problem.model, problem.job
    adapter = f", {job.adapter} of rank {job.lora_rank}" * (job.adapter != "none")
    adapter += f" on {', '.join(job.lora_targets)}" * bool(adapter and job.lora_targets)
    step = f"{job.global_batch} x {job.seq_len} tokens a step"
    if job.lengths:
        spread = f"{job.lengths.mean:,.0f} tokens on average and {job.lengths.max:,} at most"
        step = (
            f"{step}, packed from sequences of {spread}"
            if job.packing
            else f"{job.global_batch} sequences a step of {spread}"
        )
    return f"{model.name} ({model.parameters:,} parameters){adapter}, {step}"


def describe(problem: Problem) -> str:
    cluster = problem.cluster
    devices = counted(cluster.devices, "CPU rank") if cluster.platform == "cpu" else cluster.label
    return f"{describe_job(problem)}, on {devices} with {format_bytes(cluster.memory_bytes)} each"


def routing_of(problem: Problem) -> str | None:
    """What the figures of a model with experts assume."""
    imbalance = problem.job.expert_imbalance
    if not problem.model.experts:
        return None
    if imbalance is None:
        return "left to the router (job.expert_imbalance=null): predicted as balanced, and a short run misses its drift"
    if imbalance == 1:
        return "held balanced (job.expert_imbalance=1). Real training drifts from that, so state your own, such as 1.3"
    return f"the busiest expert is held at {imbalance:g} times the mean load (job.expert_imbalance)"
