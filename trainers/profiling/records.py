"""Describe each kind of layer of a stack or a tower, from its modules and its runs."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.profile import BlockRecord, FormulaRecord, LayerRecord
from autotune.schema.profile_blocks import NORMS
from autotune.workload.measured import AttentionCall

from .figures import LayerFigures, assumed_figures
from .layers import REST, blocks_of, linears_of, signature_of
from .recognition import Keys, first_stated, recognise
from .runs import BF16
from .sampling import Sample


class LayerGroup:
    """The layers of the main stack, or those of one tower."""

    def __init__(self, layers: Sequence[nn.Module], config: Any, counted: set[nn.Parameter]):
        """`counted` gains their parameters. One that layers share belongs to the first of them."""
        self._config = config
        self._own: dict[nn.Module, set[nn.Parameter]] = {}
        self._windows = {
            layer: _window_of(layer, number, config) for number, layer in enumerate(layers)
        }
        self.kinds: dict[nn.Module, Hashable] = {}
        for layer in layers:
            own = self._own[layer] = set(layer.parameters()) - counted
            counted |= own
            self.kinds[layer] = id(self), signature_of(layer), len(own), self._windows[layer]

    def input_lengths(self, samples: Sequence[Sample]) -> list[int]:
        """Return the length of the first layer's input in each sample in which these layers ran."""
        lengths = []
        for sample in samples:
            runs = sample.runs[BF16].layers
            if shapes := [runs[kind].input_shape for kind in self.kinds.values() if kind in runs]:
                lengths.append(_positions_in(shapes[0]) // sample.rows)
        return lengths

    def records(
        self,
        samples: Sequence[Sample],
        lengths: Sequence[int],
        *,
        of_any_length: bool = True,
        shared_keys: Keys | None = None,
    ) -> list[LayerRecord]:
        """Return a record for each layer. Blocks are recognised only if there are `shared_keys`.

        Without `samples`, nothing could be run.
        """
        counts = Counter(self.kinds.values())
        by_kind: dict[Hashable, LayerRecord] = {}
        for layer, kind in self.kinds.items():
            if kind in by_kind:
                continue
            has_run = samples and kind in samples[0].runs[BF16].layers
            figures = LayerFigures(samples, lengths, kind, counts[kind]) if has_run else None
            is_idle = bool(samples) and not has_run  # as cross-attention is without an image
            runs_once = not is_idle and (figures is None or figures.calls == 1)
            blocks = [
                self._block(layer, path, figures, of_any_length, is_idle)
                for path in (REST, *blocks_of(layer))
            ]
            if shared_keys and runs_once:
                self._add_formulas(layer, blocks, shared_keys)
            by_kind[kind] = {
                "blocks": blocks,
                "input_bytes": figures.input_bytes if figures else None,
                "cast_parameters": figures.cast_parameters if figures else None,
            }
        return [by_kind[kind] for kind in self.kinds.values()]

    def _block(
        self,
        layer: nn.Module,
        path: str,
        figures: LayerFigures | None,
        of_any_length: bool,
        is_idle: bool,
    ) -> BlockRecord:
        module, blocks = layer.get_submodule(path), blocks_of(layer)
        linears = {
            linear: sides
            for linear, sides in linears_of(layer).items()
            if next((block for block in blocks if linear.startswith(f"{block}.")), REST) == path
        }
        weights = self._own[layer] & set(module.parameters())
        if path == REST:
            weights = weights.difference(*(block.parameters() for block in blocks.values()))
        if figures:
            record = figures.of_block(path, self._windows[layer], of_any_length=of_any_length)
            record["new_inputs"] = [linear for linear in record["new_inputs"] if linear in linears]
        elif is_idle:
            record = assumed_figures({}, 0)
        else:
            matrix_elements = sum(weight.numel() for weight in weights if weight.ndim > 1)
            attention = None if path == REST else _assumed_attention(module, linears)
            record = assumed_figures(linears, matrix_elements, attention)
        return {
            "name": type(module).__name__,
            "path": path,
            "parameters": sum(weight.numel() for weight in weights),
            "linears": linears,
            "formula": None,
            "figures": record,
        }

    def _add_formulas(self, layer: nn.Module, blocks: list[BlockRecord], shared_keys: Keys) -> None:
        rest, *others = blocks
        for block in others:
            formula = recognise(layer.get_submodule(block["path"]), self._config, shared_keys)
            if formula and formula["letter"] == ATTENTION:
                formula["window"] = self._windows[layer]
                # Where torch's kernel cannot run it, FlashAttention does on a GPU.
                formula["has_gpu_kernel"] |= not block["figures"]["attention"]
            block["formula"] = formula if block["parameters"] else None
        if not rest["linears"]:
            rest["formula"] = _norms_formula(layer, len(others))


def _positions_in(shape: Sequence[int]) -> int:
    """Return the tokens or pixels in a layer's input. A convolution's has its channels first."""
    channels_first = len(shape) == 4 and shape[1] != shape[2]
    return math.prod(shape) // shape[1 if channels_first else -1]


def _norms_formula(layer: nn.Module, blocks: int) -> FormulaRecord:
    count = sum("norm" in type(child).__name__.lower() for child in layer.children())
    keys = {"count": count, "sums": blocks}
    return {"letter": NORMS, "keys": keys, "window": None, "has_gpu_kernel": False}


def _window_of(layer: nn.Module, number: int, config: Any) -> int | None:
    """Return how far back the layer with this number attends, or None if it sees all."""
    if getattr(config, "is_heterogeneous", False) and number < len(config.per_layer_config):
        config = config.per_layer_config[number]
    layer_types = getattr(config, "layer_types", None) or ()
    window = vars(config).get("sliding_window")
    if number < len(layer_types):
        chunk = getattr(config, "attention_chunk_size", None)
        window = {"sliding_attention": window, "chunked_attention": chunk}.get(layer_types[number])
    return window if isinstance(window, int) and window > 0 else None


def _assumed_attention(module: nn.Module, linears: dict[str, Any]) -> AttentionCall | None:
    """Return the attention of a block that did not run, if it has a number of heads."""
    heads = first_stated(module, "num_heads", "num_attention_heads", "n_heads", "n_head")
    if not (isinstance(heads, int) and linears):
        return None
    head_dim = max(1, min(map(max, linears.values())) // heads)
    return AttentionCall(heads, heads, head_dim, head_dim, getattr(module, "is_causal", False))
