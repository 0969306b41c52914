"""Choose what to run: the main stack at two lengths, and each vision tower on one image."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from autotune.schema.profile import ModelKind

from ..internals.dispatch import tree_leaves
from .inputs import Inputs, image_inputs, in_dtype, latent_inputs, pixels, source_inputs, token_ids
from .layers import FoundTower
from .recognition import first_stated
from .runs import BF16, MODES, Forward, Mode, ModelRun, run_model

Kinds = Mapping[nn.Module, Hashable]

# This length and twice that tell what grows with the sequence. Both fill whole chunks of a scan.
SHORTER_LEN = 256
# A single row would hide the copies that a reshape makes.
ROWS = 2
# A block with more operators than this has a loop, within a chunk or over all its tokens.
MOST_OPERATORS = 256
CHUNK_LEN = 64
FEW_TOKENS = 16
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
            setattr(text_config, key, max(getattr(text_config, key), 4 * SHORTER_LEN))
    sample = partial(_text_sample, model, kind, kinds, vocab)
    positions = first_stated(text_config, "max_position_embeddings", "max_target_positions")
    shorter = _shorter_sample(sample, _length_within(positions))
    assert shorter.seq_len is not None
    longer = sample(2 * shorter.seq_len, [BF16])
    other_modes = [mode for mode in MODES if mode != BF16]
    shorter.runs.update(sample(shorter.seq_len, other_modes).runs)
    if _outgrows(longer.runs[BF16], shorter.runs[BF16]):
        longer.runs.update(sample(2 * shorter.seq_len, other_modes).runs)
    return [shorter, longer]


def image_sample(model: Any, tower: FoundTower, kinds: Kinds) -> tuple[Sample, int | None]:
    """Return a vision tower's runs on one image, and the tokens that the main stack gets of it.

    Those are None if only the tower ran, without the projector behind it.
    """
    config = getattr(tower.module, "config", None) or model.config.vision_config
    encoders = (getattr(owner, "get_image_features", None) for owner in (model.base_model, model))
    encode = next(filter(None, encoders), None)
    errors = []
    for function in filter(None, (encode, tower.module.forward)):
        for inputs in image_inputs(function, config):
            try:
                runs = _runs(model, kinds, partial(_call, function, inputs), vocab=0)
            except Exception as error:  # The next form may be the right one.
                errors.append(error)
                continue
            tokens = _feature_tokens(runs[BF16].result) if function is encode else None
            return Sample(runs, 1, None), tokens
    raise errors[0]


def _shorter_sample(sample: Callable[[int, list[Mode]], Sample], seq_len: int) -> Sample:
    """Return the run in BF16 at this length, or at a shorter one if a Python loop makes it slow."""
    one_chunk = sample(min(seq_len, CHUNK_LEN), [BF16])
    if _operators(one_chunk) <= MOST_OPERATORS:
        return sample(seq_len, [BF16])
    few_tokens = sample(min(seq_len, FEW_TOKENS), [BF16])
    loops_over_tokens = 2 * _operators(few_tokens) < _operators(one_chunk)
    return few_tokens if loops_over_tokens else one_chunk


def _length_within(positions: Any) -> int:
    # RoBERTa's first two positions are for padding.
    if isinstance(positions, int) and 0 < positions < 2 * SHORTER_LEN + 2:
        return max(1, positions // 4)
    return SHORTER_LEN


def _operators(sample: Sample) -> int:
    """Return the most operators that one block ran in its forward pass."""
    layers = sample.runs[BF16].layers.values()
    return max(reading.operators for layer in layers for reading in layer.readings.values())


def _outgrows(longer: ModelRun, shorter: ModelRun) -> bool:
    """Return whether some block's memory grows faster than the tokens do."""
    for kind, run in shorter.layers.items():
        for path, reading in run.readings.items():
            later = longer.layers[kind].readings[path]
            if later.peak_bytes > LINEAR_WITHIN * 2 * reading.peak_bytes:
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


def _float_tensors(values: Any) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _float_elements(inputs: Inputs) -> int:
    return sum(tensor.numel() for tensor in _float_tensors(inputs))


def _feature_tokens(result: Any) -> int:
    features = first_stated(result, "pooler_output", "last_hidden_state", default=result)
    return sum(tensor.numel() // tensor.shape[-1] for tensor in _float_tensors(features))
