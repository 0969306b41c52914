"""Which trainer a sweep's trials get: by what was asked for, what is at hand, and what a full trial would cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.inputs.machine import host
from autotune.rules.proxies import SLICE_LAYERS
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Fidelity
from autotune.schema.request import Request
from autotune.schema.units import GIB, counted
from autotune.search.candidates import Candidates
from autotune.tuning.preflight import check_disk, worker_group_limit

PROXY_OVERHEAD_S = 5  # a trace, and building the slice
WORTH_SCREENING = 4  # a full trial's device-seconds, in a proxy's
TRACE_BYTES = GIB // 2  # of a worker, beyond torch itself


@dataclass(frozen=True, kw_only=True)
class FidelityPlan:
    first: Fidelity  # what each new recipe gets
    whole: bool  # all the job's devices are at hand
    worker_group: Cluster  # the devices of one
    worker_groups: int  # the most
    wave: int = 1  # the most proxies at once
    reason: str = ""  # for the user, if there was a choice


def choose_fidelity(
    request: Request, candidates: Candidates, nodes: Sequence[int] | None = None
) -> FidelityPlan:
    """`nodes` are the devices of the user's Ray cluster, once they are known. Raises BadInput if nothing can run."""
    trainer, search, cluster = request.trainer, request.search, request.problem.cluster
    if trainer.is_command:  # its launcher finds the devices
        return FidelityPlan(
            first="full", whole=True, worker_group=cluster, worker_groups=search.concurrency or 1
        )
    if trainer.kind == "trace":
        return _traces(request)
    if trainer.kind == "slice":
        return _slices(request, _devices_for_slices(request))
    # Proxies stand in for the built-in trainer, and pass no test in its place.
    if trainer.kind == "full" or not trainer.has_built_in_entry or search.must_pass:
        return FidelityPlan(
            first="full",
            whole=True,
            worker_group=cluster,
            worker_groups=worker_group_limit(request),
        )
    if devices := _too_few_devices(request, nodes):
        reason = (
            f"trainer=auto found {counted(devices, 'device')} to use, so trials are slices. Their time is projected "
            f"onto {counted(cluster.nodes, 'node')} of {cluster.devices_on_a_node}, and memory is traced."
        )
        return replace(_slices(request, devices), reason=reason)
    fidelity = FidelityPlan(
        first="full", whole=True, worker_group=cluster, worker_groups=worker_group_limit(request)
    )
    if trainer.screen or (trainer.screen is None and _is_worth_screening(request, candidates)):
        reason = "trainer=auto found the whole cluster. Traces and slices screen, and the finalists get full trials."
        return replace(fidelity, first="slice", wave=_wave(request, cluster), reason=reason)
    return replace(
        fidelity, reason="trainer=auto found the whole cluster, and gives each recipe a full trial."
    )


def _traces(request: Request) -> FidelityPlan:
    cpu = Cluster(
        device="cpu", platform="cpu", devices=1, devices_per_node=1, memory_bytes=TRACE_BYTES
    )
    wave = _wave(request, cpu)
    return FidelityPlan(first="trace", whole=False, worker_group=cpu, worker_groups=wave, wave=wave)


def _slices(request: Request, devices: int) -> FidelityPlan:
    check_disk(request)
    worker_group = request.problem.cluster.one_device
    wave = min(devices, _wave(request, worker_group))
    return FidelityPlan(
        first="slice", whole=False, worker_group=worker_group, worker_groups=wave, wave=wave
    )


def _wave(request: Request, cluster: Cluster) -> int:
    """Half of the trials at most, so that the others are chosen by what those have shown."""
    wanted = request.search.concurrency or -(-request.search.trials // 2)
    if request.ray.address is None and cluster.platform == "cpu":
        return max(
            1, min(wanted, host.cpu_cores(), host.cpu_ranks_with_memory(cluster.memory_bytes))
        )
    return wanted


def _devices_for_slices(request: Request) -> int:
    cluster = request.problem.cluster
    if request.ray.address is not None or cluster.platform == "cpu":
        return _wave(request, cluster)  # the pool takes what a Ray cluster has free
    if gpus := host.gpus_of_kind(cluster):
        return gpus
    raise other_kind_of_device(cluster, f"torch sees {host.gpus_in_words()} here")


def other_kind_of_device(cluster: Cluster, found: str) -> BadInput:
    return BadInput(
        f"Trials need at least one cluster.device={cluster.device}, and {found}. One kind of device says nothing of "
        "another's speed. What can be done here:\n"
        "  trainer=trace   ranks recipes by their predicted time, and traces their memory, on any CPU\n"
        "  autotune plan   ranks them by the prior alone, in about a second\n"
        "  ray.address=    runs the trials on a Ray cluster that has such a device\n"
        "  cluster=local   tunes for this machine"
    )


def _too_few_devices(request: Request, nodes: Sequence[int] | None) -> int:
    """Those that slices can use, or 0 if the whole job can run."""
    cluster = request.problem.cluster
    if request.ray.address is not None:
        if nodes is not None and not any(nodes):
            raise other_kind_of_device(cluster, "the Ray cluster has none")
        return 0 if nodes is None or cluster.copies_in(nodes) else sum(nodes)
    devices = _devices_for_slices(request)
    most = host.cpu_ranks_with_memory(0) if cluster.platform == "cpu" else devices
    return devices if cluster.devices > most else 0


def _is_worth_screening(request: Request, candidates: Candidates) -> bool:
    """Listed cases are all to be run, and a Pareto front is all finalists."""
    if (
        request.cases
        or request.search.seeks_memory
        or min(request.search.trials, len(candidates)) <= request.search.finalists
    ):
        return False
    problem, forecast = request.problem, candidates.belief.forecast()
    likely = forecast.fit_probability >= min(
        request.search.likely_to_fit, forecast.fit_probability.max()
    )
    steps_s = request.trainer.steps * float(problem.step_time_s(np.max(forecast.speed[likely])))
    slice_s = steps_s * min(1, (SLICE_LAYERS + 1) / problem.model.layers)
    return problem.cluster.devices * steps_s > WORTH_SCREENING * (PROXY_OVERHEAD_S + slice_s)
