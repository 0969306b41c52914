"""Warm gloo ranks run without Ray, so that the trainer's tests need nothing but torch."""

import faulthandler
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name

from autotune.schema.outcome import Outcome
from autotune.schema.run import Failure, FileRendezvous, Rank
from support.processes import FORK_SERVER

FULL = "autotune.trainers.full.train"
MOST_UNFROZEN_OBJECTS = 30_000


def _warm_up(environment):
    os.environ.update(environment)  # a forked process has that of the server
    faulthandler.enable()  # a crash shows every thread's stack in the test's captured output

    import gc

    import autotune.trainers.full  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    gc.freeze()
    gc.set_threshold(100_000)  # the trainer collects at the end of each run


def _train(run, rank, entry):
    import gc

    # The trainer's collection would otherwise walk all that earlier runs imported or cached, such
    # as the whole compiler.
    if len(gc.get_objects()) > MOST_UNFROZEN_OBJECTS:
        gc.collect()
        gc.freeze()
    return list(resolve_name(entry)(run, rank))


def warm_up_only(run, rank):
    """Run the full trainer to the end of its warm-up, and stop it as pruning would."""
    with closing(resolve_name(FULL)(run, rank)) as events:
        yield from islice(events, 1 + run.warmup_steps)  # the first says that it has started


def burden_next_run():
    """For the four steps of one run, end each step with a sleep and a large tensor."""
    import torch

    from autotune.trainers.training import Training

    real_step, steps = Training.step, []

    def step(self, batch):
        steps.append(real_step(self, batch))
        torch.empty(10**7, dtype=torch.uint8)
        time.sleep(0.3)
        if len(steps) == 4:
            Training.step = real_step
        return steps[-1]

    Training.step = step


def compile_anew_in_step_4():
    import torch

    from autotune.trainers.training import Training

    real_batch = Training.batch

    def batch(self, step):
        if step == 4:
            Training.batch = real_batch
            torch.compiler.reset()
        return real_batch(self, step)

    Training.batch = batch


FUSED_COLLECTIVES = set()


def pretend_nvlink():
    """Make tp_overlap legal in this process for good, with torch's fallbacks for its kernels."""
    import torch
    from torch.distributed import _symmetric_memory

    from autotune.frameworks.native import limits
    from autotune.rules import recipes

    recipes.RULES["tp_overlap"] = lambda *_: recipes.Legal((False, True))
    del limits.TRAINER_LIMITS["tp_overlap"]
    torch.distributed.is_nccl_available = lambda: True  # all that the compiler's pass asks

    def kernel(name, *args, **kwargs):
        FUSED_COLLECTIVES.add(name)
        return getattr(_symmetric_memory, f"_{name}_fallback")(*args, **kwargs)

    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        torch.library.impl(f"symm_mem::{name}", "cpu", partial(kernel, name))


def fused_collectives_run():
    return FUSED_COLLECTIVES


def open_files_and_threads():
    import psutil

    return psutil.Process().num_fds() + psutil.Process().num_threads()


def mapped_files():
    return Path("/proc/self/maps").read_text().splitlines()


def live_parameters():
    import gc

    import torch

    gc.unfreeze()
    gc.collect()
    return sum(type(value) is torch.nn.Parameter for value in gc.get_objects())


def offloaded_bytes():
    from autotune.trainers.offload.host import _OFFLOADED

    return sum(storage.nbytes() for storage in _OFFLOADED)


def _failures(events_by_rank):
    return [event for event in chain.from_iterable(events_by_rank) if isinstance(event, Failure)]


class Ranks:
    """These are warm processes, one for each rank. Each starts at its first use."""

    def __init__(self, count):
        self._count = count
        self._start()

    def _start(self):
        # Forked ranks share a hash seed. Rank 1 has its own, so that code that depends on a set's
        # order still fails.
        contexts = [
            multiprocessing.get_context("spawn") if rank == 1 else FORK_SERVER
            for rank in range(self._count)
        ]
        self._processes = [
            ProcessPoolExecutor(1, context, _warm_up, (dict(os.environ),)) for context in contexts
        ]

    def events(self, run, entry=FULL, processes=None):
        """Return each rank's events, from the first `processes` ranks or from all of the run's."""
        count = processes or run.problem.cluster.devices
        with tempfile.TemporaryDirectory() as folder:
            rendezvous = FileRendezvous(path=f"{folder}/store")
            futures = []
            for index, process in enumerate(self._processes[:count]):
                rank = Rank(index=index, device_index=index, rendezvous=rendezvous)
                futures.append(process.submit(_train, run, rank, entry))
            try:
                return [self._result(future, rank) for rank, future in enumerate(futures)]
            except BaseException:  # or a hung rank would fail every later test too
                self.restart()
                raise

    def _result(self, future, rank):
        """Return a rank's result. If its process has died, the error says how."""
        try:
            return future.result(timeout=300)
        except BrokenProcessPool as error:
            executor = self._processes[rank]
            [process] = executor._processes.values()
            executor._executor_manager_thread.join()  # it reads the exit code
            error.add_note(f"Rank {rank} ended with exit code {process.exitcode}.")
            raise

    def train(self, run, entry=FULL):
        """Return the run's outcome."""
        events_by_rank = self.events(run, entry)
        # When one rank fails, gloo makes the others fail for want of it, so its failure goes first.
        failures = sorted(_failures(events_by_rank), key=lambda failure: "gloo" in failure.message)
        return Outcome.from_events(run, [*failures, *events_by_rank[0]])

    def last_warm_up_step(self, run):
        """Run only the warm-up, and return its last step.

        On a CPU that has the peaks of the whole run, since memory is watched only during warm-up.
        """
        events = self.events(run, "support.ranks.warm_up_only")
        failures = _failures(events)
        assert not failures, "\n".join(failure.traceback or failure.message for failure in failures)
        return events[0][-1]

    def call(self, function, rank=0):
        """Run a function in one rank's process."""
        return self._processes[rank].submit(function).result(timeout=60)

    def restart(self):
        self.close()
        self._start()

    def close(self):
        for executor in self._processes:
            for process in list(executor._processes.values()):
                process.kill()  # a hung rank would block a polite shutdown
            executor.shutdown()
