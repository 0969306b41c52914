"""Run a model once on fake weights, and record one layer of each kind."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..internals.dispatch import tree_leaves, tree_map_only
from .fakes import fake_weights
from .layers import REST, blocks_of, linears_of
from .recorder import Reading, Recorder, Section, serial_number


class Mode(NamedTuple):
    """A way in which the Trainer runs a model."""

    dtype: torch.dtype
    trained: bool = True
    autocast: bool = False


FP32 = Mode(torch.float32)
BF16 = Mode(torch.bfloat16)
AUTOCAST = Mode(torch.float32, autocast=True)
FROZEN_FP32 = Mode(torch.float32, trained=False)
FROZEN_BF16 = Mode(torch.bfloat16, trained=False)
FROZEN_AUTOCAST = Mode(torch.bfloat16, trained=False, autocast=True)
# They are in the order of `ByMode`.
MODES = (FP32, BF16, AUTOCAST, FROZEN_FP32, FROZEN_BF16, FROZEN_AUTOCAST)

Forward = Callable[[torch.dtype], Any]
"""It runs the model on inputs of this dtype, and returns the result."""


@dataclass(frozen=True, kw_only=True)
class LayerRun:
    """What one layer did, forward and backward."""

    input_shape: torch.Size
    input_bytes: int
    cast_parameters: int
    readings: Mapping[str, Reading]
    new_inputs: list[str]
    """The paths of the linear layers whose input nothing saved, once for each such input."""


@dataclass(frozen=True, kw_only=True)
class ModelRun:
    """What a whole model did. Layers are known by their kind."""

    layers: dict[Hashable, LayerRun]
    calls: Counter[Hashable]
    saved_outside_bytes: int
    saved_before_head_bytes: int
    """The part of that which was saved by the time that the last layer had run."""
    logits_bytes: int
    """The most that the logits and all tensors of their shape took at once."""
    result: Any


def run_model(
    model: nn.Module, kinds: Mapping[nn.Module, Hashable], forward: Forward, mode: Mode, vocab: int
) -> ModelRun:
    """Run the model, in which `kinds` are the layers. Backward starts from a result's `loss`."""
    with fake_weights(model, mode.dtype, trained=mode.trained), ExitStack() as patches:
        recorder = Recorder(model.parameters(), vocab)
        layers = _LayerRunner(recorder)
        for layer, kind in kinds.items():
            own_forward = partial(layers.forward, layer, kind, layer.forward)
            patches.enter_context(mock.patch.object(layer, "forward", own_forward))
        with recorder.recording():
            with torch.autocast("cpu", torch.bfloat16, enabled=mode.autocast):
                result = forward(mode.dtype)
            loss = getattr(result, "loss", None)
            if loss is not None:
                result = None  # The Trainer drops the logits before backward.
                loss.backward()
    return ModelRun(
        layers=layers.runs,
        calls=layers.calls,
        saved_outside_bytes=recorder.outside.reading.saved_bytes,
        saved_before_head_bytes=layers.saved_outside_bytes,
        logits_bytes=recorder.logits.reading.peak_bytes,
        result=result,
    )


class _LayerRunner:
    """The first layer of each kind runs by itself, and the others only repeat its result."""

    def __init__(self, recorder: Recorder) -> None:
        self.runs: dict[Hashable, LayerRun] = {}
        self.calls: Counter[Hashable] = Counter()
        self.saved_outside_bytes = 0
        self._recorder = recorder
        self._results: dict[Hashable, Any] = {}

    def forward(
        self, layer: nn.Module, kind: Hashable, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for a layer's `forward`."""
        self.calls[kind] += 1
        # What the layers make must not count as made outside them.
        self._recorder.section = Section()
        key = kind, _activations((args, kwargs))[0].shape
        if key not in self._results:
            result = self._run(layer, kind, forward, args, kwargs)
            self._results[key] = tree_map_only(Tensor, _cut_off, result)
        self._recorder.section = self._recorder.outside
        self.saved_outside_bytes = self._recorder.outside.reading.saved_bytes
        return self._results[key]

    def _run(self, layer: nn.Module, kind: Hashable, forward: Any, args: Any, kwargs: Any) -> Any:
        section, original = self._recorder.section, _activations((args, kwargs))[0]
        leaves: list[Tensor] = []

        def isolated(tensor: Tensor) -> Tensor:
            if tensor is not original and not tensor.requires_grad:
                return tensor
            leaves.append(tensor.detach().requires_grad_())
            # Of its inputs, only the hidden state is the layer's own to save.
            return leaves[-1].clone() if tensor is original else leaves[-1].view_as(tensor)

        with torch.enable_grad(), _following_blocks(layer, section) as inputs_by_linear:
            own_args, own_kwargs = tree_map_only(Tensor, isolated, (args, kwargs))
            section.readings.clear()
            result = forward(*own_args, **own_kwargs)
            del own_args, own_kwargs
        saved = section.saved_storages
        unsaved = {key: path for path, key in reversed(inputs_by_linear) if key not in saved}
        section.in_backward = True
        outputs = [tensor for tensor in _activations(result) if tensor.requires_grad]
        outputs = [tensor for tensor in outputs if tensor.shape[-1] == outputs[0].shape[-1]]
        with torch.autocast("cpu", enabled=False):
            # In a real backward the output is gone, so it can stand for its own gradient.
            gradients = [tensor.detach() for tensor in outputs]
            torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
        run = LayerRun(
            input_shape=original.shape,
            input_bytes=original.nbytes,
            cast_parameters=section.cast_parameters,
            readings=deepcopy(section.readings),
            new_inputs=list(unsaved.values()),
        )
        self.runs.setdefault(kind, run)
        return result


@contextmanager
def _following_blocks(layer: nn.Module, section: Section) -> Iterator[list[tuple[str, int]]]:
    """Tell the section which block is running, and collect the storage of each linear's input."""
    inputs: list[tuple[str, int]] = []

    def enter(path: str, *_: Any) -> None:
        section.block = path

    def note_input(path: str, _: nn.Module, args: Any) -> None:
        inputs.append((path, serial_number(args[0])))

    with ExitStack() as hooks:
        for path, block in blocks_of(layer).items():
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, path)))
            hooks.enter_context(block.register_forward_hook(partial(enter, REST)))
        for path in linears_of(layer):
            hook = partial(note_input, path)
            hooks.enter_context(layer.get_submodule(path).register_forward_pre_hook(hook))
        yield inputs


def _activations(values: Any) -> list[Tensor]:
    leaves = tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _cut_off(tensor: Tensor) -> Tensor:
    """Return a copy of a layer's result, at which the head's backward ends."""
    return tensor.detach().requires_grad_().clone() if tensor.is_floating_point() else tensor
