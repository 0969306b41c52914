"""Other shapes of a model's size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.priors.sizing import ALIGNED, FAST_HEAD_SIZES, other_heads, round_up
from autotune.schema.errors import BadInput
from autotune.schema.model import Model

PARAMETER_TOLERANCE = 0.03
WIDTH_RANGE = (
    0.85,
    1.25,
)  # of the hidden size: further out, depth against width begins to matter to the loss
MOST_WIDTHS = 8
SHAPE_FIELDS = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab"),
    *("experts", "experts_per_token", "expert_ffn_hidden"),
)


def similar_shapes(model: Model) -> list[Model]:
    """Each kind of change alone, and together with the padded vocabulary and the other heads."""
    shapes: list[Model] = []
    for headed in [
        model,
        *(shape for heads in other_heads(model) for shape in _with(model, **heads)),
    ]:
        padded = replace(headed, vocab=round_up(model.vocab, 2 * ALIGNED))
        shapes += [headed, padded, *_aligned_mlps(padded, model), *_wider_experts(padded)]
        if headed.head_dim in FAST_HEAD_SIZES or headed is model:
            shapes += _other_widths(padded, model)
    near = (
        shape
        for shape in shapes
        if abs(shape.parameters / model.parameters - 1) <= PARAMETER_TOLERANCE
    )
    return [shape for shape in dict.fromkeys(near) if shape != model]


def _mlp_field(model: Model) -> str:
    return "expert_ffn_hidden" if model.experts else "ffn_hidden"


def _with(model: Model, **sizes: Any) -> Iterator[Model]:
    """Nothing, if the sizes make no model."""
    try:
        yield replace(model, **sizes)
    except BadInput:
        return


def _aligned_mlps(shape: Model, original: Model) -> Iterator[Model]:
    """The aligned MLP widths that come nearest to the original's parameter count."""
    field = _mlp_field(shape)
    width = getattr(shape, field)
    for wider in _with(shape, **{field: width + 1}):
        exact = width + (original.parameters - shape.parameters) / (
            wider.parameters - shape.parameters
        )
        for multiple in (ALIGNED, 4 * ALIGNED, 16 * ALIGNED):
            yield from _with(shape, **{field: round(exact / multiple) * multiple})


def _wider_experts(shape: Model) -> Iterator[Model]:
    """Half as many, twice as wide, which keeps both the total and the active parameters."""
    if shape.experts and shape.experts % 2 == shape.experts_per_token % 2 == 0:
        halved = {"experts": shape.experts // 2, "experts_per_token": shape.experts_per_token // 2}
        yield from _with(shape, **halved, expert_ffn_hidden=2 * shape.expert_ffn_hidden)


def _other_widths(shape: Model, original: Model) -> Iterator[Model]:
    """Wider and shallower, or the reverse. Heads and the MLP keep their proportions to the hidden size."""
    low, high = (bound * shape.hidden for bound in WIDTH_RANGE)
    step = ALIGNED
    while (high - low) / step > MOST_WIDTHS:
        step *= 2
    for hidden in range(round_up(low, step), int(high) + 1, step):
        scale, field = hidden / shape.hidden, _mlp_field(shape)
        if scale == 1 or shape.heads * hidden % shape.hidden:
            continue
        heads = shape.heads * hidden // shape.hidden
        kv_heads = heads if shape.kv_heads == shape.heads else shape.kv_heads
        sizes = {
            "hidden": hidden,
            "heads": heads,
            "kv_heads": kv_heads,
            field: round(getattr(shape, field) * scale),
        }
        for scaled in _with(shape, **sizes):
            for deeper in _with(scaled, layers=scaled.layers + 1):
                more = (original.parameters - scaled.parameters) / (
                    deeper.parameters - scaled.parameters
                )
                for resized in _with(scaled, layers=scaled.layers + round(more)):
                    yield from _aligned_mlps(resized, original)
