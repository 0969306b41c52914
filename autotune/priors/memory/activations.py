"""What a micro-batch leaves behind for backward: in one layer, in the head, and on a stage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, Tally, take, when
from autotune.priors.layouts import Layouts
from autotune.priors.memory.low_precision import saved_input_bytes
from autotune.priors.memory.techniques import saved_by_technique
from autotune.priors.rates import overheads
from autotune.priors.stages import Stage
from autotune.priors.techniques import cost_of, technique_of
from autotune.workload.blocks.block import Block, Saved
from autotune.workload.matrices import weights_of
from autotune.workload.shard import FP32_BYTES, Shard
from autotune.workload.stack import Layer

# A gated MLP holds its gate, its up and their product. Beside them are the embeddings, the layer's
# input, the sum after attention and its norm.
WIDE_TENSORS_IN_FORWARD = 3
STREAM_TENSORS_IN_FORWARD = 4
# Backward makes the whole gradient of one merged tensor at a time. The larger is gate and up.
MERGED_GRADIENT_SHARE = 2 / 3


class LayerBytes(NamedTuple):
    """One layer's activations, for one micro-batch on one rank."""

    kept: Column
    """What stays from forward to backward."""
    in_backward: Column
    """The most that its backward adds: what recompute has dropped, and gradients."""
    gradients: Column
    """The most that its backward holds of the activations' gradients."""
    output_gradients: Column
    """The gradients of its matmuls' and norms' results, which zero-bubble keeps for later."""


def saved_bytes(tensor: Saved, shard: Shard) -> Column:
    """Return the size of a saved tensor, for one token."""
    element_bytes = shard.compute_bytes if tensor.element_bytes is None else tensor.element_bytes
    return when(tensor.when, tensor.elements * element_bytes)


def _is_dropped(layouts: Layouts, tensor: Saved) -> Column:
    """Return whether a module in each recipe's `recompute_modules` does without the tensor."""
    return reduce(np.logical_or, map(layouts.recomputes, tensor.dropped_by), np.False_)


def _saved_by_blocks(layouts: Layouts, layer: Layer) -> dict[Block, Tally]:
    """Return what each block saves of a token, in the order of the blocks.

    `whole` is all of its bytes, and `in_modules` those that `recompute_modules` drops. The others
    are the bytes of each role, and the elements that are `normed`.
    """
    shard, input_bytes = layouts.shard, saved_input_bytes(layouts)
    names_modules = not np.all(layouts.recipes.have("recompute_modules", None))
    sizes = {block: Tally(whole=0.0) for block in layer.blocks}
    for block, tensor in layer.saved(shard):
        is_input = tensor.role == "matmul_input"
        size_bytes = saved_bytes(
            tensor._replace(element_bytes=input_bytes) if is_input else tensor, shard
        )
        parts = {"whole": size_bytes}
        if names_modules:
            parts["in_modules"] = when(_is_dropped(layouts, tensor), size_bytes)
        if tensor.role == "norm":
            parts["normed"] = tensor.elements
        elif tensor.role in ("scores", "attention_output"):
            parts[tensor.role] = size_bytes
        sizes[block] += parts
    if technique := technique_of(layouts):
        for block, of_block in sizes.items():
            added_bytes = saved_by_technique(technique, block, shard)
            of_block["whole"] = np.maximum(0, of_block["whole"] + added_bytes)
    return sizes


def layer_bytes(layouts: Layouts, layer: Layer) -> LayerBytes:
    """Return a layer's activations, from the tensors that its blocks declare."""
    if not (layer.is_trained and cost_of(technique_of(layouts)).has_backward):
        return LayerBytes(0.0, 0.0, 0.0, 0.0)
    hidden = (layer.tower or layouts.problem.workload.stack).hidden
    if layer.tower:
        layouts = layouts.in_tower(layer.tower)
    shard = layouts.shard
    by_block = _saved_by_blocks(layouts, layer)
    saved = sum(by_block.values(), Tally())
    whole = saved["whole"]
    in_mlp = sum(sizes["whole"] for block, sizes in by_block.items() if block.is_mlp)

    outputs = [width for block in layer.blocks for width in block.matmul_outputs(shard)]
    layer_input = layer.input_bytes(shard, hidden)
    kept_outputs = saved.total_of("attention_output") + _kept_by_policy(layer, shard)
    has_policy = layouts.recipes.have("recompute_modules", None)
    kept = layouts.by_recompute(
        none=whole,
        attention=whole - saved.total_of("scores"),
        mlp=whole - in_mlp + shard.input_width(hidden) * shard.compute_bytes,
        selective=np.where(
            has_policy, layer_input + kept_outputs, whole - saved.total_of("in_modules")
        ),
        full=layer_input,
    )
    if shard.native_code or shard.transformers_code:
        in_backward = whole - kept + layer.gradient_bytes(shard)
    else:
        in_backward = _in_backward_by_block(layouts, by_block, whole - kept)
    tokens = _scaled_tokens(layouts)
    return LayerBytes(
        kept=tokens * kept,
        in_backward=tokens * in_backward,
        gradients=tokens * layer.gradient_bytes(shard),
        output_gradients=tokens * (sum(outputs) + saved.total_of("normed")) * shard.compute_bytes,
    )


def _kept_by_policy(layer: Layer, shard: Shard) -> Column:
    """Return what torch's per-operator policy keeps of a token, beside attention's output."""
    outputs = [width for block in layer.blocks for width in block.selectable_outputs(shard)]
    exchanged = sum(block.exchanged_width(shard) for block in layer.blocks)
    return (sum(outputs[::2]) + exchanged) * shard.compute_bytes


def _in_backward_by_block(
    layouts: Layouts, by_block: dict[Block, Tally], rebuilt: Column
) -> Column:
    """Return the most that a layer's backward adds to what a token keeps.

    It goes through the blocks from the last, and frees each one's tensors. A part that is
    recomputed by itself is made again only when backward reaches it.
    """
    freed = most = 0.0
    for block, sizes in reversed(by_block.items()):
        rebuilt_here = layouts.by_recompute(
            none=0.0, attention=sizes.total_of("scores"), selective=sizes.total_of("in_modules")
        )
        most = np.maximum(most, rebuilt_here + block.gradient_bytes(layouts.shard) - freed)
        freed = freed + sizes["whole"] - rebuilt_here
        rebuilt = rebuilt - rebuilt_here
    return rebuilt + most


def _scaled_tokens(layouts: Layouts) -> Column:
    """Return a micro-batch's tokens, times the framework's fitted factor on activations.

    That factor corrects the formulas, so a stack that a profile describes has none.
    """
    if layouts.shard.transformers_code and layouts.problem.model.profiled:
        return layouts.tokens
    return layouts.tokens * overheads(layouts.problem).activation_factor


def _with_merged_experts(layouts: Layouts, layer: Layer, sizes: LayerBytes) -> LayerBytes:
    """Return the sizes with the copy of the experts' weights to which PEFT adds their adapters."""
    paths = layouts.shard.adapted_paths & layer.matrices.keys()
    experts = [layer.matrices[path] for path in paths if layer.matrices[path].copies > 1]
    if not (experts and layouts.shard.transformers_code):
        return sizes
    merged = weights_of(experts) * layouts.compute_bytes / (layouts.ep * layouts.expert_tp)
    kept = layouts.by_recompute(none=merged, mlp=0, selective=0, full=0)
    gradient = MERGED_GRADIENT_SHARE * merged
    return sizes._replace(
        kept=sizes.kept + kept,
        in_backward=sizes.in_backward + merged - kept + gradient,
        gradients=sizes.gradients + gradient,
    )


def forward_bytes_per_token(stage: Stage) -> Column:
    """Return the most that a layer holds of one token in a pass that saves nothing."""
    layouts = stage.layouts

    def widest(layer: Layer) -> Column:
        widths = (width for block in layer.blocks for width in block.matmul_outputs(layouts.shard))
        return reduce(np.maximum, widths, 0)

    hidden = layouts.shard.residual_width(layouts.problem.workload.stack.hidden)
    in_stream = STREAM_TENSORS_IN_FORWARD * hidden * layouts.loaded_bytes
    # An adapter's result lies beside its matrix's until they are added.
    wide_tensors = WIDE_TENSORS_IN_FORWARD + (1 if layouts.frozen else 0)
    return in_stream + wide_tensors * stage.largest(widest) * layouts.compute_bytes


class Activations:
    """The sizes, in bytes, that are the same on every stage."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._stack = layouts.problem.workload.stack

    @cached_property
    def by_layer(self) -> dict[Layer, LayerBytes]:
        """The activations of each kind of layer."""
        return self._by_layer(self._layouts)

    @cached_property
    def by_stored_layer(self) -> dict[Layer, LayerBytes]:
        """The same, for a layer that `recipe.stage_recompute` leaves out."""
        return self._by_layer(self._layouts.without_recompute)

    def _by_layer(self, layouts: Layouts) -> dict[Layer, LayerBytes]:
        mixed, mixes = layouts.layer_mixes
        by_layer = {}
        for layer in self._stack.layer_counts:
            sizes = _with_merged_experts(mixed, layer, layer_bytes(mixed, layer))
            by_layer[layer] = LayerBytes(*(take(column, mixes) for column in sizes))
        return by_layer

    @cached_property
    def final_norm(self) -> Column:
        """What the head saves, apart from the logits of the last loss."""
        mixed, mixes = self._layouts.layer_mixes
        saved = self._stack.head.saved(mixed.shard)
        token_bytes = sum(saved_bytes(tensor, mixed.shard) for tensor in saved)
        return take(_scaled_tokens(mixed) * token_bytes, mixes) + self._mtp_losses

    @cached_property
    def _mtp_losses(self) -> Column:
        """What the losses of multi-token prediction save: at most their softmax, in fp32."""
        depths = len(self._stack.mtp_layers)
        if not depths:
            return 0.0
        return depths * np.minimum(self.loss, self.logit_count * FP32_BYTES)

    @cached_property
    def logit_count(self) -> Column:
        """The number of a micro-batch's logits, and not their size."""
        layouts = self._layouts
        return _scaled_tokens(layouts) * layouts.loss.token_share * layouts.vocab

    @cached_property
    def loss(self) -> Column:
        """The most that the loss holds at once."""
        return self.logit_count * self._layouts.loss.bytes_per_logit

    @cached_property
    def logit_gradient(self) -> Column:
        """What the head's backward holds of the logits' gradient."""
        return self.logit_count * self._layouts.loss.gradient_bytes_per_logit

    @cached_property
    def between_stages(self) -> Column:
        """What one chunk sends to the next."""
        layouts = self._layouts
        return layouts.tokens * self._stack.hidden / layouts.sequence_shards * layouts.compute_bytes

    @cached_property
    def unpacked_matrix(self) -> Column:
        """The built-in trainer's largest 4-bit matrix while it is in use."""
        layouts = self._layouts
        if not layouts.native_code or layouts.problem.job.adapter != "qlora":
            return 0.0
        # Unpacking takes an index of four bytes for every two values.
        largest = max(matrix.elements for matrix in self._stack.matrices.values())
        return largest * (layouts.compute_bytes + 2)


@dataclass(frozen=True)
class StageActivations:
    """The sizes, in bytes, of the activations that one stage holds."""

    stage: Stage
    activations: Activations

    @cached_property
    def _layers(self) -> list[tuple[Column, LayerBytes]]:
        """How many layers the stage has of each size, with that size."""
        by_layer, layers = self.activations.by_layer, []
        for holding in self.stage.holdings:
            stored = holding.stored_layers
            layers.append((holding.layers - stored, by_layer[holding.layer]))
            if np.any(stored):
                layers.append((stored, self.activations.by_stored_layer[holding.layer]))
        return layers

    def _largest(self, figure: Callable[[LayerBytes], Column]) -> Column:
        figures = (when(count > 0, figure(sizes)) for count, sizes in self._layers)
        return reduce(np.maximum, figures)

    @cached_property
    def one_micro_batch(self) -> Column:
        """What one micro-batch keeps in all the stage's layers."""
        passes = self.stage.layouts.problem.workload.backward_passes
        return passes * sum(count * sizes.kept for count, sizes in self._layers)

    @cached_property
    def one_layer(self) -> Column:
        """The most that one micro-batch keeps in a single layer."""
        return self._largest(lambda sizes: sizes.kept)

    @cached_property
    def in_flight(self) -> Column:
        """What all the micro-batches in flight keep, on the device and off it."""
        return self.one_micro_batch * self.stage.in_flight + self._overlapped

    @cached_property
    def _overlapped(self) -> Column:
        """What `moe_overlap` adds.

        One more micro-batch is in flight. But its forward pass fills a layer only as the backward
        pass beside it empties one, so it is never more than a layer ahead.
        """
        layouts = self.stage.layouts
        overlaps = layouts.recipes.have("moe_overlap", True)
        if not np.any(overlaps):
            return 0.0
        return when(overlaps & (layouts.ep > 1) & (layouts.micro_batches > 1), self.one_layer)

    @cached_property
    def offloaded_share(self) -> Column:
        """The share of the layers that offload. Beside an offloaded optimizer, all of them do."""
        layouts = self.stage.layouts
        return np.where(layouts.offloads("optimizer"), 1, layouts.recipes.number("offload_share"))

    @cached_property
    def _offloaded(self) -> Column:
        # The layer that is running and the next one stay on the device.
        beyond_two_layers = np.maximum(0, self.in_flight - 2 * self.one_layer)
        offloaded = np.minimum(beyond_two_layers, self.offloaded_share * self.in_flight)
        return when(self.stage.layouts.offloads("activations"), offloaded)

    @cached_property
    def on_device(self) -> Column:
        """The part of `in_flight` that is on the device as backward begins."""
        return self.in_flight - self._offloaded

    @cached_property
    def at_head(self) -> Column:
        """The part of `in_flight` that is on the device while the head runs."""
        if self.stage.layouts.problem.framework.offload_runtime != "per_tensor":
            return self.on_device
        # Only the last layer's stay: those of the one before come back during its backward.
        return np.where(self._offloaded > 0, self.one_layer, self.on_device)

    @cached_property
    def of_other_micro_batches(self) -> Column:
        """What is still on the device once the oldest micro-batch has left."""
        others = self.one_micro_batch * np.maximum(0, self.stage.in_flight - 1)
        return when(~self.stage.layouts.offloads("activations"), others)

    @cached_property
    def in_backward(self) -> Column:
        """What a layer's backward adds: the tensors that it rebuilds, and their gradients."""
        return self._largest(lambda sizes: sizes.in_backward)

    @cached_property
    def in_first_backward(self) -> Column:
        """The same, for the layer that backward begins with."""
        layouts = self.stage.layouts
        if not layouts.native_code:
            return self.in_backward
        # The built-in trainer recomputes a chunk's first layers, so its last may rebuild nothing.
        ends_stored = (layouts.recompute_share < 1) | (self.stage.stored_layers >= layouts.vpp)
        return np.where(ends_stored, self._largest(lambda sizes: sizes.gradients), self.in_backward)

    @cached_property
    def output_gradients(self) -> Column:
        """What a backward pass for the inputs alone leaves for that of the weights."""
        by_layer = self.activations.by_layer
        return self.stage.total(lambda layer: by_layer[layer].output_gradients)
