"""This module runs the cases in turn, judges each, and keeps the results."""

import signal
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from autotune.inputs.machine.torch_probe import TorchReport
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, suggest
from autotune.schema.units import GIB, format_bytes, format_seconds
from gpu_check import hardware, output
from gpu_check.cases import all_cases
from gpu_check.records import Case, Result
from gpu_check.sizing import prediction_of
from gpu_check.supervisor import Supervisor

LOG = "check.log"
REHEARSED_HANG_S = 1
# By how much a repeated trial may differ. A GPU sums in no fixed order, and its allocator rounds.
LOSS_TOLERANCE = 0.02
PEAK_TOLERANCE = 0.05
MOST_MESSAGE_CHARACTERS = 300  # on the terminal; the log has the whole message


def check(arguments: Namespace) -> bool:
    """Return whether every case that this machine can run went as expected."""
    deadline_s = time.monotonic() + 60 * arguments.minutes
    _check_limits(arguments)
    torch = hardware.probe_torch()
    cluster = _cluster_to_check(torch, arguments)
    cases = _chosen_cases(all_cases(cluster), arguments)
    _interrupt_on_termination()

    with _open_log(arguments.out) as log, closing(Supervisor(log, deadline_s)) as supervisor:
        print(torch, file=log)
        progress = Progress(arguments.out, log, cluster)
        memory = format_bytes(cluster.memory_bytes)
        progress.say(f"Checking {cluster.device} with {memory}, in {torch.label}.")
        if not hardware.is_in_catalogue(cluster.device):
            progress.say("The catalogue lacks this GPU, so the predictions rest on assumed rates.")
        try:
            for case in cases:
                if case.skipped_because:
                    progress.say_of(case, "skipped", case.skipped_because)
                elif supervisor.time_left_s > 0:
                    progress.add(case, supervisor.run(case, _timeout_s(case, arguments.timeout_s)))
        except KeyboardInterrupt:
            progress.say("Interrupted.")
        return progress.sum_up(cases)


def _check_limits(arguments: Namespace) -> None:
    limits = {
        "--minutes": arguments.minutes,
        "--timeout-s": arguments.timeout_s,
        "--memory-gib": arguments.memory_gib,
    }
    for flag, value in limits.items():
        if value is not None and not value > 0:
            raise BadInput(f"{flag} {value:g} must be greater than 0.")


def _cluster_to_check(torch: TorchReport, arguments: Namespace) -> Cluster:
    if arguments.cpu:
        cluster = hardware.rehearsal_cluster()
    else:
        cluster = hardware.gpu_cluster(hardware.first_gpu(torch))
    if not arguments.memory_gib:
        return cluster
    memory_bytes = round(min(cluster.memory_bytes, arguments.memory_gib * GIB))
    return replace(cluster, memory_bytes=memory_bytes)


def _interrupt_on_termination() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C.

    Workers are in sessions of their own, so only this process can end them.
    """
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # nohup has SIGHUP ignored
            signal.signal(ending, signal.default_int_handler)


class Progress:
    """This prints and writes each result as it comes, so that an interrupt loses none."""

    def __init__(self, folder: Path, log: TextIO, cluster: Cluster) -> None:
        self._folder = folder
        self._log = log
        self._cluster = cluster
        self._finished: list[tuple[Case, Result]] = []
        self._unexpected: list[str] = []
        self._write_cluster_file({})

    def say(self, line: str) -> None:
        """Print a line to the terminal and to the log."""
        print(line, flush=True)
        print(line, file=self._log)

    def say_of(self, case: Case, verdict: str, details: str) -> None:
        """Print a case's line of the summary."""
        self.say(f"{case.name:18} {verdict:10} {details}".rstrip())

    def add(self, case: Case, result: Result) -> None:
        """Judge a case's result, print it, and add it to the run table."""
        earlier = {done.name: its_result for done, its_result in self._finished}
        complaint = what_is_unexpected(case, result, earlier)
        self._finished.append((case, result))
        output.write_run_table(self._folder, self._finished)
        if result.rates:
            self._write_cluster_file(result.rates)
        if complaint:
            self._unexpected.append(case.name)
            print(complaint, file=self._log)
            one_line = " ".join(complaint.split())
            self.say_of(case, "UNEXPECTED", one_line[:MOST_MESSAGE_CHARACTERS])
        else:
            self.say_of(case, "ok", _in_words(case, result))

    def sum_up(self, cases: Sequence[Case]) -> bool:
        """Print the verdict, and return whether all went as expected."""
        ran = [case.name for case, _ in self._finished]
        skipped = [case.name for case in cases if case.skipped_because]
        not_reached = [case.name for case in cases if case.name not in ran + skipped]
        as_expected = len(ran) - len(self._unexpected)
        self.say(f"\n{as_expected} of {len(cases)} as expected, {len(skipped)} skipped.")
        if self._unexpected:
            self.say(f"Unexpected: {', '.join(self._unexpected)}.")
        if not_reached:
            self.say(f"Not reached. Run them with: --only {','.join(not_reached)}")
        self.say(f"The log is {self._folder / LOG}.")
        table, config_dir = self._folder / output.RUN_TABLE, self._folder / output.CONFIG_DIR
        if table.exists():
            command = f"autotune predict {table}"
            if config_dir.exists():
                command += f" --config-dir {config_dir}"
            self.say(f"Where autotune is installed, score the predictions with: {command}")
        return bool(ran) and not self._unexpected and not not_reached

    def _write_cluster_file(self, rates: Mapping[str, float]) -> None:
        if not hardware.is_in_catalogue(self._cluster.device):
            output.write_cluster_file(self._folder, self._cluster, rates)


def what_is_unexpected(case: Case, result: Result, earlier: Mapping[str, Result]) -> str | None:
    """Return what is wrong with a result, or None.

    A poor prediction is not wrong: it is what the run table is there to show.
    """
    if result.status != case.expected:
        return f"{result.status}, and not {case.expected}. {result.message}"
    first = earlier.get(case.repeats or "")
    if first is None:
        return None
    comparisons = (
        ("loss", result.loss, first.loss, LOSS_TOLERANCE),
        ("peak", result.peak_bytes, first.peak_bytes, PEAK_TOLERANCE),
    )
    for name, now, before, tolerance in comparisons:
        if now and before and abs(now / before - 1) > tolerance:
            return (
                f"Its {name} differs by {now / before - 1:+.1%} from that of {case.repeats}, "
                "which is the same run."
            )
    return None


def _in_words(case: Case, result: Result) -> str:
    """Return a result's figures beside their predictions."""
    if result.status == "oom":
        return "out of memory, as intended"
    predicted = prediction_of(case.run)
    parts = []
    if result.step_time_s:
        step, expected = format_seconds(result.step_time_s), format_seconds(predicted.step_time_s)
        parts.append(f"step {step} {result.time_evidence}, {expected} predicted")
    if result.peak_bytes:
        peak, expected = format_bytes(result.peak_bytes), format_bytes(predicted.peak_bytes)
        parts.append(f"peak {peak} {result.memory_evidence}, {expected} predicted")
    return "; ".join(parts) or result.message


def _chosen_cases(cases: list[Case], arguments: Namespace) -> list[Case]:
    """Return the cases that --only names, with the faults that --hang and --kill ask for."""
    names = [case.name for case in cases]
    for name in filter(None, [*(arguments.only or ()), arguments.hang, arguments.kill]):
        if name not in names:
            raise BadInput(f"{name} is not a case. {suggest(name, names)}")
    chosen = []
    for case in cases:
        if case.name == arguments.hang:
            case = replace(case, fault="hang")
        if case.name == arguments.kill:
            case = replace(case, fault="kill")
        if arguments.only is None or case.name in arguments.only:
            chosen.append(case)
    return chosen


def _timeout_s(case: Case, default_s: float) -> float:
    if case.fault == "hang":
        return REHEARSED_HANG_S
    return 2 * default_s if case.run.recipe.compile else default_s


def _open_log(folder: Path) -> TextIO:
    if (folder / output.RUN_TABLE).exists():
        raise BadInput(f"--out {folder} already has a run table. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return (folder / LOG).open("a", buffering=1, encoding="utf-8")  # workers append to it too
    except OSError as error:
        raise BadInput(
            f"--out {folder} cannot be written: {error.strerror}. Name another folder."
        ) from error
