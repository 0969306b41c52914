"""`trainer=trace` runs one rank of the Trainer on fake weights, on any CPU."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from autotune.schema.run import Event, Rank, Run

from ..internals.dispatch import FakeTensorMode, fake_tensors
from ..profiling.fakes import RealIndices
from ..proxies.ledger import Entry, Ledger, peaks_of
from ..proxies.segments import Mark
from ..proxies.trace import TracedStep, run_trace, step_collectives
from ..proxies.whole_stage import changes_of
from .proxy import Proxy
from .replicas import Replica
from .setup import Setup
from .weights import show_weights


def trace(run: Run, rank: Rank) -> Iterator[Event]:
    """Yield the run's Trace. This needs no peers and no device, whatever the run's cluster is."""
    return run_trace(run, rank, _trace_step)


def _trace_step(run: Run, kept: Sequence[int], repeats: Mapping[int, int]) -> TracedStep:
    """Trace one step of this rank, with the `kept` layers and those in `repeats`."""
    proxy = _TracedProxy(run, {*kept, *repeats})
    proxy.train(steps=1)
    untraced = run.problem.accumulation_steps(run.recipe) - proxy.micro_batches
    collectives = step_collectives(proxy.entries, untraced)
    return TracedStep(peaks_of(proxy.entries, repeats), collectives, changes_of(proxy.entries))


class _IndexingLedger(Ledger):
    """This ledger keeps masks and indices real, since transformers' code branches on them."""

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        with RealIndices():  # type: ignore[no-untyped-call]
            return super().call(func, args, kwargs)


class _TracedProxy(Proxy):
    def __init__(self, run: Run, layers: Collection[int]) -> None:
        super().__init__(run, torch.device("cpu"), layers)
        self.entries: list[Entry] = []
        self._mode: FakeTensorMode | None = None
        self._ledger: Ledger

    def give_weights(self, model: Any) -> None:
        with fake_tensors(self._mode) as self._mode:
            super().give_weights(model)
        # The Trainer would move it to the CPU, where it is, and fake weights cannot be moved.
        model._apply = lambda *_, **__: model

    def make_trainer(self, setup: Setup) -> Any:
        trainer = super().make_trainer(setup)
        if self.run.problem.job.adapter != "none":  # PEFT has made real ones
            self.give_weights(trainer.model)
        return trainer

    def mark(self, mark: Mark) -> None:
        starts_pass = mark == ("forward", "embedding") or mark.phase == "optimizer"
        self._ledger.mark(mark, new_pass=starts_pass)

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        on_a_cpu = self.run.problem.cluster.platform == "cpu"
        self._remake_optimizer(foreach=not on_a_cpu)
        with fake_tensors(self._mode):
            self._ledger = _IndexingLedger(None, on_gloo=on_a_cpu)
            with self._ledger.watching():
                show_weights(self.trainer)
                if isinstance(self.trainer.model_wrapped, Replica):
                    self._ledger.categorise([self.trainer.model_wrapped.buckets], "gradients")
                self._ledger.mark(Mark("between"), new_pass=True)
                yield
            self.entries = self._ledger.close()

    def _remake_optimizer(self, *, foreach: bool) -> None:
        """Give the optimizer the sharded weights, and the kernels that it has on the real device.

        Accelerate finds a weight's shard by its address, and all fake weights have the same one.
        """
        first, *others = self.trainer.optimizer.param_groups
        weights = self.trainer.model.parameters()
        first["params"] = [weight for weight in weights if weight.requires_grad]
        first["foreach"] = foreach
        for group in others:
            group["params"] = []
