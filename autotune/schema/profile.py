"""A profile is what transformers' own code showed of a model. `model.profile` holds it as JSON.

Sweeps store it, so every key here is released. A new key needs a default for older profiles.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from autotune.workload.towers import TowerInput

if TYPE_CHECKING:
    from autotune.schema.model import Model

NOT_SIZES = {"name", "approximate", "architecture", "profile", "trust_remote_code"}
"""The `model` keys that say what a model is called and where it came from."""
RESIZABLE = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab"),
    *("experts", "experts_per_token", "expert_ffn_hidden", "learned_positions"),
)
"""The `model` keys that can be written into any config.json."""
ModelKind = Literal["decoder", "encoder", "encoder_decoder", "vision", "diffusion"]
Modes = tuple[float, float, float, float, float, float]
"""A figure in fp32, in BF16 and under autocast, and then the same with frozen weights."""


class FormulaRecord(TypedDict):
    """This is a block that was recognised, in the words of the flat `model.*` keys."""

    letter: str
    keys: dict[str, Any]
    window: int | None
    has_gpu_kernel: bool
    """On a GPU, a fused kernel replaces the code that was profiled."""


class AttentionRecord(TypedDict):
    """This is a block's use of fused attention. `AttentionCall` describes the keys."""

    heads: int
    kv_heads: int
    qk_head_dim: int
    v_head_dim: int
    causal: bool
    masked: bool
    learned_bias: bool
    dropout: bool
    queries: float
    keys: int | None
    window: int | None


class FiguresRecord(TypedDict):
    """Each of a block's figures is a fixed part, and a part for each token of the sequence."""

    saved_bytes: tuple[Modes, Modes]
    transient_bytes: tuple[Modes, Modes]
    weight_flops: tuple[float, float]
    mixing_flops: tuple[float, float]
    moved_bytes: tuple[float, float]
    operators: tuple[float, float]
    attention: list[AttentionRecord]
    new_inputs: list[str]
    """The linear layers whose input nothing saves until they have an adapter."""


class BlockRecord(TypedDict):
    """This is one module of a layer, or with an empty path all that the layer does beside those."""

    name: str
    path: str
    parameters: int
    linears: dict[str, tuple[int, int]]
    """The inputs and the outputs of each linear layer, by its path in the layer."""
    formula: FormulaRecord | None
    figures: FiguresRecord


class LayerRecord(TypedDict):
    """This is one kind of layer."""

    blocks: list[BlockRecord]
    input_bytes: Modes | None
    """The size of a token's input. It is None if the layer did not run, and so is assumed."""
    cast_parameters: int | None
    """Those of its parameters that autocast copies to 16 bits, if it ran."""


class TowerRecord(TypedDict):
    """This is a tower. `Tower` describes the keys."""

    name: str
    reads: TowerInput
    hidden: int
    patches_per_token: float
    fixed_len: int | None
    layers: list[int]
    other_parameters: int


class HeadRecord(TypedDict):
    """This is the matrix that makes the logits, and all else that runs outside the layers."""

    vocab: int
    width: int
    tied: bool
    saved_bytes: Modes | None
    input_bytes: Modes | None
    """The part of those that feeds the layers, such as the batch, and so outlasts them."""
    bytes_per_logit: Modes | None


class ClassifierRecord(TypedDict):
    """This is the model with a head of labels, each of which has a row and perhaps a bias."""

    other_parameters: int
    width: int
    has_bias: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    """One model, as the library that builds it showed it."""

    library: str
    """The library and its release."""
    config: dict[str, Any]
    """The config.json that builds it."""
    architecture: str
    """The name of its class."""
    remote_source: str | None
    """The folder or hub id that has its code, if the library does not."""
    kind: ModelKind
    keys: dict[str, Any]
    """The flat `model.*` keys that were read from it."""
    parameters: int
    seq_len: int | None
    """The patches of one image, for a model whose sequences are images."""
    embedding_elements: int
    head: HeadRecord
    layer_kinds: list[LayerRecord]
    layers: list[int]
    """The place of each layer's kind in `layer_kinds`."""
    towers: list[TowerRecord]
    failure: str
    """Why some layers could not be run on fake tensors, if any could not."""
    classifier: ClassifierRecord | None = None
    """The model as a classifier, if its type has one."""
    can_checkpoint: bool = True
    """Whether its class has activation checkpointing."""
    is_resized: bool = False
    """Whether `config` has sizes that the user's config.json does not."""

    @property
    def blocks(self) -> list[BlockRecord]:
        """The blocks of every kind of layer."""
        return [block for layer in self.layer_kinds for block in layer["blocks"]]

    def changed_keys(self, kind: type["Model"], values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of a model's settings that are no longer as they were read."""
        defaults = {field.name: field.default for field in fields(kind)}
        read = {name: self.keys.get(name, defaults[name]) for name in defaults.keys() - NOT_SIZES}
        return {
            name: values[name] for name in values if name in read and values[name] != read[name]
        }

    def to_json(self) -> str:
        """Return the text that `model.profile` holds."""
        # OmegaConf would take a dollar sign for the start of an interpolation.
        return json.dumps(vars(self), separators=(",", ":")).replace("$", "\\u0024")


@lru_cache(maxsize=64)
def parse_profile(text: str) -> Profile:
    """Return the profile that `model.profile` holds."""
    return Profile(**json.loads(text))
