"""Make up the images that fill `job.image_tokens` of each sequence."""

import inspect
import math
from typing import Any

import torch

from autotune.schema.errors import BadInput
from autotune.schema.run import Run

from ..data import PADDING
from ..internals.dispatch import tree_leaves
from ..profiling.fakes import fake_weights
from ..profiling.inputs import Inputs, image_inputs
from .model import empty_model

TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")


class Images:
    """These are the images of one row, and the tokens that hold their places in it."""

    def __init__(self, run: Run) -> None:
        self._tokens = run.problem.job.image_tokens
        model = empty_model(run)
        self._token_id = model.config.image_token_id
        arguments = inspect.signature(model.forward).parameters
        self._type_key = next((key for key in TOKEN_TYPE_KEYS if key in arguments), None)
        image, tokens = _one_image(model)
        if grid_key := next((key for key in image if key.endswith("grid_thw")), None):
            image, tokens = _resized(image, grid_key, tokens, self._tokens), self._tokens
        if self._tokens % tokens:
            raise BadInput(
                f"job.image_tokens={self._tokens} must be a multiple of {tokens} in a trial, "
                f"since {type(model).__name__} makes so many tokens of each image."
            )
        self._image, self._count = image, self._tokens // tokens

    def inputs(self, rows: int) -> Inputs:
        """Return the images of so many rows."""
        return {name: torch.cat([one] * rows * self._count) for name, one in self._image.items()}

    def placed_in(self, batch: Inputs) -> Inputs:
        """Return a micro-batch of text with the images' tokens at the start of each row."""
        tokens_BS = batch["input_ids"]
        is_image_BS = (torch.arange(tokens_BS.shape[1]) < self._tokens).expand_as(tokens_BS)
        text_BS = tokens_BS.masked_fill(tokens_BS == self._token_id, self._token_id - 1)
        placed = batch | {
            "input_ids": text_BS.masked_fill(is_image_BS, self._token_id),
            "labels": batch["labels"].masked_fill(is_image_BS, PADDING),
        }
        if self._type_key:
            placed[self._type_key] = is_image_BS.long()
        return placed


def _one_image(model: Any) -> tuple[Inputs, int]:
    """Return one image in a form that the model takes, and how many tokens it makes of it."""
    encode = model.base_model.get_image_features
    refusal: Exception | None = None
    for image in image_inputs(encode, model.config.vision_config):
        try:
            with fake_weights(model, torch.float32, trained=False):
                features = encode(**image, return_dict=True).pooler_output
        except Exception as error:  # The next form may be the right one.
            refusal = error
            continue
        elements = sum(leaf.numel() for leaf in tree_leaves(features))
        return image, elements // model.config.get_text_config().hidden_size
    raise BadInput(
        f"Trials cannot make up images for {type(model).__name__} ({refusal}). Set "
        "job.image_tokens=0, or tune your own command with `autotune sweep -- COMMAND`."
    )


def _resized(image: Inputs, grid_key: str, tokens: int, wanted: int) -> Inputs:
    """Return an image of any size, which makes so many `tokens`, resized to make `wanted`."""
    merged_side = math.isqrt(int(image[grid_key].prod()) // tokens)  # the patches along a token
    height = max(side for side in range(1, math.isqrt(wanted) + 1) if wanted % side == 0)
    grid = torch.tensor([[1, height * merged_side, wanted // height * merged_side]])
    patches = int(grid.prod())
    return {
        name: grid if name == grid_key else value.new_zeros(patches, *value.shape[1:])
        for name, value in image.items()
    }
