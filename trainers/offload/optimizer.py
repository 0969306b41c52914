"""This AdamW runs on the host, as in ZeRO-Offload and ZeRO-Infinity.

It takes FSDP's place, and reduces the gradients itself. Each gradient leaves the device as soon as
backward has it. While backward goes on, a thread of the host accumulates it or, with
`optimizer_in_backward`, updates its weight at once.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.cgroups import cpu_quota_cores
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

from ..adamw import adamw_for
from ..device import DTYPES
from ..internals.collectives import reduce_scatter_single
from ..model import Decoder
from ..weights import initial_values, on_gradient
from .host import Host
from .link import Link, Transfer
from .weights import FlatWeight, WeightWindow

# Backward waits once this many gradients are queued for the host's thread.
MOST_WAITING = 2
CLIP_EPS = 1e-6  # as in torch's clipping


@dataclass(eq=False)
class _State:
    """This is what the host keeps for this rank's shard of one trained weight."""

    weight: FlatWeight
    master: Tensor
    adamw: torch.optim.Optimizer
    grad: Tensor | None  # None if the update happens in backward
    has_grad: bool = False
    squared_norm: float = 0.0


def threads_per_rank(ranks_on_node: int) -> int:
    """Return a rank's share of the cores that this process may use.

    A pod sees all of its node's cores, but threads beyond its CPU quota only get it throttled.
    """
    cores = min(len(os.sched_getaffinity(0)), cpu_quota_cores() or math.inf)
    return max(1, int(cores / ranks_on_node))


def prepare_thread(device: torch.device, ranks_on_node: int) -> None:
    """Set up the calling thread to run the optimizer on the host beside a GPU."""
    if device.type == "cuda":
        # Torch's optimizers ask the current GPU, and would open a context on the first.
        torch.cuda.set_device(device)
        # A worker is started with one thread, and the node's other cores have nothing else to do.
        torch.set_num_threads(threads_per_rank(ranks_on_node))


class HostOptimizer:
    """This optimizer keeps its state on the host, and can keep the weights there too.

    It takes a decoder on the meta device and gives it its weights one at a time, since the device
    may have the memory for only a few.
    """

    def __init__(
        self, decoder: Decoder, problem: Problem, recipe: Recipe, host: Host, device: torch.device
    ) -> None:
        self._job = problem.job
        self._recipe = recipe
        self._host = host
        self._device = device
        self._offloaded = offloaded(recipe.offload)
        self._ranks = dist.get_world_size()
        self._shard_group = dist.group.WORLD if recipe.zero and self._ranks > 1 else None
        self._to_host = Link(host, device)
        self._to_device = Link(host, device)
        prepare = partial(prepare_thread, device, problem.cluster.devices_on_a_node)
        self._thread = host.thread("host-step", prepare)
        self._last_transfer: Transfer | None = None
        self._waiting: deque[Future[None]] = deque()

        self._weights: dict[nn.Parameter, FlatWeight] = {}
        self._states: dict[nn.Parameter, _State] = {}
        for parameter, draw in initial_values(decoder, device, problem.job.seed):
            if parameter not in self._weights:  # a tied embedding comes twice
                self._weights[parameter] = self._materialize(parameter, draw)
        streams = any(weight.is_streamed for weight in self._weights.values())
        self._window = WeightWindow(decoder, self._weights, self._to_device) if streams else None
        self._gather_resident_weights()
        decoder.register_forward_pre_hook(lambda *_: self._free_last_gradient())

    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """Clip, update and drop the gradients, and return their norm before clipping.

        If `accepts` refuses that norm, only drop them, and return None.
        """
        if self._window is not None:
            self._window.empty()
        self._free_last_gradient()
        self._for_each_gradient(self._measure)
        copies = 1 if self._shard_group else self._ranks
        squared_norm = math.fsum(state.squared_norm for state in self._states.values())
        total = torch.tensor(squared_norm / copies, dtype=torch.float64).to(self._device)
        dist.all_reduce(total)
        grad_norm = (total.sqrt() / loss_scale).float()
        accepted = accepts(grad_norm)
        if accepted:
            clipping = min(1.0, (self._job.grad_clip or math.inf) / (grad_norm.item() + CLIP_EPS))
            self._for_each_gradient(partial(self._update, factor=clipping / loss_scale))
            self._gather_resident_weights()
        for state in self._states.values():
            state.has_grad = False
        return grad_norm if accepted else None

    def _materialize(self, parameter: nn.Parameter, draw: Callable[[], Tensor]) -> FlatWeight:
        """Give a parameter its memory and its initial value, and its state if it is trained."""
        weight = FlatWeight(parameter, self._device, self._shard_group)
        if "parameters" in self._offloaded:
            weight.stream_from(self._zeros(weight.count, parameter.dtype, pinned=True))
        elif self._recipe.zero == 3 and self._shard_group:
            weight.stream_from(torch.zeros_like(weight.home))
        value = draw().flatten()[weight.span]
        weight.home[: len(value)] = value
        if parameter.requires_grad:
            self._states[parameter] = self._new_state(weight, value)
            on_gradient(parameter, self._take_gradient)
        return weight

    def _new_state(self, weight: FlatWeight, value: Tensor) -> _State:
        recipe = self._recipe
        dtype = torch.float32 if recipe.master_weights else weight.parameter.dtype
        master = weight.home
        if "parameters" not in self._offloaded or dtype != weight.parameter.dtype:
            master = self._zeros(weight.count, dtype)
            master[: len(value)] = value
        adamw_class, options = adamw_for(self._job, recipe)
        adamw = adamw_class([master], **options)
        moments = {name: self._zeros(weight.count, dtype) for name in ("exp_avg", "exp_avg_sq")}
        adamw.state[master] = {"step": torch.zeros(()), **moments}
        grad = None
        if not recipe.optimizer_in_backward:
            grad = self._zeros(weight.count, DTYPES[recipe.grad_dtype])
        return _State(weight, master, adamw, grad)

    def _zeros(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        """Return zeros on the host's disk or in its memory, as the recipe says."""
        if "disk" in self._offloaded:
            return self._host.on_disk(count, dtype)
        if pinned:
            return self._host.locked(count, dtype).zero_()
        return self._host.in_memory(count, dtype).zero_()

    @torch.no_grad()
    def _take_gradient(self, parameter: nn.Parameter) -> None:
        """Reduce a gradient that backward has just finished, and start sending it to the host."""
        assert parameter.grad is not None
        state = self._states[parameter]
        grad = parameter.grad.flatten()
        parameter.grad = None
        self._free_last_gradient()
        while len(self._waiting) >= MOST_WAITING:
            self._waiting.popleft().result()
        if self._ranks > 1:
            grad = grad.to(DTYPES[self._recipe.grad_dtype])
            grad = self._reduced(grad.div_(self._ranks), state.weight.count)
        staged = self._host.in_memory(len(grad), grad.dtype, pinned=True)
        self._last_transfer = self._to_host.start([(staged, grad)])
        arrival = self._last_transfer.done
        self._waiting.append(self._thread.submit(self._receive, state, staged, arrival))

    def _free_last_gradient(self) -> None:
        """Wait until the last gradient is on the host, which frees it on the device."""
        if self._last_transfer is not None:
            self._last_transfer.wait()

    def _reduced(self, grad: Tensor, count: int) -> Tensor:
        """Return this rank's `count` elements of the gradient's sum over the ranks."""
        if self._shard_group is None:
            dist.all_reduce(grad)
            return grad
        shard = grad.new_empty(count)
        padding = count * self._ranks - len(grad)
        reduce_scatter_single(shard, F.pad(grad, (0, padding)) if padding else grad)
        return shard

    def _for_each_gradient(self, work: Callable[[_State, Tensor], None]) -> None:
        """Run `work` on each accumulated gradient, and wait until the host's thread is idle."""
        for state in self._states.values():
            if state.grad is not None:
                self._waiting.append(self._thread.submit(work, state, state.grad))
        while self._waiting:
            self._waiting.popleft().result()

    def _gather_resident_weights(self) -> None:
        """Give the weights that stay on the device the other ranks' new shards.

        Frozen weights are gathered only once.
        """
        for weight in self._weights.values():
            if not weight.is_streamed:
                if weight.parameter.requires_grad:
                    weight.drop()
                weight.wait()

    # The methods below run on the host's thread.

    def _receive(self, state: _State, staged: Tensor, arrival: Future[None]) -> None:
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
        if "parameters" not in self._offloaded:
            staged = self._host.in_memory(len(home), home.dtype, pinned=True).copy_(master)
            self._to_device.start([(home, staged)]).wait()
        elif master is not home:
            home.copy_(master)
