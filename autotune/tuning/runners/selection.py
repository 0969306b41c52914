"""This module picks a sweep's runners. It is the one place that maps `trainer=` to code."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from autotune.inputs.machine import host
from autotune.rules.proxies import SLICE_LAYERS
from autotune.schema.request import Request
from autotune.schema.trainer import TrainerKind
from autotune.schema.units import counted
from autotune.search.candidates import Candidates
from autotune.tuning.mixed_clusters import check_trials_on_pools
from autotune.tuning.runners.attached.runner import AttachedRunner
from autotune.tuning.runners.command.runner import CommandRunner
from autotune.tuning.runners.devices import devices_for_slices, wrong_device_error
from autotune.tuning.runners.protocol import Runner
from autotune.tuning.runners.proxies.runner import SliceRunner, TraceRunner
from autotune.tuning.runners.ray.runner import FullRunner
from autotune.tuning.runners.ray.start import joined
from autotune.tuning.runners.script_trace.runner import ScriptTraceRunner
from autotune.tuning.runners.slurm.built_in import BuiltInJobRunner

RUNNERS: dict[TrainerKind, type[Runner]] = {
    "auto": FullRunner,  # unless the devices at hand call for slices
    "full": FullRunner,
    "slice": SliceRunner,
    "trace": TraceRunner,
    "attached": AttachedRunner,
    "attached_trace": ScriptTraceRunner,
    "command": CommandRunner,
}

PROXY_OVERHEAD_S = 5  # for a trace, and for building the slice
WORTH_SCREENING = 4  # the ratio of a full trial's device-seconds to a proxy's


@dataclass(frozen=True, kw_only=True)
class Runners:
    """A sweep has one runner that searches, and may have another for full trials."""

    search: Runner
    """It gives each new recipe its first trial."""
    full: Runner | None
    """It runs the whole job, and may be `search` itself. It is None if the job cannot run here."""
    reason: str = ""
    """Why these were picked, for the user, if there was a choice."""


def requested_runner(request: Request) -> type[Runner]:
    """Return the type of runner that the request names, whatever devices are at hand."""
    runner = RUNNERS[request.trainer.kind]
    return BuiltInJobRunner if runner is FullRunner and request.launcher.is_queued else runner


def choose_runners(
    request: Request, candidates: Candidates, exit_stack: ExitStack | None = None
) -> Runners:
    """Return the runners for a sweep, not yet started. Raise BadInput if nothing can run here.

    A Ray cluster shows its devices only once it is joined. If the choice depends on them, it stays
    joined until `exit_stack` closes. Without an `exit_stack`, it is taken to be large enough.
    """
    check_trials_on_pools(request)
    trainer = request.trainer
    # Proxies stand in for the built-in trainer only, and pass no test in its place.
    can_use_proxies = trainer.has_built_in_entry and not request.search.must_pass
    if request.problem.cluster.pools:  # A slice on one device says nothing of the other pools.
        can_use_proxies = False
    if request.launcher.is_queued:  # A job always gets the whole cluster.
        can_use_proxies = False
    if not (trainer.capabilities.falls_back_to_proxies and can_use_proxies):
        runner = requested_runner(request).for_sweep(request, candidates)
        return Runners(search=runner, full=runner if runner.fidelity == "full" else None)
    devices_by_node = None
    if request.ray.address is not None and exit_stack is not None:
        devices_by_node = exit_stack.enter_context(joined(request))
    return _runners_for_the_devices(request, candidates, devices_by_node)


def _runners_for_the_devices(
    request: Request, candidates: Candidates, devices_by_node: Sequence[int] | None
) -> Runners:
    cluster = request.problem.cluster
    devices = _devices_if_too_few(request, devices_by_node)
    if devices is not None:
        return Runners(
            search=SliceRunner.on_devices(request, devices),
            full=None,
            reason=(
                f"trainer=auto found {counted(devices, 'device')} to use, so trials are slices. "
                f"Their time is projected onto {counted(cluster.nodes, 'node')} of "
                f"{cluster.devices_on_a_node}, and memory is traced."
            ),
        )
    if _should_screen(request, candidates):
        screening = SliceRunner.on_the_whole_cluster(request)
        return Runners(
            search=screening,
            full=FullRunner(request, screening.workers),
            reason=(
                "trainer=auto found the whole cluster. "
                "Traces and slices screen, and the finalists get full trials."
            ),
        )
    full = FullRunner.for_sweep(request, candidates)
    reason = "trainer=auto found the whole cluster, and gives each recipe a full trial."
    return Runners(search=full, full=full, reason=reason)


def _devices_if_too_few(request: Request, devices_by_node: Sequence[int] | None) -> int | None:
    """Return how many devices slices can use, or None if there are enough for the whole job."""
    cluster = request.problem.cluster
    if request.ray.address is None:
        devices = devices_for_slices(request)
        max_ranks = host.cpu_ranks_with_memory(0) if cluster.platform == "cpu" else devices
        return devices if cluster.devices > max_ranks else None
    if devices_by_node is None:
        return None
    if not any(devices_by_node):
        raise wrong_device_error(cluster, "the Ray cluster has none")
    return None if cluster.copies_in(devices_by_node) else sum(devices_by_node)


def _should_screen(request: Request, candidates: Candidates) -> bool:
    """Return whether proxies should screen the recipes although the whole job can run."""
    if request.trainer.screen is not None:
        return request.trainer.screen
    problem, search = request.problem, request.search
    if any(not problem.technique(plugin.name).cost.has_backward for plugin in problem.plugins):
        return False  # Proxies find their way through a step by its backward pass.
    # Listed cases are all to be run, and every recipe on a Pareto front is a finalist.
    if request.cases or search.seeks_memory:
        return False
    if min(search.trials, len(candidates)) <= search.finalists:
        return False
    forecast = candidates.surrogate.forecast()
    likely = forecast.fit_probability >= min(search.likely_to_fit, forecast.fit_probability.max())
    full_s = request.trainer.steps * float(problem.step_time_s(np.max(forecast.speed[likely])))
    slice_s = full_s * min(1, (SLICE_LAYERS + 1) / problem.model.layers)
    return problem.cluster.devices * full_s > WORTH_SCREENING * (PROXY_OVERHEAD_S + slice_s)
