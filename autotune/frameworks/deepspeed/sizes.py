"""DeepSpeed's buffer sizes are keys of the profile. They are read and written from one table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem


class Size(NamedTuple):
    """This is one size in the config's `zero_optimization`, in elements."""

    key: str
    default: int
    """DeepSpeed's own, for a config that lacks the key."""
    auto_share: float | None = None
    """The share of the hidden size squared that the Trainer puts in the place of "auto"."""


SIZES = {
    "deepspeed_reduce_bucket": Size("reduce_bucket_size", 5 * 10**8, auto_share=1.0),
    "deepspeed_prefetch_bucket": Size("stage3_prefetch_bucket_size", 5 * 10**7, auto_share=0.9),
    "deepspeed_max_live_parameters": Size("stage3_max_live_parameters", 10**9),
    "deepspeed_max_reuse_distance": Size("stage3_max_reuse_distance", 10**9),
    "deepspeed_sub_group": Size("sub_group_size", 10**9),
}
"""The sizes, by their keys in the `framework` section."""


def written_sizes(problem: Problem) -> dict[str, int]:
    """Return the profile's sizes under DeepSpeed's keys. A loop of one's own takes no "auto"."""
    sizes = {}
    for name, size in SIZES.items():
        elements = getattr(problem.framework, name)
        if elements is None:
            elements = int((size.auto_share or 0) * problem.model.hidden**2)
        sizes[size.key] = elements
    return sizes


def read_sizes(zero_section: Mapping[str, Any]) -> dict[str, int | None]:
    """Return the `framework` keys for a config's `zero_optimization`. "auto" becomes None."""
    sizes: dict[str, int | None] = {}
    for name, size in SIZES.items():
        written = zero_section.get(size.key, size.default)
        if written == "auto":
            sizes[name] = None if size.auto_share else size.default
            continue
        try:
            sizes[name] = int(float(written))  # Configs say 5e8, which YAML reads as text.
        except (TypeError, ValueError, OverflowError):
            raise BadInput(
                f"DeepSpeed's zero_optimization.{size.key} is {written!r}. "
                'It must be a number of elements, or "auto".'
            ) from None
    return sizes
