"""One way to run a job."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from autotune.schema.errors import BadInput, require_positive

Precision = Literal["fp32", "bf16", "fp16", "fp8", "mxfp8", "mxfp4", "nvfp4"]
Scaling = Literal["tensorwise", "rowwise", "blockwise", "floor"]
Recompute = Literal["none", "attention", "mlp", "selective", "full"]
Schedule = Literal["1f1b", "interleaved", "gpipe", "zero_bubble"]
AttentionKernel = Literal["flash", "flash1", "math"]
Optimizer = Literal["adamw", "adamw8bit", "galore", "galore8bit", "muon"]
OffloadPart = Literal["activations", "optimizer", "parameters", "disk"]

LOW_PRECISIONS: tuple[Precision, ...] = ("fp8", "mxfp8", "mxfp4", "nvfp4")
FP8_SCALINGS: tuple[Scaling, ...] = ("tensorwise", "rowwise", "blockwise")
MATRIX_OPTIMIZERS: tuple[Optimizer, ...] = ("galore", "galore8bit", "muon")  # they step whole matrices
CPU_PIECE_8_BIT = 2**15  # values that the built-in trainer's 8-bit AdamW steps at a time on a CPU

Choice = int | float | bool | str | None
Axes = dict[str, tuple[Choice, ...] | None]
"""The values to search for each recipe field. None means all that are worth it, and () the framework's usual one."""
Extra = tuple[tuple[str, Choice], ...]
"""Switches of the user's own script, as names and values. No rule and no price reads them."""
EXTRA_PREFIX = "extra."


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the plainest choices. What is legal for a field depends only on the fields above it."""

    tp: int = 1
    cp: int = 1
    pp: int = 1
    micro_batch: int = 1
    vpp: int = 1  # chunks of layers on each pipeline stage
    pp_schedule: Schedule = "1f1b"
    ep: int = 1  # folded onto the devices of tp, cp and dp
    sequence_parallel: bool = False
    tp_overlap: bool = False
    offload: str = "none"  # or OffloadParts joined by +
    zero: int = 0  # what data-parallel ranks shard: 1 optimizer state, 2 gradients too, 3 gathered weights too
    shard_group: int | None = None  # ranks that share one copy of that; None means all of dp x cp
    secondary_shard_group: int | None = None  # ranks that share a second copy of the weights, for backward
    attention_kernel: AttentionKernel = "flash"
    recompute: Recompute = "none"
    recompute_share: float = 1.0  # of the layers
    fused_norm: bool = True
    fused_loss: bool = False
    optimizer: Optimizer = "adamw"
    optimizer_in_backward: bool = False
    precision: Precision = "fp32"
    scaling: Scaling | None = None  # of fp8. An MX format rounds its scales up, unless this is floor
    bf16_last_layers: int = 0  # that a precision under 16 bits leaves alone
    master_weights: bool = True
    grad_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    token_rounding: bool = False  # each expert gets whole tiles of tokens, as in SonicMoE
    extra: Extra = ()

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Recipe":
        """The reverse of `values`."""
        own = {name: value for name, value in values.items() if not name.startswith(EXTRA_PREFIX)}
        extra = ((name.removeprefix(EXTRA_PREFIX), value) for name, value in values.items() if name not in own)
        return cls(**own, extra=tuple(sorted(extra)))

    def __post_init__(self) -> None:
        require_positive("recipe", **{name: getattr(self, name) for name in SIZE_FIELDS})
        if self.bf16_last_layers < 0:
            raise BadInput(f"recipe.bf16_last_layers={self.bf16_last_layers} must not be negative.")
        if self.recompute_share > 1:
            raise BadInput(f"recipe.recompute_share={self.recompute_share} must be at most 1.")

    @property
    def values(self) -> dict[str, Choice]:
        """Each field, and each switch as `extra.NAME`."""
        return {name: getattr(self, name) for name in RECIPE_FIELDS} | {
            EXTRA_PREFIX + name: value for name, value in self.extra
        }

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RECIPE_FIELDS} | (
            {"extra": dict(self.extra)} if self.extra else {}
        )

    @property
    def label(self) -> str:
        return self.label_beside(PLAIN)

    def label_beside(self, usual: "Recipe") -> str:
        """A short name, such as "mb4 zero3 recompute-full bf16". Techniques that are off or usual are left out."""
        words = {
            f"mb{self.micro_batch}": True,
            f"tp{self.tp}{'+sp' * self.sequence_parallel}{'+overlap' * self.tp_overlap}": self.tp > 1,
            f"cp{self.cp}": self.cp > 1,
            f"pp{self.pp}" + f"x{self.vpp}" * (self.vpp > 1): self.pp > 1,
            self.pp_schedule: self.pp_schedule in ("gpipe", "zero_bubble"),
            f"ep{self.ep}": self.ep > 1,
            "token-rounding": self.token_rounding,
            f"zero{self.zero}" + f"/{self.shard_group}" * bool(self.shard_group): self.zero > 0,
            f"hpz{self.secondary_shard_group}": bool(self.secondary_shard_group),
            f"recompute-{self.recompute}" + f"-{self.recompute_share:.0%}" * (self.recompute_share < 1): (
                self.recompute != "none"
            ),
            f"offload-{self.offload}": self.offload != "none",
            f"{self.attention_kernel}-attention": self.attention_kernel != usual.attention_kernel,
            f"{'un' * (not self.fused_norm)}fused-norm": self.fused_norm != usual.fused_norm,
            f"{'un' * (not self.fused_loss)}fused-loss": self.fused_loss != usual.fused_loss,
            self.optimizer: self.optimizer != "adamw",
            "step-in-backward": self.optimizer_in_backward,
            "no-master": not self.master_weights,
            f"{self.grad_dtype}-grads": self.master_weights
            and (self.grad_dtype == "fp32") != (usual.grad_dtype == "fp32"),
            "compile": self.compile,
            self.format_name: True,
            f"last{self.bf16_last_layers}-bf16": self.bf16_last_layers > 0,
            **{f"{name}={as_typed(value)}": True for name, value in self.extra},
        }
        return " ".join(word for word, shown in words.items() if shown)

    @property
    def format_name(self) -> str:
        return self.precision + f"-{self.scaling}" * bool(self.scaling)

    @property
    def steps_on_host(self) -> bool:
        return "optimizer" in offloaded(self.offload)

    @property
    def lossy_choices(self) -> list[str]:
        """Those that change what is learned."""
        lossy = {
            "precision": self.precision in LOW_PRECISIONS,
            "optimizer": self.optimizer != "adamw",
            "master_weights": not self.master_weights,
            "token_rounding": self.token_rounding,
        }
        return [f"{field}={as_typed(getattr(self, field))}" for field, chosen in lossy.items() if chosen]

    def changes_from(self, other: "Recipe") -> dict[str, Choice]:
        theirs = other.values
        return {name: value for name, value in self.values.items() if value != theirs.get(name)}


RECIPE_FIELDS = tuple(field.name for field in fields(Recipe) if field.name != "extra")
SIZE_FIELDS = ("tp", "cp", "pp", "micro_batch", "vpp", "ep", "shard_group", "secondary_shard_group", "recompute_share")
PLAIN = Recipe()


def offloaded(offload: str) -> frozenset[str]:
    """What an `offload` value moves. Streamed parameters take their optimizer along, and `disk` alone takes both."""
    parts = set(offload.split("+")) - {"none"}
    if "disk" in parts and "optimizer" not in parts:
        parts.add("parameters")
    return frozenset(parts | {"optimizer"} if "parameters" in parts else parts)


def normal_offload(offload: str) -> str:
    """The one spelling of an `offload` value."""
    parts, known = offload.lower().replace(" ", "").split("+"), get_args(OffloadPart)
    if parts != ["none"] and not set(parts) <= set(known):
        raise BadInput(f"recipe.offload={offload} is not valid. Use none, or join any of {', '.join(known)} with +.")
    return "+".join(part for part in known if part in parts) or "none"


def as_typed(*values: Choice) -> str:
    words = {"None": "null", "True": "true", "False": "false"}
    return ",".join(value if isinstance(value, str) else words.get(str(value), str(value)) for value in values)


def in_order(values: set[Choice]) -> tuple[Choice, ...]:
    """One field's values, sorted, with null first."""
    return tuple(
        sorted(values, key=lambda value: (value is not None, isinstance(value, str), 0 if value is None else value))
    )
