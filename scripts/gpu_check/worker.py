"""The worker runs the cases. It stays warm from one to the next, as a sweep's workers do."""

import faulthandler
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import get_args

import torch

from autotune.priors.calibration import calibrated
from autotune.priors.inspection import comparisons, failed_work, slow_parts
from autotune.priors.proxies.memory import traced_memory
from autotune.priors.proxies.step_time import projected_step_s
from autotune.rules.proxies import slices_of
from autotune.schema.calibration import Calibration
from autotune.schema.outcome import Outcome
from autotune.schema.readings import Slice, Trace
from autotune.schema.run import Event, Failure, FileRendezvous, Rank, Run, RunReport, Step, Trainer
from autotune.schema.units import GIB, MIB, format_bytes
from autotune.trainers.calibration.measure import quickly
from autotune.trainers.failures import failure_of
from autotune.trainers.full import train
from autotune.trainers.precision.emulated import emulated_matmul
from autotune.trainers.precision.schemes import SCHEMES, Product
from autotune.trainers.proxies.slice import time_slice
from autotune.trainers.proxies.trace import trace
from gpu_check.records import Case, Result, Work
from gpu_check.reference import train_with_transformers

KERNEL_TOLERANCE = 0.01
ROCM_KERNEL_TOLERANCE = 0.1  # an MI300's own FP8 types have other scales than the emulation's


def serve(connection_fd: int) -> None:
    """Answer each case with its result, until the supervisor hangs up.

    All that is printed goes to the log.
    """
    faulthandler.register(signal.SIGUSR1)
    # A child that held the connection open would hide this process's death.
    os.set_inheritable(connection_fd, False)
    with Connection(connection_fd) as connection, suppress(EOFError):
        connection.send("ready")
        while True:
            connection.send(run_case(connection.recv()))


def run_case(case: Case) -> Result:
    """Do the case's work, and return its result even if it raises."""
    if case.fault == "hang":
        threading.Event().wait()
    if case.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        result = WORK[case.work](case.run)
    except Exception as error:
        traceback.print_exc()
        return _failed(failure_of(error))
    if torch.cuda.is_initialized():
        allocated = format_bytes(torch.cuda.memory_allocated())
        reserved = format_bytes(torch.cuda.memory_reserved())
        print(f"Left for the next case: {allocated} allocated, {reserved} reserved.")
    return result


def _events(trainer: Trainer, run: Run) -> Sequence[Event]:
    events = []
    with tempfile.TemporaryDirectory() as folder:
        rank = Rank(index=0, rendezvous=FileRendezvous(path=str(Path(folder) / "rendezvous")))
        for event in trainer(run, rank):
            events.append(event)
            if isinstance(event, Step):
                print(event)
            elif isinstance(event, Failure):
                print(event.traceback or event.message)
    return events


def _report(trainer: Trainer, run: Run) -> RunReport:
    return RunReport(events=tuple(_events(trainer, run)), device_s=0)


def _failed(failure: Failure | Outcome) -> Result:
    """Return a failure as a result. In a run table, `oom` is the device's and never the host's."""
    return Result(status="failed" if failure.of_host else failure.status, message=failure.message)


def _trial(run: Run) -> Result:
    outcome = Outcome.from_events(run, _events(train, run))
    if outcome.figures is None:
        return _failed(outcome)
    figures = outcome.figures
    print(figures)
    return Result(
        status="ok",
        step_time_s=figures.step_time_s,
        peak_bytes=figures.peak_bytes,
        loss=outcome.steps[-1].loss,
    )


def _trial_on_full_cache(run: Run) -> Result:
    """Run a trial while torch's cache holds the whole GPU, as it does after a nearly full trial.

    NCCL must be able to start all the same.
    """
    held = []
    for block_bytes in (GIB, 16 * MIB):
        # Under WSL the driver raises no error, and would go on into the host's memory.
        capacity_bytes = run.problem.cluster.memory_bytes - torch.cuda.memory_allocated()
        with suppress(torch.OutOfMemoryError):
            for _ in range(capacity_bytes // block_bytes):
                held.append(torch.empty(block_bytes, dtype=torch.uint8, device="cuda"))
    held.clear()
    return _trial(run)


def _slice(run: Run) -> Result:
    slices = []
    for recipe in slices_of(run.problem, run.recipe):
        report = _report(time_slice, replace(run, recipe=recipe))
        measured = report.first(Slice)
        if measured is None:
            return _failed(report.failure)
        slices.append(measured)
    return Result(
        status="ok",
        step_time_s=projected_step_s(run.problem, run.recipe, slices),
        time_evidence="projected",
    )


def _trace(run: Run) -> Result:
    report = _report(trace, run)
    traced = report.first(Trace)
    if traced is None:
        return _failed(report.failure)
    peak_bytes = traced_memory(run.problem, run.recipe, traced).peak_bytes
    return Result(status="ok", peak_bytes=peak_bytes, memory_evidence="traced")


def _calibration(run: Run) -> Result:
    cluster = run.problem.cluster
    report = _report(quickly, run)
    calibration = report.first(Calibration)
    if calibration is None:
        return _failed(report.failure)
    for row in comparisons(cluster, calibration):
        figures = f"{row.measured:,.1f} {row.unit} measured, {row.catalogue:,.1f} predicted"
        print(f"{row.work} {row.case}: {figures}")
    failures = failed_work(calibration)
    if failures:
        return Result(status="failed", message="; ".join(failures))
    rates = calibrated(cluster, calibration)
    print(f"Fitted settings: {rates}")
    return Result(status="ok", message="; ".join(slow_parts(cluster, calibration)), rates=rates)


def _kernels(run: Run) -> Result:
    """Compare each of the GPU's matmuls under 16 bits with the emulation, which CI tests."""
    from autotune.trainers.precision.native import native_matmul  # it needs torchao

    tolerance = ROCM_KERNEL_TOLERANCE if torch.version.hip else KERNEL_TOLERANCE
    wrong = []
    for format_name in SCHEMES:
        if run.problem.cluster.emulates(*format_name.split("-")):
            continue
        # 200 rows test the padding, but padded rows would shift a 4-bit format's random draws.
        tokens = 256 if "fp4" in format_name else 200
        a_MK, b_NK = (
            torch.randn(rows, 640, device="cuda", dtype=torch.bfloat16) for rows in (tokens, 384)
        )
        for product in get_args(Product):
            torch.manual_seed(0)  # the 4-bit formats round at random
            native_MN = native_matmul(format_name, a_MK, b_NK, product).float()
            torch.manual_seed(0)
            emulated_MN = emulated_matmul(format_name, a_MK, b_NK, product).float()
            error = ((native_MN - emulated_MN).norm() / emulated_MN.norm()).item()
            print(f"{format_name} {product}: relative error {error:.5f}")
            if not error < tolerance:
                wrong.append(f"{format_name} {product} differs from the emulation by {error:.1%}")
    return Result(status="failed" if wrong else "ok", message="; ".join(wrong))


WORK: dict[Work, Callable[[Run], Result]] = {
    "trial": _trial,
    "trial_on_full_cache": _trial_on_full_cache,
    "slice": _slice,
    "trace": _trace,
    "calibration": _calibration,
    "kernels": _kernels,
    "transformers": train_with_transformers,
}
