"""One way to run a job."""

from dataclasses import dataclass, fields
from typing import Literal

Precision = Literal["fp32", "bf16"]
Recompute = Literal["none", "selective", "full"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the plainest choices."""

    micro_batch: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    zero: int = 0  # what data-parallel ranks shard: 1 optimizer state, 2 gradients too, 3 gathered weights too
    recompute: Recompute = "none"
    precision: Precision = "fp32"

    @property
    def label(self) -> str:
        """A short name, such as "mb4 zero3 recompute-full bf16". Techniques that are off are left out."""
        words = [f"mb{self.micro_batch}"]
        if self.tp > 1:
            words.append(f"tp{self.tp}{'+sp' if self.sequence_parallel else ''}")
        if self.zero:
            words.append(f"zero{self.zero}")
        if self.recompute != "none":
            words.append(f"recompute-{self.recompute}")
        return " ".join([*words, self.precision])


RECIPE_FIELDS = tuple(field.name for field in fields(Recipe))

Choice = int | bool | str
Axes = dict[str, tuple[Choice, ...] | None]
"""The values to search for each recipe field. None means every legal value."""
