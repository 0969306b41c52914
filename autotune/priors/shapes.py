"""Other shapes with about as many parameters as a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.priors.sizing import ALIGNED, FAST_HEAD_SIZES, other_heads, round_up
from autotune.schema.errors import BadInput
from autotune.schema.model import Model

PARAMETER_TOLERANCE = 0.03
# As a share of the hidden size. Further out, depth against width begins to matter to the loss.
WIDTH_RANGE = (0.85, 1.25)
MOST_WIDTHS = 8
SHAPE_FIELDS = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab"),
    *("experts", "experts_per_token", "expert_ffn_hidden"),
)


def similar_shapes(model: Model) -> list[Model]:
    """Return each kind of change alone, and together with a padded vocabulary and other heads."""
    with_other_heads = filter(None, (_changed(model, **heads) for heads in other_heads(model)))
    shapes: list[Model] = []
    for base in [model, *with_other_heads]:
        padded = replace(base, vocab=round_up(model.vocab, 2 * ALIGNED))
        shapes += [base, padded, *_aligned_mlps(padded, model), *_wider_experts(padded)]
        if base.head_dim in FAST_HEAD_SIZES or base is model:
            shapes += _other_widths(padded, model)
    return [
        shape
        for shape in dict.fromkeys(shapes)
        if shape != model and abs(shape.parameters / model.parameters - 1) <= PARAMETER_TOLERANCE
    ]


def _mlp_field(model: Model) -> str:
    return "expert_ffn_hidden" if model.experts else "ffn_hidden"


def _changed(model: Model, **sizes: Any) -> Model | None:
    """Return the model with these sizes, or None if they make no valid model."""
    try:
        return replace(model, **sizes)
    except BadInput:
        return None


def _size_to_match(shape: Model, field: str, original: Model) -> float | None:
    """Return the value of a size at which the shape has as many parameters as the original."""
    size: int = getattr(shape, field)
    larger = _changed(shape, **{field: size + 1})
    if larger is None or larger.parameters == shape.parameters:  # or no block has that size
        return None
    return size + (original.parameters - shape.parameters) / (larger.parameters - shape.parameters)


def _aligned_mlps(shape: Model, original: Model) -> Iterator[Model]:
    """Yield the shape with the aligned MLP widths that come nearest to the original's size."""
    field = _mlp_field(shape)
    width = _size_to_match(shape, field, original)
    if width is None:
        return
    for multiple in (ALIGNED, 4 * ALIGNED, 16 * ALIGNED):
        aligned = _changed(shape, **{field: round(width / multiple) * multiple})
        if aligned:
            yield aligned


def _wider_experts(shape: Model) -> list[Model]:
    """Return the shape with half as many experts, twice as wide. Its active size is the same."""
    if not shape.experts or shape.experts % 2 or shape.experts_per_token % 2:
        return []
    halved = _changed(
        shape,
        experts=shape.experts // 2,
        experts_per_token=shape.experts_per_token // 2,
        expert_ffn_hidden=2 * shape.expert_ffn_hidden,
    )
    return [halved] if halved else []


def _other_widths(shape: Model, original: Model) -> Iterator[Model]:
    """Yield shapes that are wider and shallower, or narrower and deeper."""
    if shape.layer_pattern:  # the pattern fixes the depth
        return
    narrowest, widest = (share * shape.hidden for share in WIDTH_RANGE)
    step = ALIGNED
    while (widest - narrowest) / step > MOST_WIDTHS:
        step *= 2
    for hidden in range(round_up(narrowest, step), int(widest) + 1, step):
        scaled = _with_hidden(shape, hidden)
        if scaled is None:
            continue
        layers = _size_to_match(scaled, "layers", original)
        resized = None if layers is None else _changed(scaled, layers=round(layers))
        if resized:
            yield from _aligned_mlps(resized, original)


def _with_hidden(shape: Model, hidden: int) -> Model | None:
    """Return the shape at another hidden size, with its heads and its MLP in proportion."""
    heads, left_over = divmod(shape.heads * hidden, shape.hidden)
    if hidden == shape.hidden or left_over:
        return None
    kv_heads = heads if shape.kv_heads == shape.heads else shape.kv_heads
    field = _mlp_field(shape)
    mlp = {field: round(getattr(shape, field) * (hidden / shape.hidden))}
    return _changed(shape, hidden=hidden, heads=heads, kv_heads=kv_heads, **mlp)
