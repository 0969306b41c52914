"""A tower is a stack of layers that feeds the main one: a vision encoder, or T5's encoder."""

from dataclasses import dataclass
from typing import Literal

TowerInput = Literal["images", "source", "other"]
"""What a tower reads: images, an encoder-decoder's source, or something that no job has."""


@dataclass(frozen=True, kw_only=True)
class Tower:
    """What the layers of one tower share. They all lie on the first pipeline stage."""

    name: str
    reads: TowerInput
    hidden: int
    patches_per_token: float = 1
    """The patches of an image that become one token of the main stack."""
    fixed_len: int | None = None
    """The length of its input, if the model allows only one, as Whisper does."""

    tokens: int = 0
    """The tokens or patches that the job gives it for each sequence. With none it never runs."""
    frozen: bool = False

    @property
    def is_trained(self) -> bool:
        """Whether its weights, or their adapters, get gradients."""
        return self.tokens > 0 and not self.frozen
