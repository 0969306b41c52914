"""A calibration measures a cluster's kernels and links, and fits its settings to them."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.inputs.config.launcher import refuse_a_queue
from autotune.inputs.files import user_path
from autotune.inputs.machine.gpus import gpu_called
from autotune.inputs.machine.rate_cache import rates_path
from autotune.inputs.suffixes import YAML_SUFFIXES
from autotune.priors.calibration import calibrated
from autotune.priors.inspection import Comparison, comparisons, failed_work, slow_parts
from autotune.schema.calibration import Calibration
from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.observer import Observer
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import Started
from autotune.schema.tabular import Tabular
from autotune.storage.cluster_file import cluster_yaml
from autotune.storage.files import write_json, write_text
from autotune.tuning.runners.devices import worker_group_limit
from autotune.tuning.runners.ray.start import warm_pool

THOROUGH_ENTRY = "autotune.trainers.calibration.measure.thoroughly"
QUICK_ENTRY = "autotune.trainers.calibration.measure.quickly"
DEADLINE_S = 1800
HEADER = "# Written by `autotune calibrate`"


@dataclass(frozen=True, kw_only=True)
class Calibrated(Tabular):
    """This is what `autotune calibrate` found, and where it wrote it."""

    _display_module = "autotune.display.notebook.preparation"

    out: Path
    catalogue: Cluster  # as it was described before
    rates: dict[str, float]  # the settings that were fitted
    device_name: str
    comparisons: list[Comparison]
    slow: list[str]
    failed: list[str] = field(default_factory=list)  # work that could not be timed, with the error

    def to_json(self) -> dict[str, Any]:
        """Return what `calibrate --json` prints."""
        return {
            "out": str(self.out),
            "device_name": self.device_name,
            "settings": self.rates,
            "measurements": [asdict(comparison) for comparison in self.comparisons],
            "slow": self.slow,
            "failed": self.failed,
        }


def calibrate(
    request: Request, observer: Observer | None = None, *, quick: bool = False
) -> Calibrated:
    """Measure the cluster, and write a file that `cluster=` takes.

    For `cluster=local` it also renews the cached rates.
    """
    observer = observer or Observer()
    refuse_a_queue(request.launcher, "calibrate")
    _check_is_of_one_kind(request.problem.cluster)
    cluster = _without_slowdowns(request.problem.cluster, observer)
    out = _output_path(request)
    worker_group_limit(request)  # it raises if the devices are not here
    observer.status(f"Timing the kernels and links of {cluster.label}.")
    device_name, calibration = _measure(request, QUICK_ENTRY if quick else THOROUGH_ENTRY)
    rates = calibrated(cluster, calibration)
    gpu = gpu_called(device_name)
    if cluster.platform != "cpu" and not gpu.is_device(cluster.device):
        observer.note(
            f"The workers have {gpu.device}, and the file will call it "
            f"cluster.device={cluster.device}."
        )
    header = f"{HEADER} on {cluster.devices} x {device_name}.\n"
    write_text(out, header + cluster_yaml(cluster.with_rates(rates)))
    if request.awaits_calibration:
        _cache_rates(cluster, rates, observer)
    return Calibrated(
        out=out,
        catalogue=cluster,
        rates=rates,
        device_name=device_name,
        comparisons=comparisons(cluster, calibration),
        slow=slow_parts(cluster, calibration),
        failed=failed_work(calibration),
    )


def _check_is_of_one_kind(cluster: Cluster) -> None:
    if cluster.pools:
        raise BadInput(
            f"A calibration times one kind of device, and {cluster.label} is mixed. Calibrate each "
            f"pool on its own machines, with cluster.only_pool={cluster.pool_names[0]} and so on, "
            "and then join the files, as in cluster=first.yaml+second.yaml."
        )


def with_quick_calibration(request: Request, observer: Observer) -> Request | None:
    """Return the request with this machine's measured rates, which are also cached.

    Return None if a calibration is not called for, or fails. A sweep does well enough without.
    """
    cluster, search = request.problem.cluster, request.search
    has_a_use = request.trainer.has_built_in_entry and not (search.must_pass or search.time_s)
    if not (request.awaits_calibration and has_a_use and rates_path(cluster)):
        return None
    observer.status("Timing this machine's kernels and links, for this sweep and later ones.")
    try:
        _, calibration = _measure(request, QUICK_ENTRY)
    except AutotuneError as error:
        observer.note(f"{error} The sweep goes on with the catalogue's rates.")
        return None
    rates = calibrated(cluster, calibration)
    _cache_rates(cluster, rates, observer)
    for part in slow_parts(cluster, calibration):
        observer.note(f"Slow: {part}.")
    for line in failed_work(calibration):
        observer.note(f"Not timed: {line}")
    problem = replace(request.problem, cluster=cluster.with_rates(rates))
    return replace(request, problem=problem, awaits_calibration=False)


def _without_slowdowns(cluster: Cluster, observer: Observer) -> Cluster:
    """Return the cluster with no slowdown. Measured rates include it, so it would count twice."""
    if cluster.slowdowns:
        settings = ", ".join(f"cluster.{name}" for name in cluster.slowdowns)
        observer.note(f"The measured rates take the place of {settings}.")
    return cluster.with_rates(dict.fromkeys(cluster.slowdowns, 1.0))


def _measure(request: Request, entry: str) -> tuple[str, Calibration]:
    """Run the measuring function `entry` on all devices. Return their name and the readings."""
    trainer = replace(request.trainer, kind="full", screen=None, entry=entry)
    with warm_pool(replace(request, trainer=trainer), worker_groups=1) as pool:
        run = request.run(Recipe(precision=request.problem.cluster.default_precision))
        report = pool.report(run, trainer.timeout_s or DEADLINE_S)
    started, calibration = report.first(Started), report.first(Calibration)
    if started is None or calibration is None:
        raise AutotuneError(
            f"The calibration ended as {report.failure.status}: {report.failure.message}"
        )
    return started.device_name, calibration


def _output_path(request: Request) -> Path:
    """Return the file to write. Raise BadInput if it is not ours to overwrite, or not YAML."""
    cluster = request.problem.cluster
    out = user_path(request.out or f"{cluster.device}-x{cluster.devices}.yaml")
    if out.suffix not in YAML_SUFFIXES:
        raise BadInput(
            f"out={out} must name a YAML file, such as ours.yaml, for cluster= to take it."
        )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        is_another_file = out.exists() and not out.read_bytes().startswith(HEADER.encode())
    except OSError as error:
        raise BadInput(
            f"out={out} cannot be written: {error.strerror}. Choose another file."
        ) from error
    if is_another_file:
        raise BadInput(
            f"out={out} is not a calibration's file, and would be overwritten. Choose another."
        )
    return out


def _cache_rates(cluster: Cluster, rates: dict[str, float], observer: Observer) -> None:
    path = rates_path(cluster)
    if not path:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, rates)
    except (OSError, AutotuneError):
        observer.note(
            f"The rates cannot be kept in {path.parent}. AUTOTUNE_CACHE_DIR names another folder."
        )
