"""Count the memory of a framework's first two training steps, and then stop it."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from ..fake_gpu.ledger import Ledger
from .messages import CannotFollow

TRACED_STEP = 2  # The first step lacks the optimizer's state.


class StepTraced(BaseException):
    """This ends the framework's loop, with the memory as its argument."""


class StepTracer:
    """A tracer wraps the framework's training step, and gathers what stood in for what."""

    def __init__(self, ledger: Ledger) -> None:
        self.step = 0
        """The number of the step that is running, from 1."""
        self.stand_ins: list[str] = []
        """A phrase for each part of the real run that was replaced."""
        self._ledger = ledger
        self._at_start: dict[str, int] = {}

    def counted_step(self, train_step: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the step, as a wrapper for `attach.patching.wrap`."""
        ledger = self._ledger
        self.step += 1
        if self.step == 1:
            self._categorise()
            self._at_start = ledger.at_peak("category")
        gc.collect()
        ledger.reset_peak()
        ledger.category = "activations" if self.step == TRACED_STEP else "buffers"
        result = train_step(*args, **kwargs)
        if self.step < TRACED_STEP:
            return result
        self._categorise()
        if not any(optimizer.state for optimizer in _instances(torch.optim.Optimizer)):
            raise CannotFollow("a step that leaves no state in an optimizer of torch's")
        raise StepTraced(
            {
                "at_start": self._at_start,
                "in_step": ledger.at_peak("category"),
                "kinds": ledger.at_peak("kind"),
                "between_steps_bytes": ledger.allocated_bytes,
            }
        )

    def _categorise(self) -> None:
        """Name the storages that the optimizers and the parameters hold."""
        for optimizer in _instances(torch.optim.Optimizer):
            masters = [group["params"] for group in optimizer.param_groups]
            self._name([masters, list(optimizer.state.values())], "optimizer")
        for parameter in _instances(nn.Parameter):
            self._name([parameter.grad, vars(parameter).get("main_grad")], "gradients")
            self._name(parameter, "weights")

    def _name(self, tensors: Any, category: str) -> None:
        for tensor in tree_leaves(tensors):
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            if isinstance(local, Tensor):
                self._ledger.categorise(local.untyped_storage(), category)


def _instances(kind: type) -> Iterator[Any]:
    """Yield the live objects of a type, wherever the user's script keeps them."""
    # Of other objects, such as lazy modules, even `isinstance` may run code.
    bases = (Tensor, torch.optim.Optimizer)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), bases) and isinstance(candidate, kind):
            yield candidate
