"""Make up a model's inputs. Their shapes are right, and their values mean nothing."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]

FREE_IMAGE_SIDE = 24  # patches, for a tower that takes images of any size
PACKED_LATENT_SIDE = 64  # patches, which is Flux's 1024 x 1024 pixels
PROMPT_LEN = 512
PROMPT_WIDTH_KEYS = (
    "joint_attention_dim",
    "caption_channels",
    "text_dim",
    "text_embed_dim",
    "cross_attention_dim",
)


def token_ids(rows: int, seq_len: int, vocab: int) -> Tensor:
    """Return rows of an ordinary token. The special ones lie at either end of a vocabulary."""
    return torch.full((rows, seq_len), vocab // 3)


def source_inputs(model: Any, rows: int, seq_len: int, vocab: int) -> Inputs:
    """Return what an encoder-decoder's encoder reads: text, sound or an image."""
    config = model.config
    if model.main_input_name == "input_features":
        frames = 2 * config.max_source_positions  # a convolution halves them
        return {"input_features": torch.zeros(rows, config.num_mel_bins, frames)}
    if model.main_input_name == "pixel_values":
        return {"pixel_values": pixels(model.get_encoder().config, rows)}
    return {"input_ids": token_ids(rows, seq_len, vocab)}


def pixels(config: Any, rows: int) -> Tensor:
    """Return whole images, of the size that a vision config states."""
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return torch.zeros(rows, getattr(config, "num_channels", 3), height, width)


def image_inputs(function: Any, config: Any) -> Iterator[Inputs]:
    """Yield one image in each of the forms that this function of a vision tower might take."""
    names = list(inspect.signature(function).parameters)
    side = FREE_IMAGE_SIDE
    patch_size = getattr(config, "patch_size", None) or 16
    patch = (3, patch_size, patch_size) if isinstance(patch_size, int) else (3, *patch_size[-2:])
    rest = [name for name in names[1:] if name != "kwargs"]

    if grid := next((name for name in rest if name.endswith("grid_thw")), None):
        frames = getattr(config, "temporal_patch_size", 1)
        for shape in ((frames * math.prod(patch),), patch):
            flat = torch.zeros(side * side, *shape)
            yield {names[0]: flat, grid: torch.tensor([[1, side, side]])}
        return
    patches = torch.zeros(1, side * side, math.prod(patch))
    if positions := next((name for name in rest if name.endswith("position_ids")), None):
        coordinates = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        yield {names[0]: patches, positions: coordinates[None]}
    if "spatial_shapes" in rest:
        mask = torch.ones(1, side * side, dtype=torch.long)
        shapes = torch.tensor([[side, side]])
        yield {names[0]: patches, "spatial_shapes": shapes, "pixel_attention_mask": mask}
    image = pixels(config, rows=1)
    sizes = {"image_sizes": torch.tensor([image.shape[-2:]])} if "image_sizes" in rest else {}
    yield {names[0]: image, **sizes}
    if sizes:  # LLaVA takes them only if its tower is Pixtral's.
        yield {names[0]: image}
    yield {names[0]: image[None] + 1, **sizes}  # Where a row has several, a black one is padding.


def latent_inputs(model: Any, rows: int) -> Inputs:
    """Return a diffusion transformer's noisy latents, with what it is conditioned on."""
    config, names = model.config, inspect.signature(model.forward).parameters
    side = PACKED_LATENT_SIDE
    if "img_ids" in names or "img_shapes" in names:
        latents = torch.zeros(rows, side * side, config.in_channels)
    else:
        size = config.get("sample_size") or side
        frames = (1,) if type(model).__name__.endswith("3DModel") else ()
        latents = torch.zeros(rows, config.in_channels, *frames, size, size)
    prompt_width = next((config[key] for key in PROMPT_WIDTH_KEYS if config.get(key)), 1)
    axes = len(config.get("axes_dims_rope") or ())
    inputs: Inputs = {
        "hidden_states": latents,
        "timestep": torch.ones(rows),
        "class_labels": torch.zeros(rows, dtype=torch.long),
        "encoder_hidden_states": torch.zeros(rows, PROMPT_LEN, prompt_width),
        "pooled_projections": torch.zeros(rows, config.get("pooled_projection_dim") or 1),
        "img_ids": torch.zeros(side * side, axes),
        "txt_ids": torch.zeros(PROMPT_LEN, axes),
        "img_shapes": [(1, side, side)] * rows,
        "added_cond_kwargs": {
            "resolution": torch.ones(rows, 2),
            "aspect_ratio": torch.ones(rows, 1),
        },
    }
    if config.get("guidance_embeds"):
        inputs["guidance"] = torch.ones(rows)
    return {name: value for name, value in inputs.items() if name in names}


def in_dtype(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    """Return the inputs with their floating-point tensors in this dtype."""

    def cast(value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(dtype) if is_float else value

    return {name: cast(value) for name, value in inputs.items()}
