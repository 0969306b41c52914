"""A recipe is one way to run a job. Each of its fields is declared once, here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from autotune.schema import recipe_labels as labels
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.offload import OffloadPart as OffloadPart
from autotune.schema.offload import normal_offload as normal_offload
from autotune.schema.offload import offloaded as offloaded
from autotune.schema.recipe_fields import Choice as Choice
from autotune.schema.recipe_fields import CostPart, Declaration, Label, recipe_field
from autotune.schema.stages import short_stages_text

Precision = Literal["fp32", "bf16", "fp16", "fp8", "mxfp8", "mxfp4", "nvfp4"]
Scaling = Literal["tensorwise", "rowwise", "blockwise", "floor"]
Recompute = Literal["none", "attention", "mlp", "selective", "full"]
Schedule = Literal["1f1b", "interleaved", "gpipe", "zero_bubble"]
AttentionKernel = Literal["flash", "flash1", "flash2", "flash3", "flash4", "cudnn", "flex", "math"]
Optimizer = Literal["adamw", "adamw8bit", "galore", "galore8bit", "muon"]
ShardingBackend = Literal["fsdp1", "fsdp2", "deepspeed"]
LossKernel = Literal["fp32", "bf16", "in_place", "chunked"]
ExpertKernel = Literal["grouped", "loop"]
Dispatcher = Literal["alltoall", "allgather", "deepep", "hybridep", "flex"]
StateDtype = Literal["fp32", "bf16", "fp16", "fp8"]

LOW_PRECISIONS: tuple[Precision, ...] = ("fp8", "mxfp8", "mxfp4", "nvfp4")
FP8_PRECISIONS: tuple[Precision, ...] = ("fp8", "mxfp8")
FP8_SCALINGS: tuple[Scaling, ...] = ("tensorwise", "rowwise", "blockwise")
# These leave `fused_loss` open. In place, an unfused loss works on an fp32 copy of the logits.
LOSS_KERNELS_EITHER_WAY: tuple[LossKernel | None, ...] = (None, "in_place")
# These step whole matrices.
MATRIX_OPTIMIZERS: tuple[Optimizer, ...] = ("galore", "galore8bit", "muon")
# The built-in trainer's 8-bit AdamW steps this many values at a time on a CPU.
CPU_PIECE_8_BIT = 2**15

Axes = dict[str, tuple[Choice, ...] | None]
"""The values to search for each recipe field.

None means all that are worth searching, and () means the framework's default.
"""
Extra = tuple[tuple[str, Choice], ...]
"""Switches of the user's own script, as names and values. No rule or estimate reads them."""
EXTRA_PREFIX = "extra."


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe is one way to run a job.

    The defaults are the simplest choices. What is legal for a field depends only on the fields
    above it.
    """

    technique: str | None = recipe_field(
        None, Label("{}", 210), may_always_be_off=True, changes_checkpoints=True
    )
    """A technique from a plug-in: the file NAME.py in `--config-dir`, or an entry point. Naming it
    runs its code."""

    tp: int = recipe_field(
        1,
        Label("tp{}", 20),
        positive=True,
        last_resort=4,
        saves_memory=True,
        changes_checkpoints=True,
    )
    """Tensor parallelism: the ranks that split each matrix."""

    cp: int = recipe_field(
        1,
        Label("cp{}", 30),
        positive=True,
        last_resort=2,
        saves_memory=True,
        changes_checkpoints=True,
    )
    """Context parallelism: the ranks that split each sequence."""

    pp: int = recipe_field(
        1,
        Label("pp{}", 40),
        positive=True,
        costs=("weights",),
        last_resort=3,
        saves_memory=True,
        changes_checkpoints=True,
    )
    """Pipeline parallelism: the stages that the layers are dealt out to."""

    stage_devices: str | None = recipe_field(
        None, Label(lambda text: f"on:{short_stages_text(text)}", 46), costs=("weights",)
    )
    """The pool of a mixed cluster that each stage runs on, such as `h100/a100/a100`. In a stage,
    `+` parts the pools of its replicas. Null fills the pools in their order."""

    micro_batch: int = recipe_field(
        1, Label("mb{}", 10, "always"), positive=True, last_resort=8, saves_memory=True
    )
    """The sequences that a rank runs at once. Gradient accumulation makes up the global batch.
    Like that, it counts pairs for `dpo` and `reward`. With `max`, a plan finds the largest that
    fits."""

    vpp: int = recipe_field(
        1, Label("x{}"), refines="pp", positive=True, costs=("weights",), changes_checkpoints=True
    )
    """Virtual pipeline stages: the chunks of layers on each stage."""

    pp_schedule: Schedule = recipe_field(
        "1f1b",
        Label({"gpipe": "gpipe", "zero_bubble": "zero_bubble"}, 50),
        costs=(),
    )
    """The order in which a pipeline runs its forward and backward passes."""

    stage_layers: str | None = recipe_field(
        None,
        Label(lambda text: f"layers:{short_stages_text(text)}", 44),
        may_always_be_off=True,
        costs=("weights",),
        changes_checkpoints=True,
    )
    """The layers of each stage, such as `3/4/4/2`, or of each of pp x vpp chunks in the model's
    order. Null is the framework's own split. Unless it is stated, a plan solves for it."""

    ep: int = recipe_field(
        1, Label("ep{}", 60), positive=True, saves_memory=True, changes_checkpoints=True
    )
    """Expert parallelism: the ranks that share out the experts, taken from tp, cp and dp."""

    expert_tp: int | None = recipe_field(
        None, Label("etp{}", 62), positive=True, changes_checkpoints=True
    )
    """The ranks that split each expert's matrices. Null means the part of tp that ep leaves."""

    expert_kernel: ExpertKernel = recipe_field(
        "grouped",
        Label("{}-experts", 64, "when_not_default"),
        costs=("layer",),
    )
    """One grouped matmul runs all the experts, or Python loops over them, as in Transformers 4."""

    moe_dispatcher: Dispatcher = recipe_field(
        "alltoall",
        Label("{}", 66, labels.differs_where("moe_dispatcher", labels.splits_experts)),
        costs=("layer",),
        settled_by_trial=True,
    )
    """How tokens reach their experts. `flex` is Megatron's name for either DeepEP or HybridEP."""

    sequence_parallel: bool = recipe_field(
        False, Label("+sp"), refines="tp", costs=("layer",), last_resort=5
    )
    """The tp ranks also split the sequence in the norms and the residual stream."""

    tp_overlap: bool = recipe_field(False, Label("+overlap"), refines="tp", costs=("layer",))
    """The collectives of tp run beside its matmuls."""

    sharding_backend: ShardingBackend | None = recipe_field(
        None,
        Label({name: name for name in get_args(ShardingBackend)}, 82, "when_not_default"),
        costs=("weights",),
        changes_checkpoints=True,
    )
    """The library that shards. Null means the framework's own, which is `framework.sharding`."""

    offload: str = recipe_field(
        "none",
        Label("offload-{}", 110),
        costs=("weights",),
        last_resort=1,
        changes_checkpoints=True,
    )
    """What leaves the device: none, or activations, optimizer, parameters and disk joined by +.
    `parameters` takes the optimizer along, and `parameters_only` does not."""

    zero: int = recipe_field(
        0,
        Label("zero{}", 80),
        costs=("weights",),
        last_resort=7,
        saves_memory=True,
        changes_checkpoints=True,
    )
    """The ZeRO stage: 0 is DDP, 1 shards optimizer state, 2 gradients too, 3 (FSDP) everything."""

    offload_share: float = recipe_field(
        1.0, Label("-{:.0%}"), refines="offload", positive=True, costs=("weights",)
    )
    """The share of an offloaded optimizer that the host keeps and steps. With
    `offload=activations` alone, the share of the layers that offload theirs."""

    shard_group: int | None = recipe_field(
        None,
        Label("/{}"),
        refines="zero",
        positive=True,
        costs=("weights",),
        changes_checkpoints=True,
    )
    """Hybrid sharding (HSDP): the ranks that share one sharded copy. Null means all of dp x cp."""

    secondary_shard_group: int | None = recipe_field(
        None, Label("hpz{}", 90), positive=True, costs=("weights",)
    )
    """The ranks that share a second copy of the weights for backward, as in ZeRO++'s hpZ."""

    sync_each_batch: bool = recipe_field(
        True,
        Label(
            {True: "sync-each-batch", False: "no-sync"},
            92,
            labels.differs_where("sync_each_batch", labels.may_skip_syncs),
        ),
        costs=("weights",),
        saves_memory=True,
    )
    """Sharded gradients are reduced after each micro-batch. Otherwise, as under `no_sync`, each
    rank holds them whole until the step's last."""

    sharded_loading: bool = recipe_field(
        True,
        Label(
            {True: "sharded-loading", False: "whole-loading"},
            94,
            labels.differs_where("sharded_loading", labels.shards_gradients),
        ),
        costs=(),
        saves_memory=True,
    )
    """Each device loads only its shard. Otherwise it builds the whole model, and then shards it."""

    dp_overlap: bool = recipe_field(
        True,
        Label({True: "dp-overlap", False: "no-dp-overlap"}, 96, "when_not_default"),
        costs=("weights",),
    )
    """The data-parallel ranks reduce gradients and gather weights beside their compute."""

    attention_kernel: AttentionKernel = recipe_field(
        "flash",
        Label("{}-attention", 120, "when_not_default"),
        costs=("layer",),
    )
    """`flash` is the fused kernel that the framework picks, and `math` is unfused attention that
    keeps its scores. The others name FlashAttention 1 to 4, cuDNN's kernel and FlexAttention."""

    recompute_modules: str | None = recipe_field(
        None, Label("({})", 102), implies="recompute", costs=("layer",)
    )
    """What `recompute=selective` works out again, by Megatron's names joined by +: core_attn,
    mla_up_proj, moe_act, layernorm, mlp, moe and shared_experts. Stating it implies that mode."""

    recompute: Recompute = recipe_field(
        "none", Label("recompute-{}", 100), costs=("layer",), last_resort=6, saves_memory=True
    )
    """Activation (gradient) checkpointing: the part of a layer that backward works out again."""

    recompute_share: float = recipe_field(
        1.0, Label("-{:.0%}"), refines="recompute", positive=True, costs=("layer",)
    )
    """The share of the layers that are recomputed."""

    stage_recompute: str | None = recipe_field(
        None,
        Label(lambda text: f":{short_stages_text(text)}"),
        refines="recompute",
        may_always_be_off=True,
        costs=(),
    )
    """How many of its first layers each stage or chunk recomputes, such as `3/2/1/0`. It takes the
    place of `recompute_share`. Unless it is stated, a plan solves for it."""

    fused_norm: bool = recipe_field(
        True,
        Label({True: "fused-norm", False: "unfused-norm"}, 130, "when_not_default"),
        costs=("layer",),
    )
    """Each RMSNorm is one kernel."""

    loss_kernel: LossKernel | None = recipe_field(
        None,
        Label("{}-loss", 138, labels.differs_where("loss_kernel", lambda _: False)),
        implies="fused_loss",
        costs=("layer",),
    )
    """The cross-entropy: torch's on `fp32` or on `bf16` logits, one that works `in_place`, or one
    that holds a `chunked` part of them. All but `in_place` decide `fused_loss`, and null means what
    the framework has for that."""

    fused_loss: bool = recipe_field(
        False,
        Label(
            {True: "fused-loss", False: "unfused-loss"},
            140,
            labels.differs_only_where(
                "fused_loss", labels.has("loss_kernel", *LOSS_KERNELS_EITHER_WAY)
            ),
        ),
        costs=("layer",),
        saves_memory=True,
        searched_when_memory_is_short=True,
    )
    """The cross-entropy never holds all logits in fp32, as in Liger's kernel or a chunked loss."""

    optimizer: Optimizer = recipe_field(
        "adamw",
        Label("{}", 150),
        lossy=("adamw8bit", *MATRIX_OPTIMIZERS),
        costs=("weights",),
        changes_checkpoints=True,
    )
    """The optimizer. All but AdamW keep less state, and change what is learned."""

    balanced_muon: bool = recipe_field(
        False, Label("balanced", 152), may_always_be_off=True, costs=("weights",)
    )
    """Each of Muon's matrices is orthogonalised by one rank, and the ranks get equal work, as in
    Canzona. It does not change what is learned."""

    optimizer_in_backward: bool = recipe_field(
        False,
        Label("step-in-backward", 160),
        may_always_be_off=True,
        costs=("weights",),
        searched_when_memory_is_short=True,
    )
    """Each weight is stepped as soon as its gradient is ready, and the gradient is then freed."""

    precision: Precision = recipe_field(
        "fp32",
        Label("{}", 200, "always"),
        lossy=LOW_PRECISIONS,
        last_resort=0,
    )
    """The format of the matmuls' inputs. Under 16 bits, all else computes in BF16."""

    scaling: Scaling | None = recipe_field(
        None,
        Label("-{}"),
        refines="precision",
        costs=("layer",),
    )
    """What shares one FP8 scale. An MX format rounds its scales up, unless this is floor."""

    bf16_last_layers: int = recipe_field(
        0, Label(" last{}-bf16"), refines="precision", costs=("layer",)
    )
    """The layers at the end that a precision under 16 bits leaves in BF16."""

    fp8_param_gather: bool = recipe_field(
        False,
        Label(
            {True: "fp8-gather", False: "bf16-gather"},
            205,
            labels.differs_where("fp8_param_gather", labels.has("precision", *FP8_PRECISIONS)),
        ),
        costs=("weights",),
        changes_checkpoints=True,
    )
    """Weights are gathered and kept in FP8, with no BF16 copy."""

    master_weights: bool = recipe_field(
        True, Label("no-master", 170), lossy=(False,), costs=("weights",), changes_checkpoints=True
    )
    """The optimizer steps an fp32 copy of the weights."""

    grad_dtype: Literal["fp32", "bf16", "fp16"] = recipe_field(
        "fp32", Label("{}-grads", 180, labels.has_other_gradients), costs=("weights",)
    )
    """The format in which gradients are added up and reduced."""

    collective_dtype: Literal["int8"] | None = recipe_field(
        None,
        Label("{}-collectives", 91),
        may_always_be_off=True,
        lossy=("int8",),
        costs=("weights",),
    )
    """With `int8`, weights are gathered and gradients exchanged in blocks of low precision, as in
    ZeRO++. Null sends them in the formats of `precision` and `grad_dtype`."""

    optimizer_state_dtype: StateDtype = recipe_field(
        "fp32",
        Label("{}-state", 184),
        lossy=("bf16", "fp16", "fp8"),
        costs=("weights",),
        changes_checkpoints=True,
    )
    """The format in which AdamW stores its two moments. Below fp32 it changes what is learned."""

    precision_aware_optimizer: bool = recipe_field(
        False,
        Label("precision-aware", 182),
        costs=("weights",),
        changes_checkpoints=True,
    )
    """Transformer Engine's AdamW reads 16-bit gradients as they are, and stores only the 2 bytes
    of a master weight that its BF16 copy lacks. Under FP8 it saves neither."""

    compile: bool = recipe_field(False, Label("compile", 190), costs=("layer",))
    """Each layer is compiled with torch.compile."""

    moe_overlap: bool = recipe_field(
        False,
        Label(
            {True: "moe-overlap", False: "no-moe-overlap"},
            68,
            labels.differs_where("moe_overlap", labels.splits_experts),
        ),
        may_always_be_off=True,
        costs=("layer",),
        settled_by_trial=True,
    )
    """The experts' traffic runs beside the compute of another micro-batch."""

    cuda_graphs: bool = recipe_field(
        False,
        Label({True: "cuda-graphs", False: "no-cuda-graphs"}, 192, "when_not_default"),
        settled_by_trial=True,
    )
    """Kernels are replayed from CUDA graphs, so the host does not launch each one."""

    token_rounding: bool = recipe_field(
        False,
        Label("token-rounding", 70),
        may_always_be_off=True,
        lossy=(True,),
        costs=("layer",),
    )
    """Each expert gets whole tiles of tokens, as in SonicMoE."""

    extra: Extra = ()
    """Switches of your own script, as recipe.extra.NAME. They are searched, but not estimated."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Recipe":
        """Return the recipe whose `values` are these."""
        own = {name: value for name, value in values.items() if not name.startswith(EXTRA_PREFIX)}
        extra = [
            (name.removeprefix(EXTRA_PREFIX), value)
            for name, value in values.items()
            if name not in own
        ]
        return cls(**own, extra=tuple(sorted(extra)))

    def __post_init__(self) -> None:
        require_positive("recipe", **{name: getattr(self, name) for name in SIZE_FIELDS})
        if self.bf16_last_layers < 0:
            raise BadInput(f"recipe.bf16_last_layers={self.bf16_last_layers} must not be negative.")
        for name in ("recompute_share", "offload_share"):
            if getattr(self, name) > 1:
                raise BadInput(f"recipe.{name}={getattr(self, name)} must be at most 1.")

    @property
    def values(self) -> dict[str, Choice]:
        """The value of each field, and of each switch under the name `extra.NAME`."""
        switches = {EXTRA_PREFIX + name: value for name, value in self.extra}
        return {name: getattr(self, name) for name in RECIPE_FIELDS} | switches

    def to_json(self) -> dict[str, Any]:
        """Return the recipe as --json prints it."""
        document = {name: getattr(self, name) for name in RECIPE_FIELDS}
        if self.extra:
            document["extra"] = dict(self.extra)
        return document

    @property
    def label(self) -> str:
        """The recipe's short name, beside the simplest recipe."""
        return self.label_beside(SIMPLEST)

    def label_beside(self, default: "Recipe") -> str:
        """Return a short name, such as "mb4 zero3 recompute-full bf16".

        It leaves out the techniques that are off, and the kernels that `default` has too.
        """
        words = labels.field_words(self, default, DECLARATIONS)
        switches = [f"{name}={as_typed(value)}" for name, value in self.extra]
        return " ".join(filter(None, words + switches))

    @property
    def format_name(self) -> str:
        """The precision with its scaling, such as "fp8-rowwise"."""
        return f"{self.precision}-{self.scaling}" if self.scaling else self.precision

    @property
    def steps_on_host(self) -> bool:
        """Whether the optimizer runs on the host's CPUs."""
        return "optimizer" in offloaded(self.offload)

    @property
    def lossy_choices(self) -> list[str]:
        """The settings that change what is learned, each as it is typed."""
        chosen = (name for name in LOSSY_FIELDS if getattr(self, name) in DECLARATIONS[name].lossy)
        return [f"{name}={as_typed(getattr(self, name))}" for name in chosen]

    def changes_from(self, other: "Recipe") -> dict[str, Choice]:
        """Return this recipe's value of each setting in which the other differs."""
        theirs = other.values
        return {name: value for name, value in self.values.items() if value != theirs.get(name)}


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in fields(Recipe) if field.metadata
}


def fields_that(test: Callable[[Declaration], object]) -> tuple[str, ...]:
    """Return the names of the fields whose declaration passes the test, in their order."""
    return tuple(name for name, declared in DECLARATIONS.items() if test(declared))


def fields_read_by(cost: CostPart) -> tuple[str, ...]:
    """Return the names of the fields that a part of the time model reads."""
    return fields_that(lambda declared: cost in declared.costs)


def _last_resorts_first(names: Iterable[str]) -> tuple[str, ...]:
    def rank(name: str) -> int:
        declared_rank = DECLARATIONS[name].last_resort
        return len(DECLARATIONS) if declared_rank is None else declared_rank

    return tuple(sorted(names, key=rank))


RECIPE_FIELDS = tuple(DECLARATIONS)
SIZE_FIELDS = fields_that(lambda declared: declared.positive)
IMPLIED_FIELDS = {
    name: declared.implies for name, declared in DECLARATIONS.items() if declared.implies
}
LOSSY_FIELDS = _last_resorts_first(fields_that(lambda declared: declared.lossy))
SETTLED_BY_TRIAL = fields_that(lambda declared: declared.settled_by_trial)
# All that decides what a recipe learns: the lossy fields, and those that refine one.
LEARNING_FIELDS = fields_that(lambda declared: declared.lossy or declared.refines in LOSSY_FIELDS)
# The reverse of the order in which an engineer reaches for each technique.
LAST_RESORTS_FIRST = _last_resorts_first(
    fields_that(lambda declared: declared.last_resort is not None)
)
SIMPLEST = Recipe()


def expert_tp_size(tp: int, ep: int, expert_tp: int | None) -> int:
    """Return the ranks that split each expert's matrices."""
    return expert_tp or max(1, tp // ep)


def as_typed(*values: Choice) -> str:
    """Return the values as they are typed on the command line."""
    words = {"None": "null", "True": "true", "False": "false"}
    return ",".join(
        value if isinstance(value, str) else words.get(str(value), str(value)) for value in values
    )


def in_order(values: set[Choice]) -> tuple[Choice, ...]:
    """Return one field's values, sorted, with null first."""

    def sort_key(value: Choice) -> tuple[bool, bool, float | str]:
        return value is not None, isinstance(value, str), 0 if value is None else value

    return tuple(sorted(values, key=sort_key))
