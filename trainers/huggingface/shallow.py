"""A proxy builds only a few of a model's layers, and marks where each part's work begins."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune.schema.errors import AutotuneError
from autotune.schema.run import Run

from ..attach.patching import wrap
from ..internals.dispatch import is_in_backward, tree_leaves
from ..profiling.layers import find_layers
from ..proxies.segments import Mark, Place
from ..weights import local_shard
from .model import empty_model


class _LeftOut(nn.Module):
    """This takes the place of a layer, and repeats the result of the last one that was built."""

    def __init__(self, layer: nn.Module, results: list[Any], *, is_last: bool) -> None:
        super().__init__()
        # The model's loop may read a layer's settings, such as its type of attention.
        settings = {name: value for name, value in vars(layer).items() if name not in vars(self)}
        vars(self).update(settings)
        self._results, self._is_last = results, is_last

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._results.pop() if self._is_last else self._results[-1]


class ShallowModel:
    """This is a model with only the `kept` layers of its main stack, and no weights yet.

    Its towers are whole, and their work counts as the embedding's.
    """

    def __init__(self, run: Run, kept: Collection[int]) -> None:
        self.model = empty_model(run)
        self._kind = run.problem.model.kind
        self._kept = sorted(kept)
        self._results: list[Any] = []
        layers, _ = find_layers(self.model, self._kind)
        expected = len(run.problem.workload.stack.layers)
        if len(layers) != expected:
            raise AutotuneError(
                f"{type(self.model).__name__} lists {len(layers)} layers where its estimate has "
                f"{expected}, so no part of it can stand for the whole. Use trainer=full."
            )
        paths = {module: path for path, module in self.model.named_modules()}
        self._paths = [paths[layer] for layer in layers]
        self._depth = len(layers)
        self._leave_out_layers()
        self._pass_results_on()

    def _leave_out_layers(self) -> None:
        """Replace the layers that are not kept."""
        for number, path in enumerate(self._paths):
            if number not in self._kept:
                is_last = number + 1 in (self._depth, *self._kept)
                layer = self.model.get_submodule(path)
                self.model.set_submodule(path, _LeftOut(layer, self._results, is_last=is_last))

    def layers(self) -> dict[int, nn.Module]:
        """Return the kept layers by their numbers, with whatever now wraps them."""
        return {number: self.model.get_submodule(self._paths[number]) for number in self._kept}

    def _pass_results_on(self) -> None:
        """Have each kept layer leave its result for those that are left out after it."""

        def leave(_: nn.Module, __: object, result: Any) -> None:
            if not is_in_backward():
                self._results.append(result)

        for number, layer in self.layers().items():
            if number + 1 not in (self._depth, *self._kept):
                layer.register_forward_hook(leave)

    def trained_elements(self) -> dict[Place, int]:
        """Return how many parameters this rank trains in each part. Both ends count as one."""
        by_layer = {number: _trained_elements(layer) for number, layer in self.layers().items()}
        ends = _trained_elements(self.model) - sum(by_layer.values())
        elements: dict[Place, int] = {"embedding": ends, "head": 0}
        elements.update(by_layer.items())
        return elements

    def mark_layers(self, mark: Callable[[Mark], None]) -> None:
        """Hook the kept layers, so that each marks its segments. Call it once FSDP has hooked them.

        Each hook goes before FSDP's, so that a layer's gathers and reductions fall in its segment.
        """

        def on_gradient(values: Any, place: Place) -> None:
            tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
            for tensor in [tensor for tensor in tensors if tensor.requires_grad][:1]:
                tensor.register_hook(lambda _: mark(Mark("backward", place)))

        def begins(number: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            if not is_in_backward():
                mark(Mark("forward", number))
                if number == self._kept[0]:
                    on_gradient((args, kwargs), "embedding")

        def ends(number: int, _: nn.Module, __: object, result: Any) -> None:
            if not is_in_backward():
                on_gradient(result, number)
                if number == self._kept[-1]:
                    mark(Mark("forward", "head"))

        for number, layer in self.layers().items():
            begin = torch.compiler.disable(partial(begins, number))
            layer.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
            layer.register_forward_hook(torch.compiler.disable(partial(ends, number)), prepend=True)


def mark_steps(trainer: Any, micro_batches: int, mark: Callable[[Mark], None]) -> None:
    """Have the Trainer mark the start of each micro-batch, of its backward and of the optimizer."""
    done = 0

    def training_step(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal done
        mark(Mark("forward", "embedding"))
        loss = original(*args, **kwargs)
        done += 1
        if done % micro_batches == 0:
            mark(Mark("optimizer"))
        return loss

    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        mark(Mark("backward", "head"))
        return original(*args, **kwargs)

    wrap(trainer, "training_step", training_step)
    wrap(trainer.accelerator, "backward", backward)


def _trained_elements(module: nn.Module) -> int:
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    return sum(local_shard(weight).numel() for weight in trained)
