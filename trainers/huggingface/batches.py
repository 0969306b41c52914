"""Collate rows into the micro-batch that a kind of model takes for its task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from autotune.schema.run import Run

from ..data import PADDING
from ..profiling.inputs import Inputs, in_dtype, latent_inputs, pixels, source_inputs
from .images import Images
from .rows import Row

MASKED_EVERY = 7  # tokens, which is about BERT's 15%
MASK_TOKEN = 1
NOISY_INPUTS = ("pixel_values", "input_features", "hidden_states", "encoder_hidden_states")


class Collator:
    """This is the Trainer's data collator. Make it before the model is wrapped."""

    def __init__(self, run: Run, model: Any) -> None:
        self._job = run.problem.job
        self._kind = run.problem.model.kind
        self._vocab = run.problem.model.vocab
        self._model = model
        self._dtype = model.dtype
        self._images = Images(run) if self._job.image_tokens else None
        self._made_up: dict[int, Inputs] = {}

    def __call__(self, rows: Sequence[Row]) -> Inputs:
        """Return the micro-batch of these rows."""
        batch = dict(self._made_up_inputs(len(rows)))
        if self._kind in ("decoder", "encoder"):
            batch |= self._text(rows)
        if self._job.task == "classify":
            batch["labels"] = self._classes(rows)
        elif self._kind == "encoder_decoder":
            batch["labels"] = _padded(rows, PADDING)
            batch["decoder_input_ids"] = _padded(rows, 0).roll(1, dims=1)
        return batch

    def _text(self, rows: Sequence[Row]) -> Inputs:
        tokens_BS, labels_BS = _padded(rows, 0), _padded(rows, PADDING)
        batch = {"input_ids": tokens_BS, "labels": labels_BS}
        if self._job.packing:
            batch["position_ids"] = torch.stack(list(map(_positions, rows)))
        else:
            batch["attention_mask"] = (labels_BS != PADDING).long()
        if self._job.task == "mlm":
            is_masked_S = torch.arange(tokens_BS.shape[1]) % MASKED_EVERY == 0
            batch["input_ids"] = tokens_BS.masked_fill(is_masked_S, MASK_TOKEN)
            batch["labels"] = labels_BS.masked_fill(~is_masked_S, PADDING)
        return self._images.placed_in(batch) if self._images else batch

    def _classes(self, rows: Sequence[Row]) -> Tensor:
        count = self._model.config.num_labels
        classes = torch.stack([row.tokens_S[0] for row in rows]) % max(2, count)
        return classes if count > 1 else classes.to(self._dtype)  # one label means regression

    def _made_up_inputs(self, rows: int) -> Inputs:
        """Return the inputs that do not come from the text. All rows have the same ones."""
        if rows not in self._made_up:
            inputs = self._shaped_inputs(rows)
            generator = torch.Generator().manual_seed(self._job.seed)
            for name, value in inputs.items():
                if name in NOISY_INPUTS:  # A norm of zeros would have a huge gradient.
                    inputs[name] = value + torch.rand(value.shape[-1], generator=generator)
            self._made_up[rows] = in_dtype(inputs, self._dtype)
        return self._made_up[rows]

    def _shaped_inputs(self, rows: int) -> Inputs:
        if self._kind == "diffusion":
            return latent_inputs(self._model, rows)
        if self._kind == "vision":
            return {"pixel_values": pixels(self._model.config, rows)}
        if self._kind == "encoder_decoder":
            source_len = self._job.source_len or self._job.seq_len
            inputs = source_inputs(self._model, rows, source_len, self._vocab)
            if self._job.task == "classify":  # The head reads the state at the end of the text.
                inputs["input_ids"][:, -1] = self._model.config.eos_token_id
            return inputs
        return self._images.inputs(rows) if self._images else {}


def _padded(rows: Sequence[Row], value: int) -> Tensor:
    return pad_sequence([row.tokens_S for row in rows], batch_first=True, padding_value=value)


def _positions(row: Row) -> Tensor:
    """Return each token's position in its own sequence, by which transformers tells them apart."""
    return torch.cat([torch.arange(length) for length in row.documents])
