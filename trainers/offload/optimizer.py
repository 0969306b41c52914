"""AdamW on the host, as in ZeRO-Offload and ZeRO-Infinity. It takes FSDP's place, and reduces the gradients itself.

Each gradient leaves the device as soon as backward has it. A thread of the host adds it up or, with
`optimizer_in_backward`, updates its weight at once, while backward goes on.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.cgroups import cpu_quota_cores
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, offloaded

from ..adamw import adamw_for
from ..device import DTYPES
from ..internals import reduce_scatter_single
from ..model import Decoder
from ..weights import initial_values, on_gradient
from .host import Host
from .link import Link, Transfer
from .weights import Weight, Window

MOST_WAITING = (
    2  # gradients on the host that its thread has not yet dealt with. Beyond that, backward waits
)
CLIP_EPS = 1e-6  # as in torch's clipping


class _State:
    """Of this rank's part of one trained weight."""

    def __init__(
        self, weight: Weight, master: Tensor, adamw: torch.optim.Optimizer, grad: Tensor | None
    ) -> None:
        self.weight, self.master, self.adamw, self.grad = weight, master, adamw, grad
        self.has_grad, self.squared_norm = False, 0.0


def threads_per_rank(ranks_on_node: int) -> int:
    """A pod sees all of its node's cores, but threads beyond its CPU quota only get it throttled."""
    cores = min(len(os.sched_getaffinity(0)), cpu_quota_cores() or math.inf)
    return max(1, int(cores / ranks_on_node))


def prepare_thread(device: torch.device, ranks_on_node: int) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(
            device
        )  # torch's optimizers ask the current GPU, and would open a context on the first
        # A worker is started with one thread, and the node's other cores have nothing else to do.
        torch.set_num_threads(threads_per_rank(ranks_on_node))


class HostOptimizer:
    """It gives a decoder on the meta device its weights, one at a time, since the device may hold only a few."""

    def __init__(
        self, decoder: Decoder, problem: Problem, recipe: Recipe, host: Host, device: torch.device
    ) -> None:
        self._job, self._recipe, self._host, self._device = problem.job, recipe, host, device
        self._parts, self._ranks = offloaded(recipe.offload), dist.get_world_size()
        self._group = dist.group.WORLD if recipe.zero and self._ranks > 1 else None
        self._down, self._up = Link(host, device), Link(host, device)
        self._thread = host.thread(
            "host-step", partial(prepare_thread, device, problem.cluster.devices_on_a_node)
        )
        self._leaving: Transfer | None = None
        self._waiting: deque[Future[None]] = deque()

        self._weights: dict[nn.Parameter, Weight] = {}
        self._states: dict[nn.Parameter, _State] = {}
        for parameter, draw in initial_values(decoder, device, problem.job.seed):
            if parameter not in self._weights:  # a tied table comes twice
                self._weights[parameter] = self._placed(parameter, draw)
        streams = any(weight.is_streamed for weight in self._weights.values())
        self._window = Window(decoder, self._weights, self._up) if streams else None
        self._share_out()
        decoder.register_forward_pre_hook(lambda *_: self._let_go())

    def _let_go(self) -> None:
        """Of the last gradient, once it is on the host."""
        if self._leaving is not None:
            self._leaving.wait()

    def _zeros(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        if "disk" in self._parts:
            return self._host.on_disk(count, dtype)
        return (self._host.locked if pinned else self._host.in_memory)(count, dtype).zero_()

    def _placed(self, parameter: nn.Parameter, draw: Callable[[], Tensor]) -> Weight:
        recipe, weight = self._recipe, Weight(parameter, self._device, self._group)
        if "parameters" in self._parts:
            weight.stream_from(self._zeros(weight.count, parameter.dtype, pinned=True))
        elif recipe.zero == 3 and self._group:
            weight.stream_from(torch.zeros_like(weight.home))
        value = draw().flatten()[weight.span]
        weight.home[: len(value)] = value
        if not parameter.requires_grad:
            return weight

        dtype = torch.float32 if recipe.master_weights else parameter.dtype
        master = weight.home
        if "parameters" not in self._parts or dtype != parameter.dtype:
            master = self._zeros(weight.count, dtype)
            master[: len(value)] = value
        kind, options = adamw_for(self._job, recipe)
        adamw = kind([master], **options)
        moments = {name: self._zeros(weight.count, dtype) for name in ("exp_avg", "exp_avg_sq")}
        adamw.state[master] = {"step": torch.zeros(()), **moments}
        grad = (
            None
            if recipe.optimizer_in_backward
            else self._zeros(weight.count, DTYPES[recipe.grad_dtype])
        )
        self._states[parameter] = _State(weight, master, adamw, grad)
        on_gradient(parameter, self._take_gradient)
        return weight

    @torch.no_grad()
    def _take_gradient(self, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        state, grad, parameter.grad = self._states[parameter], parameter.grad.flatten(), None
        self._let_go()
        while len(self._waiting) >= MOST_WAITING:
            self._waiting.popleft().result()
        if self._ranks > 1:
            grad = grad.to(DTYPES[self._recipe.grad_dtype])
            grad = self._reduced(grad.div_(self._ranks), state.weight.count)
        staged = self._host.in_memory(len(grad), grad.dtype, pinned=True)
        self._leaving = self._down.start([(staged, grad)])
        self._waiting.append(self._thread.submit(self._receive, state, staged, self._leaving.done))

    def _reduced(self, grad: Tensor, count: int) -> Tensor:
        if self._group is None:
            dist.all_reduce(grad)
            return grad
        mine, spare = grad.new_empty(count), count * self._ranks - len(grad)
        reduce_scatter_single(mine, F.pad(grad, (0, spare)) if spare else grad)
        return mine

    def _receive(self, state: _State, staged: Tensor, arrival: Future[None]) -> None:
        """On the host's thread, as are the next two."""
        arrival.result()
        if state.grad is None:
            self._measure(state, staged)
            self._update(state, staged, 1.0)
        elif state.has_grad:
            state.grad.add_(staged)
        else:
            state.grad.copy_(staged)
        state.has_grad = True

    def _measure(self, state: _State, grad: Tensor) -> None:
        state.squared_norm = torch.linalg.vector_norm(grad, dtype=torch.float32).item() ** 2

    def _update(self, state: _State, grad: Tensor, factor: float) -> None:
        master, home = state.master, state.weight.home
        master.grad = grad.to(master.dtype)
        if factor != 1:
            master.grad *= factor
        state.adamw.step()
        master.grad = None
        if "parameters" not in self._parts:
            staged = self._host.in_memory(len(home), home.dtype, pinned=True).copy_(master)
            self._up.start([(home, staged)]).wait()
        elif master is not home:
            home.copy_(master)

    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """As `Optimizer.step_if`."""
        if self._window is not None:
            self._window.empty()
        self._let_go()
        self._for_each_gradient(self._measure)
        copies = 1 if self._group else self._ranks
        total = torch.tensor(
            math.fsum(state.squared_norm for state in self._states.values()) / copies,
            dtype=torch.float64,
        )
        dist.all_reduce(total := total.to(self._device))
        grad_norm = (total.sqrt() / loss_scale).float()
        if accepted := accepts(grad_norm):
            clipping = min(1.0, (self._job.grad_clip or math.inf) / (grad_norm.item() + CLIP_EPS))
            self._for_each_gradient(partial(self._update, factor=clipping / loss_scale))
            self._share_out()
        for state in self._states.values():
            state.has_grad = False
        return grad_norm if accepted else None

    def _for_each_gradient(self, work: Callable[[_State, Tensor], None]) -> None:
        """Of those that are kept. It returns once the host's thread has nothing left to do."""
        states = self._states.values()
        self._waiting += (
            self._thread.submit(work, each, each.grad) for each in states if each.grad is not None
        )
        while self._waiting:
            self._waiting.popleft().result()

    def _share_out(self) -> None:
        """Weights that stay on the device get the other ranks' new parts. Frozen ones get them only once."""
        for weight in self._weights.values():
            if not weight.is_streamed:
                if weight.parameter.requires_grad:
                    weight.drop()
                weight.wait()
