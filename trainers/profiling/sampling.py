"""Choose what to run: the main stack at two lengths, and each vision tower on one image."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from autotune.schema.profile import ModelKind

from ..internals.dispatch import tree_leaves
from .inputs import Inputs, image_inputs, in_dtype, latent_inputs, pixels, source_inputs, token_ids
from .layers import FoundTower
from .runs import BF16, MODES, Forward, Mode, ModelRun, run_model

Kinds = Mapping[nn.Module, Hashable]

# Two lengths tell what grows with the sequence. Both fill whole chunks of a scan.
LENGTHS = (256, 512)
# A single row would hide the copies that a reshape makes.
ROWS = 2
# A block with more operators than this loops over its tokens, and so runs at a shorter length.
MOST_OPERATORS = 256
LENGTH_OF_LOOPS = 64
# Growth within this factor is taken to be the same in every mode, so BF16's run tells it.
LINEAR_WITHIN = 1.05
WINDOW_KEYS = ("sliding_window", "attention_chunk_size")


class Sample(NamedTuple):
    """A model's runs at one length. One of them is always in BF16."""

    runs: dict[Mode, ModelRun]
    rows: int
    seq_len: int | None
    """It is None where the model decides the length, as it does for an image."""
    batch_elements: int = 0
    """The floating-point elements of the batch, such as its pixels."""


def main_samples(model: Any, kind: ModelKind, kinds: Kinds, vocab: int) -> list[Sample]:
    """Return the runs of the main stack, and of an encoder-decoder's encoder."""
    model.train()
    if kind == "diffusion":
        inputs = latent_inputs(model, ROWS)
        runs = _runs(model, kinds, partial(_denoise, model, inputs), vocab)
        return [Sample(runs, ROWS, None, _float_elements(inputs))]
    if kind == "vision":
        inputs = {"pixel_values": pixels(model.config, ROWS), "labels": _class_labels(model)}
        runs = _runs(model, kinds, partial(_call, model, inputs), vocab)
        return [Sample(runs, ROWS, None, _float_elements(inputs))]

    text_config = model.config.get_text_config(decoder=True)
    text_config.use_cache = False
    # Otherwise only the longer run might have a window's mask. A formula adds it where it applies.
    for key in WINDOW_KEYS:
        if isinstance(vars(text_config).get(key), int):
            setattr(text_config, key, max(getattr(text_config, key), 2 * max(LENGTHS)))
    short, long = _lengths_within(getattr(text_config, "max_position_embeddings", None))
    sample = partial(_text_sample, model, kind, kinds, vocab)
    shorter = sample(min(short, LENGTH_OF_LOOPS), [BF16])
    if _operators(shorter.runs[BF16]) > MOST_OPERATORS:
        short = min(short, LENGTH_OF_LOOPS)
        long = 2 * short
    else:
        shorter = sample(short, [BF16])
    longer = sample(long, [BF16])
    other_modes = [mode for mode in MODES if mode != BF16]
    shorter.runs.update(sample(short, other_modes).runs)
    if _outgrows(longer.runs[BF16], shorter.runs[BF16], long / short):
        longer.runs.update(sample(long, other_modes).runs)
    return [shorter, longer]


def image_sample(model: Any, tower: FoundTower, kinds: Kinds) -> tuple[Sample, int | None]:
    """Return a vision tower's runs on one image, and the elements that the main stack gets of it.

    Those are None if only the tower ran, without the projector behind it.
    """
    config = getattr(tower.module, "config", None) or model.config.vision_config
    if encode := getattr(model.base_model, "get_image_features", None):
        for inputs in image_inputs(encode, config):
            with suppress(Exception):  # The next form may be the right one.
                runs = _runs(model, kinds, partial(_call, encode, inputs), vocab=0)
                features = getattr(runs[BF16].result, "pooler_output", runs[BF16].result)
                return Sample(runs, 1, None), _float_elements(features)
    *others, last = image_inputs(tower.module.forward, config)
    for inputs in others:
        with suppress(Exception):
            forward = partial(_call, tower.module, inputs)
            return Sample(_runs(model, kinds, forward, vocab=0), 1, None), None
    forward = partial(_call, tower.module, last)
    return Sample(_runs(model, kinds, forward, vocab=0), 1, None), None


def _lengths_within(positions: Any) -> tuple[int, int]:
    # RoBERTa's first two positions are for padding.
    if not isinstance(positions, int) or positions <= 0 or positions >= max(LENGTHS) + 2:
        return LENGTHS
    return max(1, positions // 4), max(2, positions // 2)


def _operators(run: ModelRun) -> int:
    """Return the most operators that one block ran in its forward pass."""
    readings = (reading for layer in run.layers.values() for reading in layer.readings.values())
    return max(reading.operators for reading in readings)


def _outgrows(longer: ModelRun, shorter: ModelRun, ratio: float) -> bool:
    """Return whether some block's memory grows faster than the tokens do."""
    for kind, run in shorter.layers.items():
        for path, reading in run.readings.items():
            later = longer.layers[kind].readings[path]
            if later.peak_bytes > LINEAR_WITHIN * ratio * reading.peak_bytes:
                return True
    return False


def _text_sample(
    model: Any, kind: ModelKind, kinds: Kinds, vocab: int, seq_len: int, modes: Sequence[Mode]
) -> Sample:
    text_vocab = getattr(model.config.get_text_config(decoder=True), "vocab_size", vocab)
    ids = token_ids(ROWS, seq_len, text_vocab)
    inputs: Inputs = {"input_ids": ids, "labels": ids}
    if type(model).__name__.endswith("ForSequenceClassification"):
        inputs["labels"] = _class_labels(model)
    elif kind == "encoder_decoder":
        source = source_inputs(model, ROWS, seq_len, text_vocab)
        inputs = {**source, "decoder_input_ids": ids, "labels": ids}
    try:
        runs = _runs(model, kinds, partial(_call, model, inputs), vocab, modes)
    except Exception:
        # Some models refuse text without an image. Their language model takes it.
        decoder = getattr(model.base_model, "language_model", None) or model.get_decoder()
        if decoder is model or kind != "decoder":
            raise
        runs = _runs(model, kinds, partial(_call, decoder, {"input_ids": ids}), vocab, modes)
    return Sample(runs, ROWS, seq_len)


def _runs(
    model: nn.Module, kinds: Kinds, forward: Forward, vocab: int, modes: Sequence[Mode] = MODES
) -> dict[Mode, ModelRun]:
    return {mode: run_model(model, kinds, forward, mode, vocab) for mode in modes}


def _call(function: Any, inputs: Inputs, dtype: torch.dtype) -> Any:
    return function(**in_dtype(inputs, dtype))


def _denoise(model: Any, inputs: Inputs, dtype: torch.dtype) -> SimpleNamespace:
    noise = _call(model, inputs, dtype)[0]
    return SimpleNamespace(loss=noise.float().square().mean())


def _class_labels(model: Any) -> torch.Tensor:
    return torch.zeros(ROWS, dtype=torch.long if model.config.num_labels > 1 else torch.float32)


def _float_elements(values: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
